"""The adapters on the device, and which tokens of a step go to which."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from appliance.config.engine import RunnerConfig
from appliance.config.layout import adaptable_modules
from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Kernels, Lora
from appliance.kernels.upload import upload
from appliance.protocol.plan import NO_ADAPTER, Admission, Plan
from appliance.runner.lora.adapter_store import AdapterPart
from appliance.runner.memory import zeros


class DeviceAdapters:
    def __init__(
        self,
        config: RunnerConfig,
        spec: DecoderSpec,
        kernels: Kernels,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._config = config
        self._kernels = kernels
        self.arena = zeros((config.adapter_space or 1,), dtype, device)
        modules = len(adaptable_modules(spec))
        self._table = zeros((config.adapter_slots or 1, modules, 2), torch.int64, device)
        self._routed_experts, self._own_routes = zeros(
            (2, 4 * config.max_tokens + 4), torch.int32, device
        )
        self._by_sequence: dict[int, int] = {}  # From a sequence's slot to its adapter's.
        self._change_head: set[int] = set()

    def load(self, slot: int, offset: int, part: AdapterPart, changes_head: bool = False) -> None:
        """The copies are queued before the step that needs them, so the host never waits."""
        self.arena[offset : offset + len(part.values)].copy_(part.values, non_blocking=True)
        table = np.add(part.table.numpy(), [offset, 0])
        self._table[slot] = upload(table, self._table.device, np.int64)
        (self._change_head.add if changes_head else self._change_head.discard)(slot)

    def admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            self._by_sequence.pop(admission.slot, None)
            if admission.adapter != NO_ADAPTER:
                self._by_sequence[admission.slot] = admission.adapter

    def for_step(self, plan: Plan, tokens: int, kept: int = 0) -> Lora | None:
        """Steps of equal `tokens` get tensors of the same size and place, as graphs need."""
        if not self._by_sequence or self._by_sequence.keys().isdisjoint(plan.slots):
            return None
        lora = self._in_place(plan, tokens, self._routed_experts)
        if not kept:
            return lora
        rows = Plan(plan.slots, [1] * len(plan.slots))  # No step has both this and a lane.
        return replace(lora, by_row=self._in_place(rows, kept, self._own_routes))

    def for_lane(self, own: Plan, tokens: int) -> Lora:
        """Beside `for_step`, for the rows that this rank attends for."""
        return self._in_place(own, tokens, self._own_routes)

    def for_head(self, slots: list[int]) -> Lora | None:
        """For rows of one token each."""
        if not (self._change_head and self._by_sequence):
            return None
        chosen = {s: a for s in slots if (a := self._by_sequence.get(s, -1)) in self._change_head}
        if not chosen:
            return None
        return self._lora(self._route(((s, 1) for s in slots), chosen, len(slots)), len(slots))

    def _in_place(self, plan: Plan, tokens: int, buffer: Tensor) -> Lora:
        routed_experts = self._route(
            zip(plan.slots, plan.counts, strict=True), self._by_sequence, tokens
        )
        return self._lora(buffer[: len(routed_experts)].copy_(routed_experts), tokens)

    def _route(
        self, rows: Iterable[tuple[int, int]], adapters: Mapping[int, int], tokens: int
    ) -> Tensor:
        """The order of the tokens, then the tiles."""
        groups: defaultdict[int, list[int]] = defaultdict(list)
        start = 0
        for slot, count in rows:
            groups[adapters.get(slot, NO_ADAPTER)] += range(start, start + count)
            start += count
        groups[NO_ADAPTER] = [*groups.pop(NO_ADAPTER, []), *range(start, tokens)]
        size = self._kernels.lora_tile_size(tokens)
        order: list[int] = []
        tiles: list[int] = []
        for adapter, group in groups.items():
            for first in range(0, len(group), size):
                tiles += adapter, len(order) + first, min(size, len(group) - first)
            order += group
        most_tiles = min(tokens // size + self._config.adapter_slots + 1, tokens)
        words = np.zeros(_aligned(tokens) + 3 * most_tiles, np.int32)
        words[: len(order)], words[_aligned(tokens) :][: len(tiles)] = order, tiles
        return upload(words, self.arena.device)

    def _lora(self, routed_experts: Tensor, tokens: int) -> Lora:
        order, tiles = routed_experts[:tokens], routed_experts[_aligned(tokens) :].view(-1, 3)
        size = self._kernels.lora_tile_size(tokens)
        return Lora(self.arena, self._table, self._config.max_rank, order, tiles, size)


def _aligned(words: int) -> int:
    """Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes."""
    return -(-words // 4) * 4
