"""One rank's part of a forward pass: the layers of its pipeline stage."""

from collections.abc import Callable

from torch import Tensor

from appliance.distributed.pipeline import PipelineLink
from appliance.models.decoder import Decoder
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import Plan
from appliance.runner.cuda_graphs import GraphRunner
from appliance.runner.device_state import DeviceState
from appliance.runner.embeddings import InputEmbeddings
from appliance.runner.forward_pass import ForwardPass
from appliance.runner.ngram_lookup import NgramLookup


class Stage:
    """Runs a rank's layers over a prepared batch, with its adapters and its links to other ranks.

    Every rank has one. Rank 0's model runner does all that comes before and after the layers.
    """

    def __init__(self, model: CausalLM, state: DeviceState, link: PipelineLink | None) -> None:
        """`link` is None if the engine has one rank."""
        self._link = link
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
        self.graphs = GraphRunner(self._forward_pass)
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
        """Launches the layers, and returns a function that gives the final hidden states.

        With several pipeline stages, other steps may be launched before that function is called.
        """
        num_rows = len(plan.slots) + len(padding)
        num_tokens = plan.num_tokens + sum(padding)
        num_kept_rows = self._forward_pass.num_kept_rows(plan, num_tokens)
        lora = self._adapters.for_step(plan, num_tokens, num_kept_rows)
        if self._ngram_lookup:
            self._ngram_lookup.run(num_rows, num_tokens)
        link = self._link
        if link:
            if link.is_first_rank:
                link.inputs[:num_tokens] = self._forward_pass.embed(num_tokens, lora, input_embeds)
                input_embeds = None
            link.receive(num_rows, num_tokens)

        local_plan = None
        if dp_attention := self._dp_attention:
            is_graphed = self.graphs.sizes.has_graph(plan, num_tokens)
            local_plan = dp_attention.select_rows(plan, num_tokens, is_graphed=is_graphed)
            tokens = dp_attention.tokens
            tokens.lora = None
            if lora:
                num_local_tokens = tokens.num_selected(num_tokens)
                tokens.lora = self._adapters.for_local_rows(local_plan, num_local_tokens)

        hidden = self.graphs.run(
            plan,
            num_tokens,
            lora=lora,
            input_embeds=input_embeds,
            heartbeat=heartbeat,
            local_plan=local_plan,
        )
        return link.send_on(num_rows, num_tokens, hidden) if link else lambda: hidden

    def recapture_graphs(self) -> None:
        if self._dp_attention:
            self._dp_attention.reset()
        self.graphs.recapture()
