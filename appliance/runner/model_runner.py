"""Turns a plan into work on the device, without waiting for it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.distributed.worker_links import Workers
from appliance.kernels.download import Fence, download, to_bytes
from appliance.kernels.interface import Kernels
from appliance.kernels.upload import upload
from appliance.models.decoder import Decoder
from appliance.models.eagle import EagleHead
from appliance.models.interfaces import CausalLM, MediaEncoder
from appliance.models.mtp import MtpHead
from appliance.protocol.plan import AdapterLoad, Plan
from appliance.protocol.request import LogprobOptions
from appliance.protocol.workers import CaptureGraphs, LoadAdapter, ResetGraphs, Step
from appliance.runner.embeddings import GivenEmbeddings
from appliance.runner.expert_loads import ExpertLoads
from appliance.runner.grammar_masks import TokenMasks
from appliance.runner.logits_processor import LogitsProcessor
from appliance.runner.logprobs import PendingLogprobs
from appliance.runner.lora.adapter_store import PackedAdapter
from appliance.runner.mrope import MRopeDeltas
from appliance.runner.pooling import pool
from appliance.runner.routed_experts import RoutedExpertsCache
from appliance.runner.speculative.draft_tokens import Chains
from appliance.runner.speculative.drafters import Drafter, EagleDrafter, StandaloneDrafter
from appliance.runner.stage import Stage
from appliance.runner.steps import Forward, PendingStep


class ModelRunner:
    """Rank 0's: its stage, and all that comes before and after the layers."""

    def __init__(
        self,
        config: RunnerConfig,
        decoder: CausalLM,
        kernels: Kernels,
        stage: Stage,
        workers: Workers,
        draft_model: CausalLM | None = None,
        tower: MediaEncoder | None = None,
    ) -> None:
        self.stage, self.kv, self.passes = stage, stage.kv, stage.passes
        self._config = config
        self._decoder = decoder
        self._kernels = kernels
        self._workers = workers
        self._device = stage.kv.device
        self._table, self._batch, self._adapters = stage.table, stage.batch, stage.adapters
        self._logits_processor = LogitsProcessor(self._table.slots, self._batch)
        self.drafter = self._new_drafter(draft_model) if draft_model else None
        # More pools with the main one's page numbers.
        self._pools = [*self.drafter.cache.pools] if self.drafter else []
        self._routed_experts = self.expert_loads = None
        if stage.routed_experts is not None and config.records_routed_experts:
            self._routed_experts = RoutedExpertsCache(stage.routed_experts, stage.pagings[0])
            self._pools.append(self._routed_experts.pool)
        if (
            stage.routed_experts is not None
            and config.counts_experts
            and (experts := decoder.spec.moe)
        ):
            self.expert_loads = ExpertLoads(
                stage.routed_experts, experts.num_experts, stage.parallel.redundant
            )
        stage.add_host_pages(self._pools)
        self.scratch = [*self._pools, *stage.scratch]
        self._embeddings = GivenEmbeddings(self._device, tower)
        self._mrope_deltas = None if stage.mrope_deltas is None else MRopeDeltas(stage.mrope_deltas)
        self._scored: dict[int, tuple[LogprobOptions, float]] = {}  # By slot, with the temperature.

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        for slot, offset, adapter in loads:
            assert isinstance(adapter, PackedAdapter)
            self._adapters.load(slot, offset, adapter.parts[0], adapter.changes_head)
            for rank, (values, table) in enumerate(adapter.parts[1:], 1):
                task = LoadAdapter(slot, offset, to_bytes(values), table.tolist())
                self._workers.tell(task, rank)

    def capture_graphs(self, rows: list[int], tokens: list[int]) -> None:
        self._workers.tell(CaptureGraphs(rows, tokens))
        self.passes.capture(rows, tokens)
        if self.drafter:
            self.drafter.passes.capture(rows, tokens)

    def forget_graphs(self) -> None:
        self._workers.ask(ResetGraphs(records=False))
        self.passes.forget()
        if self.drafter:
            self.drafter.passes.forget()
        if self._embeddings.media:
            self._embeddings.media.clear()

    def record_graphs(self) -> None:
        self._workers.tell(ResetGraphs(records=True))
        self.stage.restart_graphs()
        if self.drafter:
            self.drafter.passes.restart()

    def forward(self, plan: Plan, heartbeat: Callable[[], None]) -> Callable[[], Forward]:
        """The result completes it. With several stages, later plans are begun before that."""
        if self._workers:
            self._workers.tell(Step.of(plan))
        for slot, request, *_ in plan.admissions:
            self._logits_processor.admit(slot, request)
            self._scored.pop(slot, None)
            if request.logprob_options:
                self._scored[slot] = request.logprob_options, request.sampling.temperature or 1.0
        rows, padding, pagings = len(plan.slots), self.passes.padding(plan), self.stage.pagings
        layout = self.stage.apply(plan, padding, self._pools)
        if self.drafter and plan.chains:
            self.drafter.propose(plan)
        for twin in self._table.twins:
            twin.computed.copy_(self._table.slots.computed)
        for slots, batch, _ in pagings:
            self._kernels.prepare_inputs(layout, rows + len(padding), slots, batch)
        chains, ids = Chains(plan, pagings) if plan.chains else None, None
        if chains:
            chains.parallel()
        if chains and plan.constrained_rows:
            copy = download(self._batch.ids[:rows].clone())
            ids = Fence(self._device), copy
        tokens, given = sum(plan.counts) + sum(padding), self._embeddings.for_step(plan, heartbeat)
        if self._mrope_deltas:
            self._mrope_deltas.send(plan)
        final_states = self.stage.run(plan, padding, given, heartbeat)

        def complete() -> Forward:
            hidden = final_states()
            routed_experts = (
                self._routed_experts.record(plan, tokens) if self._routed_experts else {}
            )
            loads = self.expert_loads.count(sum(plan.counts)) if self.expert_loads else None
            logprobs, tapped = self._score_prompts(plan, hidden), self._tap(plan, hidden)
            is_by_row = not plan.prefill_pages or len(hidden) < tokens
            last = hidden[:rows] if is_by_row else hidden.index_select(0, self._batch.last[:rows])
            logits = self._decoder.compute_logits(last, self._adapters.for_head(plan.slots))
            graphed = self.passes.is_graphed(plan, tokens) and not given
            return Forward(
                plan, logits, logprobs, tapped, graphed, tokens, chains, ids, routed_experts, loads
            )

        return complete

    def sample(self, forward: Forward, masks: TokenMasks | None) -> PendingStep:
        plan, logits, limit = forward.plan, forward.logits, self._config.sampled_ids
        self._logits_processor.apply(logits, plan)
        if masks:
            masks.apply(logits)
        tokens = self._kernels.sample(logits[:, :limit], self._table.slots, self._batch)
        if forward.chains:
            forward.chains.accept(tokens)
        rows, logprobs = [], None
        if self._scored:
            rows = [row for row, slot in enumerate(plan.slots) if slot in self._scored]
        if rows:
            logprob_options, scales = zip(
                *(self._scored[plan.slots[row]] for row in rows), strict=True
            )
            index = upload(rows, self._device)
            scaled = logits[index].div_(upload(scales, self._device, np.float32)[:, None])
            logprobs = PendingLogprobs(scaled, tokens[index], [*logprob_options], limit)
        tokens = download(tokens)
        fence = Fence(self._device)
        if self.drafter and plan.feeds_drafter:
            self.drafter.feed(plan, forward.tokens)
        elif self.drafter:
            self.drafter.skip(forward.tokens)
        reports = forward.prompt_logprobs, forward.hidden
        return PendingStep(
            fence,
            tokens,
            *reports,
            rows,
            logprobs,
            forward.graphed,
            forward.routed_experts,
            forward.loads,
        )

    def _new_drafter(self, model: CausalLM) -> Drafter:
        shared, features = (self._kernels, self.stage.pagings[0]), self.stage.features
        if not isinstance(model, EagleHead | MtpHead):
            return StandaloneDrafter(self._config, model, *shared)
        assert features is not None
        return EagleDrafter(self._config, model, *shared, features)

    def _tap(self, plan: Plan, hidden: Tensor) -> dict[int, Tensor]:
        """Copies, since a later step may reuse the place of `hidden` before they are read."""
        return {
            row: download(
                self._pooled(hidden[start + plan.shift(row) :][: stop - start]).to(
                    torch.float32, copy=True
                )
            )
            for row, start, stop in plan.taps
        }

    def _pooled(self, states: Tensor) -> Tensor:
        if not (mode := self._config.pooling):
            return states
        pooled = pool(states, mode)
        return self._decoder.classify(pooled) if isinstance(self._decoder, Decoder) else pooled

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> list[tuple[int, PendingLogprobs]]:
        pending = []
        size = max(self._config.slots, 64)  # As many logits at once as a full step has.
        for row, start, stop in plan.spans:
            slot, shift = plan.slots[row], plan.shift(row)
            for first in range(start, stop, size):
                last = min(first + size, stop)
                lora = self._adapters.for_head([slot] * (last - first))
                logits = self._decoder.compute_logits(hidden[first + shift : last + shift], lora)
                chosen = self._table.slots.tokens[slot, first + 1 : last + 1]
                logprob_options = [self._scored[slot][0]] * (last - first)
                logprobs = PendingLogprobs(
                    logits, chosen, logprob_options, self._config.sampled_ids
                )
                pending.append((row, logprobs))
        return pending
