"""Indexed attention, row by row: dense attention under a mask of the selected tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import Batch, IndexCache, Slots, locate
from appliance.protocol.plan import Prefix


class MaskedAttention:
    """The reference `IndexedAttention`. It reads the batch on the host, and so has no graphs."""

    def __init__(self, slots: Slots, batch: Batch, spec: AttentionSpec) -> None:
        assert spec.indexer
        self._slots = slots
        self._batch = batch
        self._scale = spec.scale
        self._indexer = spec.indexer
        self._rows: list[tuple[slice, Tensor]] = []  # Each one's tokens, and its KV locations.

    def plan(
        self,
        num_decode_rows: int,
        counts: list[int],
        ends: list[int],
        pages: list[list[int]],
        prefixes: list[Prefix],
        *,
        looks_ahead: bool = False,
    ) -> None:
        batch = self._batch
        self._rows = []
        for row, count in enumerate([1] * num_decode_rows + counts):
            if seq_len := int(batch.ends[row]):
                stop = int(batch.last[row]) + 1
                positions = torch.arange(seq_len, device=batch.ends.device)
                locations = locate(self._slots, batch.slots[row], positions)
                self._rows.append((slice(stop - count, stop), locations))

    def run(self, kv: Tensor, index: IndexCache) -> None:
        batch = self._batch
        for tokens, locations in self._rows:
            keys, values = (
                cache.flatten(0, 1).index_select(0, locations).to(batch.queries).transpose(0, 1)
                for cache in kv.unbind()
            )
            mask = self._select(index.queries[tokens], index.keys.flatten(0, 1), locations)
            queries = batch.queries[tokens].transpose(0, 1)
            out = F.scaled_dot_product_attention(
                queries, keys, values, mask, scale=self._scale, enable_gqa=True
            )
            batch.attended[tokens] = out.transpose(0, 1)

    def _select(self, queries: Tensor, cells: Tensor, locations: Tensor) -> Tensor:
        """Returns [queries, locations]: whether one of a row's last tokens sees another."""
        block_size = self._indexer.block_size
        positions = torch.arange(len(locations), device=locations.device)
        lengths = positions[-len(queries) :, None] + 1
        block_keys = cells[locations[block_size - 1 :: block_size]]
        scores = (queries.float() @ block_keys.float().T).relu_().sum(1)
        num_whole = lengths // block_size
        scores.masked_fill_(positions[: len(block_keys)] >= num_whole, -1)
        best = scores.argsort(dim=1, descending=True, stable=True)[:, : self._indexer.num_blocks]
        is_selected = scores.new_zeros(len(queries), len(block_keys) + 1, dtype=torch.bool)
        is_selected.scatter_(1, torch.cat([best, num_whole], dim=1), value=True)
        return is_selected[:, positions // block_size] & (positions < lengths)
