import logging
from time import monotonic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.backoff import Backoff
from appliance.kernels.cuda.flashinfer_prefill import count_pairs, prompt_attention
from appliance.kernels.cuda.paged_attention import Sharing, TritonAttention
from appliance.kernels.interface import AttentionGraphKey, Batch, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Prefix
from appliance.telemetry.metrics import flashinfer_failure_counter

Tiles = NDArray[np.int32]
log = logging.getLogger(__name__)
_FEW_TOKENS = 512  # Up to here Triton takes the long rows too, and runs them beside the short.
# FlashInfer plans on the host for a millisecond. The device runs so many layers meanwhile, with
# Triton's attention, unless that costs more: if a layer has more pairs of a query and a key.
_HEAD_START, _FEW_PAIRS = 2, 2 * 10**8


class PagedAttention:
    """Many long rows of plain attention go to FlashInfer, and all others to our Triton kernel."""

    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._ours = TritonAttention(slots, batch, spec, window)
        self._batch = batch
        self._short_rows = 0
        self._tiles: Tensor | None = None
        self._long: tuple[Tensor, Tensor] | None = None  # FlashInfer's queries, and its output.
        self._prompts = prompt_attention(batch.queries, spec, window, dtype)
        self._backoff = Backoff()
        self._unplanned: tuple[list[int], list[int], list[list[int]]] | None = None
        self._layers_ahead = 0
        self._can_share = not (window or spec.mla)
        self._prefixes: list[Prefix] = []
        self._sharing: Sharing | None = None
        rows = -(-len(batch.ends) // 4) * 4  # So that each part is aligned.
        self._words = batch.ends.new_zeros(8, rows)
        self._mixed = batch.ends.new_zeros(4 + 3 * _FEW_TOKENS)  # The short rows' count, and tiles.
        self._limit: Tensor | None = None

    def plan(
        self, num_decode_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix],
    ) -> AttentionGraphKey | None:  # fmt: skip
        if self._can_share and prefixes != self._prefixes:
            self._prefixes, self._sharing = prefixes, self._lay_out(prefixes) if prefixes else None
        shared = (len(self._sharing.tiles),) if self._sharing else ()
        self._short_rows, self._long, self._tiles, self._limit = num_decode_rows, None, None, None
        self._unplanned = None
        if not counts:
            return shared
        if sum(counts) <= _FEW_TOKENS:
            return self._plan_few(long_tiles(self._ours, num_decode_rows, counts)) + shared
        if not (self._prompts and self._backoff.is_due(monotonic())):
            self._plan_tiles(counts)
        elif count_pairs(counts, ends) * self._ours.spec.num_heads <= _FEW_PAIRS:
            self._unplanned, self._layers_ahead = (counts, ends, pages), _HEAD_START
            self._plan_tiles(counts)
        else:
            self._plan_prompts(counts, ends, pages)
        return None

    def run(self, kv: Tensor, sinks: Tensor | None) -> None:
        if self._unplanned and not self._layers_ahead:
            self._plan_prompts(*self._unplanned)
        self._layers_ahead -= 1
        if self._short_rows:
            self._ours.short(self._short_rows, kv, sinks, self._sharing, self._limit, self._tiles)
        elif self._tiles is not None:
            self._ours.long(self._tiles, kv, sinks)
        if self._long and self._prompts:
            self._prompts.run(*self._long, kv)

    def _plan_few(self, tiles: Tiles) -> AttentionGraphKey:
        """Both launches are rounded up, and read their true sizes on the device."""
        words = np.zeros(4 + 3 * (count := _rounded(len(tiles))), np.int32)
        words[0], words[4:].reshape(-1, 3)[: len(tiles)] = self._short_rows, tiles
        self._limit = self._mixed[: len(words)].copy_(upload(words, self._mixed.device))
        self._tiles = self._limit[4:].view(count, 3)
        self._short_rows = self._short_rows and min(
            _rounded(self._short_rows), len(self._batch.ends)
        )
        return self._short_rows, count

    def _lay_out(self, prefixes: list[Prefix]) -> Sharing:
        """In buffers that never move."""
        words, size = np.zeros(self._words.shape, np.int32), self._ours.tile_tokens("shared")
        order: list[int] = []
        tiles: list[int] = []
        for length, rows in prefixes:
            words[0, rows] = length
            for first in range(0, len(rows), size):
                tiles += len(order) + first, length, min(size, len(rows) - first)
            order += rows
        words[1, : len(order)], words[2:].reshape(-1)[: len(tiles)] = order, tiles
        self._words.copy_(upload(words, self._words.device))
        count = _rounded(len(tiles) // 3)
        return Sharing(self._words[0], self._words[1], self._words[2:].view(-1, 3)[:count])

    def _plan_prompts(self, counts: list[int], ends: list[int], pages: list[list[int]]) -> None:
        """Gives the long rows to FlashInfer, or to Triton if FlashInfer cannot plan them."""
        assert self._prompts
        self._unplanned = self._tiles = None
        started_at = monotonic()
        try:
            self._prompts.plan(counts, ends, pages)
        except Exception as error:  # It lacks memory or workspace, or cannot compile for this GPU.
            pause = self._backoff.failed(started_at, monotonic())
            flashinfer_failure_counter().inc()
            log.warning(
                "FlashInfer failed, so Triton attends to prompts for %d s: %s", pause, error
            )
            self._plan_tiles(counts)
            return
        if self._backoff.failures:
            log.info("FlashInfer attends to prompts again")
        self._backoff.succeeded()
        tokens = slice(self._short_rows, self._short_rows + sum(counts))
        self._long = self._batch.queries[tokens], self._batch.attended[tokens]

    def _plan_tiles(self, counts: list[int]) -> None:
        self._tiles = upload(long_tiles(self._ours, self._short_rows, counts), self._words.device)


def long_tiles(attention: TritonAttention, num_decode_rows: int, counts: list[int]) -> Tiles:
    size, words = attention.tile_tokens("long"), list[int]()
    for row, count in enumerate(counts, num_decode_rows):
        own = [row, 0, size] * -(-count // size)
        own[1::3], own[-1] = range(0, count, size), (count - 1) % size + 1
        words += own
    return np.array(words, np.int32).reshape(-1, 3)


def _rounded(count: int) -> int:
    """To a power of two, so that graphs are few."""
    return 1 << (count - 1).bit_length()
