"""The memory of one rank's host tier."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from appliance.kernels.buffers import zeros
from appliance.kernels.host_memory import pin, resident_bytes
from appliance.protocol.plan import cdiv

_SEGMENT_BYTES = 64 << 20  # Pinning holds up the process's other CUDA calls, so it goes by pieces.
_NUM_THREADS = 4  # One alone takes page faults more slowly than a GPU makes KV.


class _Segment:
    """Some consecutive slots, which stay pinned while this lives."""

    def __init__(self, rows: Tensor, *, is_pinned: bool) -> None:
        self.rows = rows
        if is_pinned:
            pin(rows, self, "lower --hicache-size")


class HostSlots:
    """Numbered rows of bytes, in segments that are allocated and freed one at a time."""

    def __init__(self, max_slots: int, slot_bytes: int, device: torch.device) -> None:
        self._slots_per_segment = max(_SEGMENT_BYTES // max(slot_bytes, 1), 1)
        self.growth_slots = _NUM_THREADS * self._slots_per_segment  # So many are added at once.
        self._max_slots = max_slots
        self._slot_bytes = slot_bytes
        self._device = device
        self._is_pinned = device.type == "cuda" and slot_bytes > 0
        self._segments: list[_Segment] = []

    def __getitem__(self, slot: int) -> Tensor:
        segment, row = divmod(slot, self._slots_per_segment)
        return self._segments[segment].rows[row]

    def resize(self, num_slots: int) -> None:
        """Keeps the segments of the first `num_slots`. Other threads may use those meanwhile."""
        if self._is_pinned:  # A new thread would otherwise take the first GPU.
            torch.cuda.set_device(self._device)
        size = self._slots_per_segment
        del self._segments[cdiv(num_slots, size) :]
        starts = range(len(self._segments) * size, num_slots, size)
        with ThreadPoolExecutor(_NUM_THREADS) as threads:
            for rows in threads.map(self._allocate, starts):
                self._segments.append(_Segment(rows, is_pinned=self._is_pinned))

    def runs(self, slots: list[int]) -> Iterator[Tensor]:
        """Yields the rows of these slots in order, with neighbours in memory as one tensor."""
        size = self._slots_per_segment
        start = 0
        for stop in range(1, len(slots) + 1):
            if stop == len(slots) or slots[stop] != slots[stop - 1] + 1 or slots[stop] % size == 0:
                segment, row = divmod(slots[start], size)
                yield self._segments[segment].rows[row : row + stop - start]
                start = stop

    def _allocate(self, first_slot: int) -> Tensor:
        shape = min(self._slots_per_segment, self._max_slots - first_slot), self._slot_bytes
        if self._is_pinned:
            return resident_bytes(math.prod(shape)).view(shape)
        return zeros(shape, torch.uint8, torch.device("cpu"))
