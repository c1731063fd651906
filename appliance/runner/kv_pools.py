"""A model's KV on the device: a pool and an attention kernel for each cache group."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from appliance.config.cache_groups import attention_groups
from appliance.config.model import AttentionSpec, IndexerSpec
from appliance.kernels.buffers import PagedBatch, point_at, zeros
from appliance.kernels.interface import (
    AttentionGraphKey,
    Batch,
    IndexCache,
    IndexedAttention,
    Kernels,
    KVQuantization,
    LayerCache,
    PlannedAttention,
)
from appliance.kernels.upload import upload
from appliance.models.interfaces import CausalLM
from appliance.protocol.plan import PAGE_SIZE, Plan
from appliance.runner.clip_counter import ClipCounter

# Half a step past the largest number of each format. Up to there, saturating is only rounding.
_CLIP_LIMITS = MappingProxyType({torch.float8_e4m3fn: 464.0, torch.float8_e5m2: 61_440.0})


class KVPools:
    """The KV of one pipeline stage's layers, and the attention that reads it.

    A pool is [layers, keys and values, the null page and the others, PAGE_SIZE, heads, head_dim].
    """

    def __init__(
        self,
        model: CausalLM,
        kernels: Kernels,
        *,
        dtype: torch.dtype,
        by_group: Sequence[PagedBatch],
        stage_layers: range,
        scales: Mapping[int, Tensor] = MappingProxyType({}),
    ) -> None:
        """`scales` are this rank's `KVScales`, for an FP8 `dtype`."""
        self.batch = by_group[0].batch
        self.clip_counter = ClipCounter(self.batch.ids.device) if dtype in _CLIP_LIMITS else None
        self.pools: list[Tensor] = []  # By cache group, of those that hold KV.
        # An indexer's keys, as a pool of one part and one head. They go by full-attention pages.
        self.index_pools: list[Tensor] = []
        self.layer_caches: dict[int, LayerCache] = {}  # Of the stage's layers that attend.
        self._batches = [group.batch for group in by_group]
        self._has_lookahead = False
        self._layers: list[list[int]] = []  # Of each pool,
        self._indexed_layers: list[list[int]] = []  # and of each index pool.
        self._attends: dict[int, Callable[[], None]] = {}  # By layer.
        self._attends_last_tokens: dict[int, Callable[[], None]] = {}  # Of the last layer alone.
        self._last_tokens_only = False
        self._group_attentions: list[PlannedAttention] = []
        for group, (slots, shared_batch, num_pages) in zip(
            attention_groups(model.spec), by_group, strict=False
        ):
            spec = group.attention
            batch = _with_heads(shared_batch, spec)
            layers = group.layers_in(stage_layers)
            page_shape = (PAGE_SIZE, spec.num_kv_heads, spec.head_dim)
            shape = (len(layers), spec.kv_parts, num_pages + 1, *page_shape)
            pool = zeros(shape, dtype, batch.ids.device)
            self.pools.append(pool)
            self._layers.append(layers)
            if not layers:
                continue
            for layer, kv in zip(layers, pool.unbind(), strict=True):
                cache = self._with_scales(LayerCache(batch, kv), spec, scales.get(layer))
                self.layer_caches[layer] = cache
            if spec.indexer:
                indexed = kernels.indexed_attention(slots, batch, spec)
                self._add_indexed(indexed, spec.indexer, layers, num_pages)
                continue
            attention = kernels.attention(slots, batch, spec, spec.window, dtype)
            self._group_attentions.append(attention)
            for layer in group.readers:
                source = model.spec.attentions[layer].kv_source
                assert source is not None
                self.layer_caches[layer] = self.layer_caches[source]
            for layer in *layers, *group.readers:
                kv, sinks = self.layer_caches[layer].kv, model.attention_sinks.get(layer)
                self._attends[layer] = partial(attention.run, kv, sinks)
                if layer == model.spec.num_layers - 1:
                    run = partial(attention.run, kv, sinks, last_tokens_only=True)
                    self._attends_last_tokens[layer] = run

    def plan_attention(
        self, plan: Plan, num_decode_rows: int, *, last_tokens_only: bool = False
    ) -> AttentionGraphKey | None:
        """Prepares a step's attention. `num_decode_rows` may include padding.

        With `last_tokens_only`, no other token's output of the model's last layer is read.
        Steps of one size with equal results may replay the same graph. With None, none may.
        """
        self._last_tokens_only = last_tokens_only
        if self.batch.lookahead is not None and (plan.image_spans or self._has_lookahead):
            _fill_lookahead(self.batch.lookahead, plan)
            self._has_lookahead = bool(plan.image_spans)
        query_lens = plan.query_lens[num_decode_rows:]
        seq_lens = plan.seq_lens[num_decode_rows:]
        keys = [
            attention.plan(
                num_decode_rows,
                query_lens,
                seq_lens,
                plan.prefill_pages,
                plan.prefixes,
                looks_ahead=bool(plan.image_spans),
            )
            for attention in self._group_attentions
        ]
        if None in keys:
            return None
        return tuple(value for key in keys if key for value in key)

    def attend(self, layer: int) -> None:
        """Runs the attention of one of the stage's layers."""
        is_trimmed = self._last_tokens_only and layer in self._attends_last_tokens
        (self._attends_last_tokens if is_trimmed else self._attends)[layer]()

    def follow_pools(self) -> None:
        """Points the layers' views at pools that were reallocated."""
        for pool, layers in zip(self.pools, self._layers, strict=True):
            for layer, kv in zip(layers, pool.unbind(), strict=True):
                point_at(self.layer_caches[layer].kv, kv)
        for pool, layers in zip(self.index_pools, self._indexed_layers, strict=True):
            for layer, keys in zip(layers, pool[:, 0, :, :, 0].unbind(), strict=True):
                index = self.layer_caches[layer].index_cache
                assert index
                point_at(index.keys, keys)

    def clear_batch(self) -> None:
        """Makes every row and token of the batch padding."""
        for batch in self._batches:
            batch.ends.zero_()
            batch.locations.zero_()

    def _add_indexed(
        self, attention: IndexedAttention, spec: IndexerSpec, layers: list[int], num_pages: int
    ) -> None:
        like = self.batch.queries
        shape = (len(layers), 1, num_pages + 1, PAGE_SIZE, 1, spec.head_dim)
        pool = zeros(shape, like.dtype, like.device)
        queries = zeros((len(like), spec.num_heads, spec.head_dim), like.dtype, like.device)
        self.index_pools.append(pool)
        self._indexed_layers.append(layers)
        self._group_attentions.append(attention)
        for layer, keys in zip(layers, pool[:, 0, :, :, 0].unbind(), strict=True):
            index = IndexCache(queries, keys)
            self.layer_caches[layer] = self.layer_caches[layer]._replace(index_cache=index)
            self._attends[layer] = partial(attention.run, self.layer_caches[layer].kv, index)

    def _with_scales(
        self, cache: LayerCache, spec: AttentionSpec, scales: Tensor | None
    ) -> LayerCache:
        """Adds what a layer needs to use an FP8 cache. Any other cache is returned as it is."""
        if not self.clip_counter:
            return cache
        if scales is None:
            scales = torch.ones(2, spec.num_kv_heads)
        device = cache.kv.device
        quantization = KVQuantization(
            scales=scales.to(device),
            limit=_CLIP_LIMITS[cache.kv.dtype],
            num_clipped=self.clip_counter.on_device,
        )
        by_head = scales[1].repeat_interleave(spec.num_heads // spec.num_kv_heads)
        output_scales = by_head[:, None].to(device) if (by_head != 1).any() else None
        return cache._replace(quantization=quantization, output_scales=output_scales)


def _with_heads(batch: Batch, spec: AttentionSpec) -> Batch:
    """Returns the batch with views of its `queries` and `attended` that suit one group's heads."""

    def view(buffer: Tensor, dim: int) -> Tensor:
        size = len(buffer) * spec.num_heads * dim
        return buffer.view(-1)[:size].view(len(buffer), spec.num_heads, dim)

    queries = view(batch.queries, spec.head_dim)
    return replace(batch, queries=queries, attended=view(batch.attended, spec.value_dim))


def _fill_lookahead(lookahead: Tensor, plan: Plan) -> None:
    """Lets each token of the plan's images see up to its image's end."""
    on_host = np.zeros(len(lookahead), np.int32)
    for row, start, stop in plan.image_spans:
        offset = plan.token_offset(row)
        on_host[start + offset : stop + offset] = range(stop - start - 1, -1, -1)
    lookahead.copy_(upload(on_host, lookahead.device))
