"""One rank's part of a forward pass: the layers of its pipeline stage."""

from collections.abc import Callable

from torch import Tensor

from appliance.distributed.pipeline import PipelineLink
from appliance.distributed.worker_links import Workers
from appliance.kernels.interface import Lora
from appliance.models.decoder import Decoder
from appliance.models.interfaces import CausalLM
from appliance.protocol.graphs import GraphChoice
from appliance.protocol.plan import Plan
from appliance.protocol.workers import Step
from appliance.runner.cuda_graphs import GraphRunner
from appliance.runner.device_state import DeviceState
from appliance.runner.embeddings import InputEmbeddings
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.ngram_lookup import NgramLookup


class Stage:
    """Runs a rank's layers over a prepared batch, with its adapters and its links to other ranks.

    Every rank has one. Rank 0's model runner does all that comes before and after the layers.
    """

    def __init__(
        self,
        model: CausalLM,
        state: DeviceState,
        link: PipelineLink | None,
        *,
        workers: Workers,
        ranks_attend_alike: bool,
    ) -> None:
        """`link` is None if the engine has one rank. Only rank 0 has any `workers`."""
        self._link = link
        self._workers = workers
        self._adapters = state.adapters
        self._dp_attention = state.buffers.dp_attention
        buffers = state.buffers.forward
        needs_all_tokens = (
            link is not None
            or buffers.aux_hidden_states is not None
            or buffers.routed_experts is not None
        )
        self._forward_pass = ForwardPass(
            model,
            state.kv,
            buffers,
            states=state.recurrent,
            inputs=link.inputs if link else None,
            may_trim=isinstance(model, Decoder) and not needs_all_tokens,
        )
        self.graphs = GraphRunner(self._forward_pass, ranks_attend_alike=ranks_attend_alike)
        self._ngram_lookup = None
        if isinstance(model, Decoder) and model.ngram_embeddings:
            assert buffers.ngram_embeddings is not None
            self._ngram_lookup = NgramLookup(
                model.ngram_embeddings, state.buffers.by_group[0], buffers.ngram_embeddings
            )

    def run(
        self,
        plan: Plan,
        padding: list[int],
        input_embeds: InputEmbeddings | None = None,
        heartbeat: Callable[[], None] = lambda: None,
    ) -> Callable[[], Tensor]:
        """Launches all ranks' layers, and returns a function that gives the final hidden states.

        With several pipeline stages, other steps may be launched before that function is called.
        """
        num_rows = len(plan.slots) + len(padding)
        num_tokens = plan.num_tokens + sum(padding)
        num_kept_rows = self._forward_pass.num_kept_rows(plan, num_tokens)
        lora = self._adapters.for_step(plan, num_tokens, num_kept_rows)
        if self._ngram_lookup:
            self._ngram_lookup.run(num_rows, num_tokens)
        link = self._link
        if not link:
            hidden = self.graphs.run(
                plan, num_tokens, lora=lora, input_embeds=input_embeds, heartbeat=heartbeat
            )
            return lambda: hidden

        link.inputs[:num_tokens] = self._forward_pass.embed(num_tokens, lora, input_embeds)
        local_plan = self._select_local_rows(plan, num_tokens, lora)
        choice = self.graphs.choose(
            plan, num_tokens, has_lora=lora is not None, local_plan=local_plan
        )
        self._workers.send(Step.from_plan(plan, choice))
        link.broadcast(num_rows, num_tokens)
        hidden = self.graphs.launch(choice, lora, heartbeat=heartbeat)
        return link.send_on(num_rows, num_tokens, hidden)

    def follow(self, plan: Plan, padding: list[int], choice: GraphChoice) -> None:
        """Launches a worker rank's part of what rank 0 has begun with `run`."""
        assert self._link
        num_rows = len(plan.slots) + len(padding)
        num_tokens = choice.shape.num_tokens
        lora = self._adapters.for_step(plan, num_tokens)
        self._link.receive(num_rows, num_tokens)
        self.graphs.follow(choice, plan, self._select_local_rows(plan, num_tokens, lora))
        self._link.send_on(num_rows, num_tokens, self.graphs.launch(choice, lora))

    def recapture_graphs(self) -> None:
        if self._dp_attention:
            self._dp_attention.reset()
        self.graphs.recapture()

    def _select_local_rows(self, plan: Plan, num_tokens: int, lora: Lora | None) -> Plan | None:
        """With DP attention, prepares the rows that this rank attends for, and returns those."""
        dp_attention = self._dp_attention
        if not dp_attention:
            return None
        is_graphed = self.graphs.sizes.has_graph(plan, num_tokens)
        local_plan = dp_attention.select_rows(plan, num_tokens, is_graphed=is_graphed)
        tokens = dp_attention.tokens
        tokens.lora = None
        if lora:
            num_local_tokens = tokens.num_selected(num_tokens)
            tokens.lora = self._adapters.for_local_rows(local_plan, num_local_tokens)
        return local_plan
