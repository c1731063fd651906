from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import Batch, Slots, locate
from appliance.protocol.plan import Prefix

_GROUP_TOKENS = 8192  # Bounds the KV that is gathered at once, except for a single longer row.


class _Group(NamedTuple):
    """Rows of equal token count, attended together."""

    tokens: Tensor  # [rows, count]: where their queries are in the batch.
    locations: Tensor  # [rows, length]
    visible: Tensor  # [rows, 1, count, length]


class PagedAttention:
    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._slots = slots
        self._batch = batch
        self._spec = spec
        self._window = window or 2**30
        self._groups: list[_Group] = []

    def plan(
        self, num_decode_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix],
    ) -> None:  # fmt: skip
        batch, alike = self._batch, defaultdict(list)
        lengths, slots = (
            batch.ends[:num_decode_rows].tolist(),
            batch.slots[:num_decode_rows].tolist(),
        )
        real = (row for row in range(num_decode_rows) if lengths[row])
        for _, neighbours in groupby(real, key=slots.__getitem__):  # A row and its drafts.
            *earlier, row = neighbours
            # Within a factor of two in length, so that padding is cheap.
            alike[
                1 << max(min(lengths[row], self._window), 64).bit_length(), len(earlier) + 1
            ].append(row)
        self._groups = [self._group([num_decode_rows + i], count) for i, count in enumerate(counts)]
        for (bound, count), rows in alike.items():
            size = max(_GROUP_TOKENS // bound, 1)
            for first in range(0, len(rows), size):
                self._groups.append(self._group(rows[first : first + size], count))

    def run(self, kv: Tensor, sinks: Tensor | None) -> None:
        batch, spec = self._batch, self._spec
        for tokens, locations, visible in self._groups:
            parts = [
                part.flatten(0, 1)
                .index_select(0, locations.flatten())
                .unflatten(0, locations.shape)
                .to(batch.queries.dtype)
                .transpose(1, 2)
                for part in kv.unbind()
            ]  # Each [rows, kv_heads, length, head_dim].
            keys, values = parts[0], parts[-1][..., -spec.value_dim :]
            queries = batch.queries[tokens].transpose(1, 2)
            if spec.softcap or sinks is not None:
                out = self._by_hand(queries, keys, values, visible, sinks)
            elif tokens.shape[1] == 1:  # The heads that share a KV head act as its queries.
                queries = queries.reshape(len(tokens), spec.num_kv_heads, -1, spec.head_dim)
                out = F.scaled_dot_product_attention(
                    queries, keys, values, visible, scale=spec.scale
                )
                out = out.reshape(-1, spec.num_heads, 1, spec.value_dim)
            else:
                out = F.scaled_dot_product_attention(
                    queries, keys, values, visible, scale=spec.scale, enable_gqa=True
                )
            batch.attended[tokens] = out.transpose(1, 2)

    def _by_hand(
        self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
    ) -> Tensor:
        spec, grouped = self._spec, queries.unflatten(1, (self._spec.num_kv_heads, -1))
        scores = (grouped.float() @ keys[:, :, None].mT.float()).flatten(1, 2)
        scores *= spec.scale or spec.head_dim**-0.5
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        total = scores.masked_fill_(~visible, -torch.inf).logsumexp(3, keepdim=True)
        if sinks is not None:
            total = total.logaddexp(sinks.float()[:, None, None])
        weights = (scores - total).exp().to(values.dtype).unflatten(1, (spec.num_kv_heads, -1))
        return torch.matmul(weights, values[:, :, None]).flatten(1, 2)

    def _group(self, rows: list[int], count: int) -> _Group:
        batch, device = self._batch, self._batch.ends.device
        ends = batch.ends[rows][:, None]
        starts = (ends - count + 1 - self._window).clamp(min=0)
        positions = starts + torch.arange(int((ends - starts).max()), device=device)
        # Padding repeats the row's own last token: a NaN in another's page would survive masking.
        locations = locate(self._slots, batch.slots[rows][:, None], positions.minimum(ends - 1))
        back = torch.arange(count - 1, -1, -1, device=device)
        ages = (ends - back)[:, None, :, None] - positions[:, None, None]
        visible = (ages > 0) & (ages <= self._window)
        return _Group(batch.last[rows][:, None] - back, locations, visible)
