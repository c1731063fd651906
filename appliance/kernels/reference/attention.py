from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.kernels.interface import Batch, Slots, locate

_GROUP_TOKENS = 8192  # Bounds the KV that is gathered at once, except for a single longer row.


class _Group(NamedTuple):
    """Rows of equal token count, attended together."""

    tokens: Tensor  # [rows, count]: where their queries are in the batch.
    locations: Tensor  # [rows, length]
    visible: Tensor  # [rows, 1, count, length]


class PagedAttention:
    def __init__(self, slots: Slots, batch: Batch, kv: Tensor) -> None:
        self._slots = slots
        self._batch = batch
        self._kv_heads = kv.shape[-2]
        self._groups: list[_Group] = []

    def plan(
        self, short_rows: int, counts: list[int], ends: list[int], pages: list[list[int]]
    ) -> None:
        batch, alike = self._batch, defaultdict(list)
        lengths, slots = batch.ends[:short_rows].tolist(), batch.slots[:short_rows].tolist()
        real = (row for row in range(short_rows) if lengths[row])
        for _, neighbours in groupby(real, key=slots.__getitem__):  # A row and its drafts.
            *earlier, row = neighbours
            # Within a factor of two in length, so that padding is cheap.
            alike[1 << max(lengths[row], 64).bit_length(), len(earlier) + 1].append(row)
        self._groups = [self._group([short_rows + i], count) for i, count in enumerate(counts)]
        for (bound, count), rows in alike.items():
            size = max(_GROUP_TOKENS // bound, 1)
            for first in range(0, len(rows), size):
                self._groups.append(self._group(rows[first : first + size], count))

    def run(self, kv: Tensor) -> None:
        batch = self._batch
        _, heads, dim = batch.queries.shape
        for tokens, locations, visible in self._groups:
            keys, values = (
                part.flatten(0, 1)
                .index_select(0, locations.flatten())
                .unflatten(0, locations.shape)
                .to(batch.queries.dtype)
                for part in kv.unbind()
            )  # [rows, length, kv_heads, head_dim]
            keys, values, queries = (
                keys.transpose(1, 2),
                values.transpose(1, 2),
                batch.queries[tokens],
            )
            if tokens.shape[1] == 1:  # The heads that share a KV head act as its queries.
                queries = queries.view(len(tokens), self._kv_heads, -1, dim)
                out = F.scaled_dot_product_attention(queries, keys, values, visible)
                batch.attended[tokens] = out.reshape(-1, 1, heads, dim)
            else:
                out = F.scaled_dot_product_attention(
                    queries.transpose(1, 2), keys, values, visible, enable_gqa=True
                )
                batch.attended[tokens] = out.transpose(1, 2)

    def _group(self, rows: list[int], count: int) -> _Group:
        batch, device = self._batch, self._batch.ends.device
        ends = batch.ends[rows][:, None]
        positions = torch.arange(int(ends.max()), device=device)
        # Padding repeats the row's own last token: a NaN in another's page would survive masking.
        locations = locate(self._slots, batch.slots[rows][:, None], positions.minimum(ends - 1))
        back = torch.arange(count - 1, -1, -1, device=device)
        visible = positions < (ends - back)[:, None, :, None]
        return _Group(batch.last[rows][:, None] - back, locations, visible)
