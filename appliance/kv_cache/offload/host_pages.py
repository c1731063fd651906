"""One rank's KV pages in host memory, and the copies to and from the device."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from appliance.kernels.download import Fence
from appliance.kernels.upload import upload
from appliance.kv_cache.offload.host_slots import HostSlots
from appliance.protocol.plan import NULL_PAGE, PageGrant, PageMove, cdiv

_COPY_BYTES = 32 << 20  # Pages pass through a buffer of this size on the device.
_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8  # Wide ones are gathered faster.


class _Save(NamedTuple):
    """Copies to the host that may still be reading the device's pages."""

    fence: Fence
    pages: set[tuple[int, int]]  # Each is a cache group and a page.


class _Block(NamedTuple):
    """Some pages of one pool, which are copied together."""

    pool: Tensor  # As [pages, layers * parts, words].
    pages: Tensor
    host_runs: list[Tensor]  # Each is contiguous, as [pages, bytes].

    def save(self) -> None:
        gathered = self.pool[self.pages].contiguous()
        for on_device, on_host in self._pairs(gathered):
            on_host.copy_(on_device, non_blocking=True)

    def restore(self) -> None:
        gathered = self.pool.new_empty(len(self.pages), *self.pool.shape[1:])
        for on_device, on_host in self._pairs(gathered):
            on_device.copy_(on_host, non_blocking=True)
        self.pool[self.pages] = gathered

    def _pairs(self, gathered: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        lengths = [run.shape[0] for run in self.host_runs]
        runs = gathered.flatten(1).view(torch.uint8).split_with_sizes(lengths)
        return zip(runs, self.host_runs, strict=True)


class HostPages:
    """Pinned slots, each of which holds one page of every pool, side by side.

    A slot may instead hold a part of a snapshot of recurrent state. Copies to the host run beside
    the steps, on a stream of their own. There are no slots until `resize` is called.
    """

    def __init__(
        self,
        pools: Sequence[tuple[int, Tensor]],
        max_slots: int,
        snapshots: Tensor | None = None,
        slots_per_snapshot: int = 0,
    ) -> None:
        """Each pool comes with the cache group whose page numbers it has.

        `snapshots` has a row for each page of the last group.
        """
        self._pools = [(group, pool) for group, pool in pools if pool.numel()]
        sizes = [pool.nbytes // pool.shape[2] for _, pool in self._pools]
        self._snapshots = snapshots
        part_bytes = 0
        if snapshots is not None:
            part_bytes = cdiv(snapshots.shape[1], slots_per_snapshot) * snapshots.itemsize
        self.page_bytes = max(sum(sizes), part_bytes)
        self._columns = list(pairwise(accumulate(sizes, initial=0)))  # Of each pool in a slot.
        self._device = pools[0][1].device
        self._slots = HostSlots(max_slots, self.page_bytes, self._device)
        self._num_slots = 0
        self.growth_slots = self._slots.growth_slots
        on_gpu = self._device.type == "cuda"
        # Streams of the usual priority come from a few that trainers' threads also get, and block.
        self._stream = torch.cuda.Stream(priority=-1) if on_gpu else None
        self._last_copy = Fence(self._device)  # Each stream waits for the other, so it covers both.
        self._fences = [self._last_copy] * max_slots  # Of each slot's last copy.
        self._saves: deque[_Save] = deque()

    def resize(self, num_slots: int) -> None:
        """Takes or frees memory, on any thread. No later move may name a slot that is given up."""
        if num_slots < self._num_slots:
            self.wait()
        self._slots.resize(num_slots)
        self._num_slots = num_slots

    def save(self, moves: list[PageMove]) -> None:
        """Starts to copy pages to the host, after the steps that have been launched."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for block in self._blocks(moves):
                block.save()
            for on_device, on_host in self._snapshot_parts(moves):
                on_host.copy_(on_device, non_blocking=True)
            self._record_fence(moves)
        read = {
            (group, page)
            for move in moves
            for group, page in enumerate(move.pages)
            if page != NULL_PAGE
        }
        self._saves.append(_Save(self._last_copy, read))

    def wait_for_saves_of(self, grants: list[PageGrant]) -> None:
        """Makes the next step wait, if it is given a page that is still being saved."""
        while self._saves and self._saves[0].fence.is_passed:
            self._saves.popleft()
        if self._saves and self._stream:
            granted = {(grant.group, page) for grant in grants for page in grant.pages}
            if any(granted & save.pages for save in self._saves):
                torch.cuda.current_stream().wait_stream(self._stream)

    def restore(self, moves: list[PageMove]) -> None:
        """Copies pages to the device, before the next step."""
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        for block in self._blocks(moves):
            block.restore()
        for on_device, on_host in self._snapshot_parts(moves):
            on_device.copy_(on_host, non_blocking=True)
        self._record_fence(moves)

    def wait(self) -> None:
        """Waits for all copies."""
        self._last_copy.wait()

    def view(self, slot: int) -> memoryview:
        """A slot's bytes, for any thread, once its copies have run."""
        self._fences[slot].wait()
        return self._slots[slot].numpy().data

    def _record_fence(self, moves: list[PageMove]) -> None:
        self._last_copy = Fence(self._device)
        for move in moves:
            self._fences[move.host_slot] = self._last_copy
            for slot in move.snapshot_slots:
                self._fences[slot] = self._last_copy

    def _snapshot_parts(self, moves: list[PageMove]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the bytes of each part: on the device, and in its slot."""
        for move in moves:
            if move.snapshot_slots and self._snapshots is not None and self._snapshots.numel():
                parts = self._snapshots[move.pages[-1]].view(torch.uint8).split(self.page_bytes)
                for part, slot in zip(parts, move.snapshot_slots, strict=False):
                    yield part, self._slots[slot][: len(part)]

    def _blocks(self, moves: list[PageMove]) -> Iterator[_Block]:
        """Slots that are neighbours take one copy, if they hold nothing but one pool's pages."""
        moves = sorted(moves, key=attrgetter("host_slot"))
        for (group, pool), (first, end) in zip(self._pools, self._columns, strict=True):
            cell_bytes = math.prod(pool.shape[3:]) * pool.itemsize
            word = next(word for word in _WORDS if cell_bytes % word.itemsize == 0)
            by_page = pool.flatten(3).flatten(0, 1).view(word).transpose(0, 1)
            own_moves = [move for move in moves if move.pages[group] != NULL_PAGE]
            pages_per_copy = max(_COPY_BYTES // (end - first), 1)
            for start in range(0, len(own_moves), pages_per_copy):
                some = own_moves[start : start + pages_per_copy]
                pages = upload([move.pages[group] for move in some], self._device)
                runs = list(self._slots.runs([move.host_slot for move in some]))
                if end - first < self.page_bytes:
                    runs = [row for run in runs for row in run[:, first:end].split(1)]
                yield _Block(by_page, pages, runs)
