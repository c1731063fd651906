"""Turns a plan into work on the device, without waiting for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.kernels.interface import Batch, Kernels
from appliance.models.decoder import Decoder
from appliance.models.eagle import EagleHead
from appliance.protocol.plan import AdapterLoad, Plan, StepResult
from appliance.protocol.request import Scoring
from appliance.runner.adapters import DeviceAdapters
from appliance.runner.chains import Chains
from appliance.runner.drafters import Drafter, EagleDrafter, StandaloneDrafter
from appliance.runner.embeddings import GivenEmbeddings
from appliance.runner.masks import TokenMasks
from appliance.runner.memory import new_pool, zeros
from appliance.runner.passes import ForwardPasses
from appliance.runner.pooling import pool
from appliance.runner.scoring import PendingScores
from appliance.runner.shaping import LogitShaper
from appliance.runner.slots import SlotTable
from appliance.runner.transfer import Fence, download, upload

_COPY_PAGES = 32  # A copy passes through a buffer of this many pages, in all layers.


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

    def result(self) -> StepResult:
        """The one place where the host waits for the device."""
        self.fence.wait()
        result = StepResult(self.tokens.tolist())
        if self.scores:
            result.scores = dict(zip(self.scored_rows, self.scores.read(), strict=True))
        for row, scores in self.prompt_scores:
            result.prompt_scores.setdefault(row, []).extend(scores.read())
        result.hidden = {row: states.numpy().tobytes() for row, states in self.hidden.items()}
        return result


class Runner:
    def __init__(
        self,
        config: RunnerConfig,
        decoder: Decoder,
        kernels: Kernels,
        dtype: torch.dtype,
        kv_dtype: torch.dtype,
        device: torch.device,
        draft_model: Decoder | EagleHead | None = None,
    ) -> None:
        spec, attention = decoder.spec, decoder.spec.attention
        self._config = config
        self._decoder = decoder
        self._kernels = kernels
        self._device = device
        self.kv = new_pool(spec, config.pages, kv_dtype, device)
        self._table = SlotTable(config.slots, config.max_length, device)
        rows, tokens = (config.max_rows + 1,), (config.max_tokens,)  # One more row for padding.
        heads = config.max_tokens, attention.heads, attention.head_dim
        self._batch = Batch(
            **{name: zeros(rows, torch.int32, device) for name in ("slots", "ends", "last")},
            **{
                name: zeros(tokens, torch.int32, device)
                for name in ("ids", "positions", "locations")
            },
            queries=zeros(heads, dtype, device),
            attended=zeros(heads, dtype, device),
        )
        paged = kernels.attention(self._table.slots, self._batch, self.kv[0])
        self.passes = ForwardPasses(decoder, paged, self._batch, self.kv)
        self._shaper = LogitShaper(self._table.slots, self._batch)
        self.adapters = DeviceAdapters(config, spec, kernels, dtype, device)
        self.drafter = self._new_drafter(draft_model) if draft_model else None
        parts: list[Runner | Drafter] = [self, self.drafter] if self.drafter else [self]
        self.all_passes, self._pools = [p.passes for p in parts], [p.kv for p in parts]
        self.scratch = [*self._pools, self.adapters.arena]  # What a release need not keep.
        self._embeddings = GivenEmbeddings(device)
        self._scored: dict[int, tuple[Scoring, float]] = {}  # By slot, with the temperature.

    def load_adapters(self, loads: list[AdapterLoad]) -> None:
        self.adapters.load(loads)

    def forget_graphs(self) -> None:
        for passes in self.all_passes:
            passes.forget()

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
        if plan.copies:
            self._copy_pages(plan.copies)
        rows, padding = len(plan.slots), self.passes.padding(plan)
        layout = self._table.send(plan, padding)
        if self.drafter and plan.chains:
            self.drafter.propose(plan)
        self._kernels.prepare(layout, rows + len(padding), self._table.slots, self._batch)
        chains, ids = Chains(plan, self._table.slots, self._batch) if plan.chains else None, None
        if chains:
            chains.place()
        if chains and plan.guided:
            copy = download(self._batch.ids[:rows])
            ids = Fence(self._device), copy
        tokens = sum(plan.counts) + sum(padding)
        lora, given = self.adapters.for_step(plan, tokens), self._embeddings.for_step(plan)
        hidden = self.passes.run(plan, tokens, lora, given, pulse)
        prompt_scores = self._score_prompts(plan, hidden)
        tapped = {
            row: download(self._pooled(hidden[start + plan.shift(row) :][: stop - start]).float())
            for row, start, stop in plan.taps
        }
        last = hidden.index_select(0, self._batch.last[:rows]) if plan.long_pages else hidden[:rows]
        logits = self._decoder.logits(last, self.adapters.for_head(plan.slots))
        graphed = self.passes.is_graphed(plan, tokens) and not given
        return Forward(plan, logits, prompt_scores, tapped, graphed, tokens, chains, ids)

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
        return PendingStep(
            fence, tokens, forward.prompt_scores, forward.hidden, rows, scores, forward.graphed
        )

    def _new_drafter(self, model: Decoder | EagleHead) -> Drafter:
        shared = self._kernels, self._table.slots, self._batch
        if isinstance(model, Decoder):
            return StandaloneDrafter(self._config, model, *shared)
        assert model.spec.eagle
        features = self._decoder.tap(model.spec.eagle.layers, self._config.max_tokens)
        return EagleDrafter(self._config, model, *shared, features)

    def _pooled(self, states: Tensor) -> Tensor:
        mode = self._config.pooling
        return self._decoder.score(pool(states, mode)) if mode else states

    def _copy_pages(self, copies: list[tuple[int, int]]) -> None:
        # In the plan's order: a page may be a source first, and then be evicted to be a target.
        for start in range(0, len(copies), _COPY_PAGES):
            sources, targets = upload(copies[start : start + _COPY_PAGES], self._device).T
            for kv in self._pools:
                kv[:, :, targets] = kv[:, :, sources]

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
