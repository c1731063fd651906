"""Paged attention that gathers each row's KV, and calls torch's SDPA on batches of like rows."""

from collections import defaultdict
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import Batch, Slots, locate
from appliance.protocol.plan import Prefix

_MAX_GATHERED_TOKENS = 8192  # Bounds the KV that is gathered at once, unless one row has more.
_MIN_BUCKET_TOKENS = 64
_NO_WINDOW = 2**30


class _RowGroup(NamedTuple):
    """Rows with the same number of query tokens, which one call attends for."""

    tokens: Tensor  # [rows, query_len]: where their queries are in the batch.
    locations: Tensor  # [rows, kv_len]
    mask: Tensor  # [rows, 1, query_len, kv_len]: True where a query sees a key.


class _Bucket(NamedTuple):
    """What decode rows must have in common to be grouped, so that their padding is cheap."""

    max_kv_len: int  # A power of two.
    query_len: int


class PagedAttention:
    """The reference `Attention`. It reads shared prefixes once for each row, and has no graphs."""

    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._slots = slots
        self._batch = batch
        self._spec = spec
        self._window = window or _NO_WINDOW
        self._groups: list[_RowGroup] = []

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
        buckets = self._bucket_decode_rows(num_decode_rows)
        self._groups = [
            self._make_group([row], query_len)
            for row, query_len in enumerate(counts, num_decode_rows)
        ]
        for bucket, rows in buckets.items():
            rows_per_group = max(_MAX_GATHERED_TOKENS // bucket.max_kv_len, 1)
            for start in range(0, len(rows), rows_per_group):
                group_rows = rows[start : start + rows_per_group]
                self._groups.append(self._make_group(group_rows, bucket.query_len))

    def run(self, kv: Tensor, sinks: Tensor | None, *, last_tokens_only: bool = False) -> None:
        batch = self._batch
        spec = self._spec
        for tokens, locations, mask in self._groups:
            gathered = [self._gather(cache, locations) for cache in kv.unbind()]
            keys = gathered[0]
            values = gathered[-1][..., -spec.value_dim :]  # MLA's are the ends of its keys.
            queries = batch.queries[tokens].transpose(1, 2)
            if spec.softcap or sinks is not None:
                out = self._eager_attention(queries, keys, values, mask, sinks)
            elif tokens.shape[1] == 1:  # The heads that share a KV head act as its queries.
                queries = queries.reshape(len(tokens), spec.num_kv_heads, -1, spec.head_dim)
                out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=spec.scale)
                out = out.reshape(-1, spec.num_heads, 1, spec.value_dim)
            else:
                out = F.scaled_dot_product_attention(
                    queries, keys, values, mask, scale=spec.scale, enable_gqa=True
                )
            batch.attended[tokens] = out.transpose(1, 2)

    def _bucket_decode_rows(self, num_decode_rows: int) -> dict[_Bucket, list[int]]:
        """Sorts the decode rows by length, within a factor of two, and leaves out padding.

        A row and the draft tokens' rows after it count as their last row, with several queries.
        """
        seq_lens = self._batch.ends[:num_decode_rows].tolist()
        row_slots = self._batch.slots[:num_decode_rows].tolist()
        real_rows = (row for row in range(num_decode_rows) if seq_lens[row])
        buckets = defaultdict(list)
        for _, same_slot in groupby(real_rows, key=row_slots.__getitem__):
            rows = list(same_slot)
            kv_len = min(seq_lens[rows[-1]], self._window)
            max_kv_len = 1 << max(kv_len, _MIN_BUCKET_TOKENS).bit_length()
            buckets[_Bucket(max_kv_len, query_len=len(rows))].append(rows[-1])
        return buckets

    def _make_group(self, rows: list[int], query_len: int) -> _RowGroup:
        batch = self._batch
        device = batch.ends.device
        kv_ends = batch.ends[rows][:, None]
        kv_starts = (kv_ends - query_len + 1 - self._window).clamp(min=0)
        positions = kv_starts + torch.arange(int((kv_ends - kv_starts).max()), device=device)
        # Padding repeats the row's own last token: a NaN in another's page would survive masking.
        locations = locate(self._slots, batch.slots[rows][:, None], positions.minimum(kv_ends - 1))
        num_later_tokens = torch.arange(query_len - 1, -1, -1, device=device)
        # From each query back to each key. A token's own key is at 1.
        distances = (kv_ends - num_later_tokens)[:, None, :, None] - positions[:, None, None]
        tokens = batch.last[rows][:, None] - num_later_tokens
        if self._spec.max_image_tokens and batch.lookahead is not None:
            is_visible = distances > -batch.lookahead[tokens][:, None, :, None]
        else:
            is_visible = distances > 0
        return _RowGroup(tokens, locations, is_visible & (distances <= self._window))

    def _gather(self, cache: Tensor, locations: Tensor) -> Tensor:
        """Returns the keys or values at `locations`, as [rows, kv_heads, kv_len, head_dim]."""
        gathered: Tensor = cache.flatten(0, 1).index_select(0, locations.flatten())
        gathered = gathered.unflatten(0, locations.shape)
        return gathered.to(self._batch.queries.dtype).transpose(1, 2)

    def _eager_attention(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Computes attention step by step, for soft-capping and sinks, which SDPA lacks."""
        spec = self._spec
        grouped_queries = queries.unflatten(1, (spec.num_kv_heads, -1))
        scores = (grouped_queries.float() @ keys[:, :, None].mT.float()).flatten(1, 2)
        scores *= spec.scale or spec.head_dim**-0.5
        if spec.softcap:
            scores = torch.tanh(scores / spec.softcap) * spec.softcap
        scores.masked_fill_(~mask, -torch.inf)
        lse = scores.logsumexp(3, keepdim=True)
        if sinks is not None:
            lse = lse.logaddexp(sinks.float()[:, None, None])
        probs = (scores - lse).exp().to(values.dtype).unflatten(1, (spec.num_kv_heads, -1))
        return torch.matmul(probs, values[:, :, None]).flatten(1, 2)
