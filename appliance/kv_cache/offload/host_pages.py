"""KV pages in host memory. Copies to it run beside the steps, on a stream of their own."""

import math
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.kernels.download import Fence
from appliance.kernels.upload import upload
from appliance.protocol.plan import NULL_PAGE, PageGrant, PageMove
from appliance.runner.memory import zeros

_AT_ONCE = 32  # Pages that pass through one buffer on the device.
_WORDS = torch.int64, torch.int32, torch.int16, torch.uint8  # Wide ones are gathered faster.


class HostPages:
    """A slot holds one page of each pool, side by side."""

    def __init__(self, pools: Sequence[Tensor], window: Tensor, slots: int) -> None:
        self._pools = [(pool, pool is window) for pool in (*pools, window) if pool.numel()]
        sizes = [pool.nbytes // pool.shape[2] for pool, _ in self._pools]
        self.page_bytes = sum(sizes)
        self._rows = zeros((slots, self.page_bytes), torch.uint8, torch.device("cpu"))
        self._columns = self._rows.split_with_sizes(sizes, dim=1)
        self._device = window.device
        # Streams of the usual priority come from a few that trainers' threads also get, and block.
        self._stream = torch.cuda.Stream(priority=-1) if window.is_cuda else None
        self._last = Fence(self._device)  # Each stream waits for the other, so it covers both.
        self._fences = [self._last] * slots  # Of each slot's last copy.
        self._reading: deque[tuple[Fence, set[tuple[int, bool]]]] = deque()
        if window.is_cuda:  # Torch's own pinned blocks are rounded up to a power of two.
            if int(
                torch.cuda.cudart().cudaHostRegister(self._rows.data_ptr(), self._rows.nbytes, 0)
            ):
                raise StartError(
                    f"cannot pin {self._rows.nbytes / 1e9:.1f} GB: lower --hicache-size"
                )
            weakref.finalize(self, _unpin, self._rows).atexit = False

    def save(self, moves: list[PageMove]) -> None:
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for by_page, pages, rows in self._batches(moves):
                block = by_page[pages].contiguous().flatten(1).view(torch.uint8)
                for row, page in zip(rows, block, strict=True):
                    row.copy_(page, non_blocking=True)
            self._mark(moves)
        read = {(m.page, False) for m in moves} | {(m.window_page, True) for m in moves}
        self._reading.append((self._last, read))

    def protect(self, grants: list[PageGrant]) -> None:
        """A step that is given a page which is still being saved must wait for that."""
        while self._reading and self._reading[0][0].is_passed:
            self._reading.popleft()
        if self._reading and self._stream:
            given = {(page, grant.is_window) for grant in grants for page in grant.pages}
            if any(given & read for _, read in self._reading):
                torch.cuda.current_stream().wait_stream(self._stream)

    def restore(self, moves: list[PageMove]) -> None:
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        for by_page, pages, rows in self._batches(moves):
            block = by_page.new_empty(len(rows), *by_page.shape[1:])
            for row, page in zip(rows, block.flatten(1).view(torch.uint8), strict=True):
                page.copy_(row, non_blocking=True)
            by_page[pages] = block
        self._mark(moves)

    def wait(self) -> None:
        self._last.wait()

    def view(self, slot: int) -> memoryview:
        """For any thread, once the slot's copies have run."""
        self._fences[slot].wait()
        return self._rows[slot].numpy().data

    def _mark(self, moves: list[PageMove]) -> None:
        self._last = Fence(self._device)
        for move in moves:
            self._fences[move.slot] = self._last

    def _batches(self, moves: list[PageMove]) -> Iterator[tuple[Tensor, Tensor, list[Tensor]]]:
        """A pool as [pages, cells, words], some of its pages, and their places in host memory."""
        for (pool, is_window), column in zip(self._pools, self._columns, strict=True):
            width = math.prod(pool.shape[3:]) * pool.itemsize
            word = next(word for word in _WORDS if not width % word.itemsize)
            by_page = pool.flatten(3).flatten(0, 1).view(word).transpose(0, 1)
            pairs = [(m.slot, m.window_page if is_window else m.page) for m in moves]
            pairs = [pair for pair in pairs if pair[1] != NULL_PAGE]
            for start in range(0, len(pairs), _AT_ONCE):
                slots, pages = zip(*pairs[start : start + _AT_ONCE], strict=True)
                yield by_page, upload(pages, self._device), [column[slot] for slot in slots]


def _unpin(rows: Tensor) -> None:
    """Before they are freed, or CUDA would refuse whatever next gets their address."""
    torch.cuda.cudart().cudaHostUnregister(rows.data_ptr())
