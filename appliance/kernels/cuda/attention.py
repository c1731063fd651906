import logging

import numpy as np
import torch
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.paged import Sharing, TritonAttention
from appliance.kernels.cuda.prompts import prompt_attention
from appliance.kernels.interface import Batch, Launches, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Prefix

Tile = tuple[int, int, int]
log = logging.getLogger(__name__)
_FEW_TOKENS = 512  # Up to here Triton takes the long rows too, and runs them beside the short.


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
        self._can_share = not (window or spec.latent)
        self._prefixes: list[Prefix] = []
        self._sharing: Sharing | None = None
        rows = -(-len(batch.ends) // 4) * 4  # So that each part is aligned.
        self._words = batch.ends.new_zeros(8, rows)
        self._mixed = batch.ends.new_zeros(4 + 3 * _FEW_TOKENS)  # The short rows' count, and tiles.
        self._limit: Tensor | None = None

    def plan(
        self, short_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix],
    ) -> Launches | None:  # fmt: skip
        if self._can_share and prefixes != self._prefixes:
            self._prefixes, self._sharing = prefixes, self._lay_out(prefixes) if prefixes else None
        shared = (len(self._sharing.tiles),) if self._sharing else ()
        self._short_rows, self._long, self._tiles, self._limit = short_rows, None, None, None
        if not counts:
            return shared
        queries, tokens = self._batch.queries, slice(short_rows, short_rows + sum(counts))
        if sum(counts) <= _FEW_TOKENS:
            return self._plan_few(long_tiles(self._ours, short_rows, counts)) + shared
        if self._plan_prompts(counts, ends, pages):
            self._long = queries[tokens], self._batch.attended[tokens]
        else:
            self._tiles = upload(long_tiles(self._ours, short_rows, counts), queries.device)
        return None

    def run(self, kv: Tensor, sinks: Tensor | None) -> None:
        if self._tiles is not None:
            self._ours.long(self._tiles, kv, sinks)
        if self._short_rows:
            is_beside = self._tiles is not None
            self._ours.short(self._short_rows, kv, sinks, self._sharing, self._limit, is_beside)
        if self._long and self._prompts:
            self._prompts.run(*self._long, kv)

    def _plan_few(self, tiles: list[Tile]) -> Launches:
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

    def _plan_prompts(self, counts: list[int], ends: list[int], pages: list[list[int]]) -> bool:
        try:
            if self._prompts:
                self._prompts.plan(counts, ends, pages)
        except Exception as error:  # It cannot compile for this GPU, or its workspace is too small.
            log.warning("FlashInfer failed, so Triton attends to prompts from now on: %s", error)
            self._prompts = None
        return bool(self._prompts)


def long_tiles(attention: TritonAttention, short_rows: int, counts: list[int]) -> list[Tile]:
    size = attention.tile_tokens("long")
    return [
        (row, skip, min(size, count - skip))
        for row, count in enumerate(counts, short_rows)
        for skip in range(0, count, size)
    ]


def _rounded(count: int) -> int:
    """To a power of two, so that graphs are few."""
    return 1 << (count - 1).bit_length()
