"""Turns a plan into work on the device, without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.kernels.interface import Batch, Kernels
from appliance.models.decoder import Decoder
from appliance.models.eagle import EagleHead
from appliance.models.mtp import MtpHead
from appliance.models.network import MediaEncoder, Network
from appliance.protocol.plan import AdapterLoad, Plan, StepResult
from appliance.protocol.request import Scoring
from appliance.runner.adapters import DeviceAdapters
from appliance.runner.chains import Chains
from appliance.runner.drafters import Drafter, EagleDrafter, StandaloneDrafter
from appliance.runner.embeddings import GivenEmbeddings
from appliance.runner.kv import KvCache, Paging, copy_pages, head_buffers
from appliance.runner.masks import TokenMasks
from appliance.runner.memory import zeros
from appliance.runner.passes import ForwardPasses
from appliance.runner.pooling import pool
from appliance.runner.positions import PositionShifts
from appliance.runner.routes import RouteLog
from appliance.runner.scoring import PendingScores
from appliance.runner.shaping import LogitShaper
from appliance.runner.slots import SlotTable
from appliance.runner.transfer import Fence, download, upload


@dataclass(frozen=True, slots=True)
class Forward:
    plan: Plan
    logits: Tensor  # [rows, vocabulary]
    prompt_scores: list[tuple[int, PendingScores]]  # By row, in order of position.
    hidden: dict[int, Tensor]  # By row.
    graphed: bool
    tokens: int = 0  # With padding.
    chains: Chains | None = None
    ids: tuple[Fence, Tensor] | None = None  # Of the rows, if a grammar must see drafts.
    routes: dict[int, Tensor] = field(default_factory=dict)  # By row.

    def drafts(self) -> dict[int, list[int]]:
        """By the row that they follow. It waits for the draft model, and not for the main one."""
        if not self.ids:
            return {}
        self.ids[0].wait()
        ids = self.ids[1].tolist()
        return {row: ids[row + 1 :][: len(chain)] for row, chain in self.plan.chains.items()}


@dataclass(frozen=True, slots=True)
class PendingStep:
    fence: Fence
    tokens: Tensor
    prompt_scores: list[tuple[int, PendingScores]]
    hidden: dict[int, Tensor]
    scored_rows: list[int]
    scores: PendingScores | None
    graphed: bool
    routes: dict[int, Tensor] = field(default_factory=dict)

    def result(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.fence.wait()
        result = StepResult(self.tokens.tolist())
        if self.scores:
            result.scores = dict(zip(self.scored_rows, self.scores.read(), strict=True))
        for row, scores in self.prompt_scores:
            result.prompt_scores.setdefault(row, []).extend(scores.read())
        result.hidden = {row: states.numpy().tobytes() for row, states in self.hidden.items()}
        result.routes = {row: experts.numpy().tobytes() for row, experts in self.routes.items()}
        return result


class Runner:
    def __init__(
        self,
        config: RunnerConfig,
        decoder: Network,
        kernels: Kernels,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
        draft_model: Network | None = None,
        tower: MediaEncoder | None = None,
    ) -> None:
        spec = decoder.spec
        self._config = config
        self._decoder = decoder
        self._kernels = kernels
        self._device = device
        self._table = SlotTable(config.slots, config.max_length, 1 + bool(spec.windowed), device)
        rows, tokens = (config.max_rows + 1,), (config.max_tokens,)  # One more row for padding.
        self._batch = Batch(
            **{name: zeros(rows, torch.int32, device) for name in ("slots", "ends", "last")},
            **{
                name: zeros(tokens, torch.int32, device)
                for name in ("ids", "positions", "locations")
            },
            **head_buffers(spec, config.max_tokens, dtype, device),
        )
        self._pagings = [Paging(self._table.slots, self._batch, config.pages)]
        for twin in self._table.twins:
            batch = replace(self._batch, locations=self._batch.locations.clone())
            self._pagings.append(Paging(twin, batch, config.window_pages))
        cache = KvCache(spec, decoder.sinks, kernels, kv_dtype, self._pagings)
        self.kv, self._window_kv = cache.pools
        self.passes = ForwardPasses(decoder, cache)
        self._shaper = LogitShaper(self._table.slots, self._batch)
        self.adapters = DeviceAdapters(config, spec, kernels, dtype, device)
        self.drafter = self._new_drafter(draft_model) if draft_model else None
        self.all_passes, self._pools = [self.passes], [self.kv]  # These share page numbers.
        if self.drafter:
            self.all_passes.append(self.drafter.passes)
            self._pools += self.drafter.cache.pools
        self._routes = None
        if config.logs_routes:
            assert isinstance(decoder, Decoder)
            self._routes = RouteLog(decoder.tap_routes(config.max_tokens), self._pagings[0])
            self._pools.append(self._routes.pool)
        # What a release need not keep.
        self.scratch = [*self._pools, self._window_kv, self.adapters.arena]
        self._embeddings = GivenEmbeddings(device, tower)
        self._shifts = None
        if isinstance(decoder, Decoder) and spec.rope.sections:
            self._shifts = PositionShifts(decoder.shift_positions(config.max_tokens))
        self._scored: dict[int, tuple[Scoring, float]] = {}  # By slot, with the temperature.

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        self.adapters.load(loads)

    def forget_graphs(self) -> None:
        for passes in self.all_passes:
            passes.forget()
        if self._embeddings.media:
            self._embeddings.media.clear()

    def record_graphs(self) -> None:
        for passes in self.all_passes:
            passes.restart()

    def forward(self, plan: Plan, pulse: Callable[[], None]) -> Forward:
        self.adapters.admit(plan.admissions)
        for slot, request, *_ in plan.admissions:
            self._shaper.admit(slot, request)
            self._scored.pop(slot, None)
            if request.scoring:
                self._scored[slot] = request.scoring, request.sampling.temperature or 1.0
        copy_pages(self._pools, plan.copies)
        copy_pages([self._window_kv], plan.window_copies)
        rows, padding = len(plan.slots), self.passes.padding(plan)
        layout = self._table.send(plan, padding)
        if self.drafter and plan.chains:
            self.drafter.propose(plan)
        for twin in self._table.twins:
            twin.computed.copy_(self._table.slots.computed)
        for slots, batch, _ in self._pagings:
            self._kernels.prepare(layout, rows + len(padding), slots, batch)
        chains, ids = Chains(plan, self._pagings) if plan.chains else None, None
        if chains:
            chains.place()
        if chains and plan.guided:
            copy = download(self._batch.ids[:rows])
            ids = Fence(self._device), copy
        tokens = sum(plan.counts) + sum(padding)
        lora, given = self.adapters.for_step(plan, tokens), self._embeddings.for_step(plan, pulse)
        if self._shifts:
            self._shifts.send(plan)
        hidden = self.passes.run(plan, tokens, lora, given, pulse)
        routes = self._routes.record(plan, tokens) if self._routes else {}
        prompt_scores = self._score_prompts(plan, hidden)
        tapped = {
            row: download(self._pooled(hidden[start + plan.shift(row) :][: stop - start]).float())
            for row, start, stop in plan.taps
        }
        last = hidden.index_select(0, self._batch.last[:rows]) if plan.long_pages else hidden[:rows]
        logits = self._decoder.logits(last, self.adapters.for_head(plan.slots))
        graphed = self.passes.is_graphed(plan, tokens) and not given
        return Forward(plan, logits, prompt_scores, tapped, graphed, tokens, chains, ids, routes)

    def sample(self, forward: Forward, masks: TokenMasks | None) -> PendingStep:
        plan, logits, limit = forward.plan, forward.logits, self._config.sampled_ids
        self._shaper.apply(logits, plan)
        if masks:
            masks.apply(logits)
        tokens = self._kernels.sample(logits[:, :limit], self._table.slots, self._batch)
        if forward.chains:
            forward.chains.accept(tokens)
        rows, scores = [], None
        if self._scored:
            rows = [row for row, slot in enumerate(plan.slots) if slot in self._scored]
        if rows:
            scorings, scales = zip(*(self._scored[plan.slots[row]] for row in rows), strict=True)
            index = upload(rows, self._device)
            scaled = logits[index].div_(upload(scales, self._device, np.float32)[:, None])
            scores = PendingScores(scaled, tokens[index], [*scorings], limit)
        tokens = download(tokens)
        fence = Fence(self._device)
        if self.drafter and plan.feeds_drafter:
            self.drafter.feed(plan, forward.tokens)
        elif self.drafter:
            self.drafter.skip(forward.tokens)
        reports = forward.prompt_scores, forward.hidden
        return PendingStep(fence, tokens, *reports, rows, scores, forward.graphed, forward.routes)

    def _new_drafter(self, model: Network) -> Drafter:
        shared = self._kernels, self._pagings[0]
        if not isinstance(model, EagleHead | MtpHead):
            return StandaloneDrafter(self._config, model, *shared)
        assert model.spec.eagle and isinstance(self._decoder, Decoder)
        features = self._decoder.tap(model.spec.eagle.layers, self._config.max_tokens)
        return EagleDrafter(self._config, model, *shared, features)

    def _pooled(self, states: Tensor) -> Tensor:
        if not (mode := self._config.pooling):
            return states
        pooled = pool(states, mode)
        return self._decoder.score(pooled) if isinstance(self._decoder, Decoder) else pooled

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> list[tuple[int, PendingScores]]:
        pending = []
        size = max(self._config.slots, 64)  # As many logits at once as a full step has.
        for row, start, stop in plan.spans:
            slot, shift = plan.slots[row], plan.shift(row)
            for first in range(start, stop, size):
                last = min(first + size, stop)
                lora = self.adapters.for_head([slot] * (last - first))
                logits = self._decoder.logits(hidden[first + shift : last + shift], lora)
                chosen = self._table.slots.tokens[slot, first + 1 : last + 1]
                scorings = [self._scored[slot][0]] * (last - first)
                scores = PendingScores(logits, chosen, scorings, self._config.sampled_ids)
                pending.append((row, scores))
        return pending
