"""The model runner: turns a plan into work on the device, without waiting for it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.distributed.worker_links import Workers
from appliance.kernels.download import Fence, download, to_bytes
from appliance.kernels.interface import PADDING_SLOT, Kernels
from appliance.models.decoder import Decoder
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import FULL_ATTENTION, AdapterLoad, Plan
from appliance.protocol.workers import CaptureGraphs, LoadAdapter, ResetGraphs, ResizePools
from appliance.runner.device_state import DeviceState
from appliance.runner.embeddings import EmbeddingInputs
from appliance.runner.encoder_cache import EncoderCache
from appliance.runner.expert_loads import ExpertLoads
from appliance.runner.grammar_masks import GrammarMasks
from appliance.runner.graph_sizes import GraphSizes
from appliance.runner.logprobs import PendingLogprobs
from appliance.runner.lora.adapter_store import PackedAdapter
from appliance.runner.mrope import MRopeDeltas
from appliance.runner.pooling import pool
from appliance.runner.routed_experts import RoutedExpertsCache
from appliance.runner.sampler import Sampler
from appliance.runner.sharded_head import ShardedHead
from appliance.runner.speculative.draft_rows import DraftRows
from appliance.runner.speculative.drafters import Drafter
from appliance.runner.stage import Stage
from appliance.runner.steps import ForwardOutput, PendingStep, StepDetails

_LM_HEAD_TILE_ROWS = 8
_MIN_LOGIT_ROWS = 64  # Prompt logprobs take as many logits at once as a full step has, or these.


class ModelRunner:
    """Rank 0's `Runner` for a decoder: its own stage, and all before and after the layers."""

    def __init__(
        self,
        config: RunnerConfig,
        model: CausalLM,
        kernels: Kernels,
        *,
        state: DeviceState,
        stage: Stage,
        sharded_head: ShardedHead | None,
        workers: Workers,
        encoder_cache: EncoderCache | None,
        drafter: Drafter | None,
        routed_experts: RoutedExpertsCache | None,
        expert_loads: ExpertLoads | None,
    ) -> None:
        self.state = state
        self.stage = stage
        self.drafter = drafter
        self.expert_loads = expert_loads
        self.encoder_cache = encoder_cache
        self.kv_pool = state.kv.pools[FULL_ATTENTION]
        self.scratch = state.scratch
        self._config = config
        self._model = model
        self._kernels = kernels
        self._sharded_head = sharded_head
        self._workers = workers
        self._routed_experts = routed_experts
        self._device = self.kv_pool.device
        buffers = self._buffers = state.buffers
        self._sampler = Sampler(
            kernels, buffers.slot_table.slots, buffers.batch, config.sampled_ids
        )
        self._embedding_inputs = EmbeddingInputs(
            self._device, encoder_cache, buffers.forward.deepstack
        )
        mrope_deltas = buffers.forward.mrope_deltas
        self._mrope_deltas = None
        if mrope_deltas is not None:
            self._mrope_deltas = MRopeDeltas(mrope_deltas, model.spec.index_block_size)

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        for slot, offset, adapter in loads:
            assert isinstance(adapter, PackedAdapter)
            local_shard, *others = adapter.shards
            self.state.adapters.load(slot, offset, local_shard, changes_head=adapter.changes_head)
            for rank, shard in enumerate(others, 1):
                task = LoadAdapter(
                    slot=slot,
                    offset=offset,
                    values=to_bytes(shard.values),
                    table=shard.table.tolist(),
                    changes_head=adapter.changes_head,
                )
                self._workers.send(task, rank)

    def encode_media(self, num_tokens: int) -> None:
        assert self.encoder_cache
        self.encoder_cache.advance(num_tokens)

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], ForwardOutput]:
        self._sampler.admit(plan.admissions)
        graph_sizes = self.stage.graphs.sizes
        padding = graph_sizes.padding(plan)
        draft_rows = self._prepare_inputs(plan, padding)
        input_embeds = self._embedding_inputs.for_step(plan, heartbeat)
        if self._mrope_deltas:
            self._mrope_deltas.fill(plan)
        final_hidden = self.stage.run(plan, padding, input_embeds, heartbeat)
        num_tokens = plan.num_tokens + sum(padding)
        is_graphed = graph_sizes.has_graph(plan, num_tokens) and not input_embeds
        return partial(
            self._finish_forward, plan, final_hidden, num_tokens, draft_rows, is_graphed=is_graphed
        )

    def new_grammar_masks(self, rows: list[int]) -> GrammarMasks:
        return GrammarMasks(rows, self._config.sampled_ids, self._device)

    def sample(self, output: ForwardOutput, masks: GrammarMasks | None) -> PendingStep:
        plan = output.plan
        tokens = self._sampler.sample(output.logits, plan, masks)
        if output.draft_rows:
            output.draft_rows.accept(tokens)
        logprob_rows, logprobs = self._sampler.output_logprobs(output.logits, tokens, plan)
        tokens_on_host = download(tokens)
        fence = Fence(self._device)  # The result need not wait for the draft model.
        if self.drafter and plan.updates_drafter:
            self.drafter.update(plan, output.num_tokens)
        elif self.drafter:
            self.drafter.skip(output.num_tokens)
        return PendingStep(
            fence=fence,
            tokens=tokens_on_host,
            details=output.details,
            is_graphed=output.is_graphed,
            logprobs=logprobs,
            logprob_rows=logprob_rows,
        )

    def capture_graphs(self, sizes: GraphSizes) -> None:
        """Captures the CUDA graphs of all ranks, and of the draft model."""
        self._workers.send(CaptureGraphs(sizes.decode, sizes.prefill))
        self.stage.graphs.capture_all(sizes)
        if self.drafter:
            self.drafter.graphs.capture_all(sizes)

    def warm_up_lm_head(self) -> None:
        """cuBLAS loads another kernel for every few rows, and a load waits for the whole step."""
        like = self._buffers.batch.queries
        hidden = like.new_zeros(self._config.max_rows, self._model.spec.hidden_size)
        for num_rows in range(len(hidden), 0, -_LM_HEAD_TILE_ROWS):
            self._compute_logits(hidden[:num_rows], [PADDING_SLOT] * num_rows)

    def warm_up_drafts(self) -> None:
        """Compiles the kernels that verify drafts, which no prompt is sure to bring about."""
        draft_rows = DraftRows(Plan(draft_tokens={0: []}), self._kernels, self._buffers.by_group)
        draft_rows.fill_batch()
        draft_rows.accept(torch.zeros(1, dtype=torch.int32, device=self._device))

    def free_graphs(self) -> None:
        self._workers.call_all(ResetGraphs(recaptures=False))
        self.stage.graphs.free()
        if self.drafter:
            self.drafter.graphs.free()
        if self.encoder_cache:
            self.encoder_cache.clear()

    def resize_pools(self, num_pages: list[int]) -> None:
        self._workers.call_all(ResizePools(num_pages))
        self.state.resize_pools(num_pages)
        if self.drafter:
            self.drafter.kv.follow_pools()

    def recapture_graphs(self) -> None:
        self._workers.send(ResetGraphs(recaptures=True))
        self.stage.recapture_graphs()
        if self.drafter:
            self.drafter.graphs.recapture()

    def _prepare_inputs(self, plan: Plan, padding: list[int]) -> DraftRows | None:
        """Applies the plan to the device's state, and fills the batch."""
        layout = self.state.apply(plan, padding)
        if self.drafter and plan.draft_tokens:
            self.drafter.propose(plan)
        self._buffers.prepare(self._kernels, layout, len(plan.slots) + len(padding))
        if not plan.draft_tokens:
            return None
        draft_rows = DraftRows(plan, self._kernels, self._buffers.by_group)
        draft_rows.fill_batch()
        return draft_rows

    def _finish_forward(
        self,
        plan: Plan,
        final_hidden: Callable[[], Tensor],
        num_tokens: int,
        draft_rows: DraftRows | None,
        *,
        is_graphed: bool,
    ) -> ForwardOutput:
        """Computes the logits of each row's last token, and what else the plan asks for."""
        hidden = final_hidden()
        routed_experts = self._routed_experts
        details = StepDetails(
            routed_experts=routed_experts.record(plan, num_tokens) if routed_experts else {},
            expert_loads=self.expert_loads.count(plan.num_tokens) if self.expert_loads else None,
            prompt_logprobs=self._prompt_logprobs(plan, hidden),
            hidden_states=self._hidden_states(plan, hidden),
        )
        num_rows = len(plan.slots)
        is_trimmed = len(hidden) < num_tokens
        if is_trimmed or not plan.prefill_pages:
            last_hidden = hidden[:num_rows]
        else:
            last_hidden = hidden.index_select(0, self._buffers.batch.last[:num_rows])
        return ForwardOutput(
            plan=plan,
            logits=self._compute_logits(last_hidden, plan.slots),
            details=details,
            is_graphed=is_graphed,
            num_tokens=num_tokens,
            draft_rows=draft_rows,
        )

    def _compute_logits(self, hidden: Tensor, slots: list[int]) -> Tensor:
        if self._sharded_head:
            return self._sharded_head.compute_logits(hidden, slots)
        return self._model.compute_logits(hidden, self.state.adapters.for_lm_head(slots))

    def _prompt_logprobs(self, plan: Plan, hidden: Tensor) -> list[tuple[int, PendingLogprobs]]:
        pending = []
        max_rows = max(self._config.num_slots, _MIN_LOGIT_ROWS)
        for span in plan.prompt_logprob_spans:
            slot = plan.slots[span.row]
            offset = plan.token_offset(span.row)
            for start in range(span.start, span.stop, max_rows):
                stop = min(start + max_rows, span.stop)
                states = hidden[start + offset : stop + offset]
                logits = self._compute_logits(states, [slot] * len(states))
                pending.append((span.row, self._sampler.prompt_logprobs(logits, slot, start)))
        return pending

    def _hidden_states(self, plan: Plan, hidden: Tensor) -> dict[int, Tensor]:
        by_row = {}
        for span in plan.hidden_state_spans:
            offset = plan.token_offset(span.row)
            states = hidden[span.start + offset : span.stop + offset]
            if self._config.pooling:
                states = pool(states, self._config.pooling)
                if isinstance(self._model, Decoder):
                    states = self._model.classify(states)
            # A copy, since a later step may overwrite `hidden` before this is read.
            by_row[span.row] = download(states.to(torch.float32, copy=True))
        return by_row
