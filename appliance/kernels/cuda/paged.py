"""Our attention kernel. Lengths and page tables are read on the device, so it can be captured."""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE

_MAX_SPLITS = 32
_PROGRAMS = 256  # With fewer (row, KV head) pairs than this, each is split along its length.


@dataclass(frozen=True)
class TritonAttention:
    """A program takes the heads of one KV head, or some of them, for one token or for a tile."""

    slots: Slots
    batch: Batch
    spec: AttentionSpec
    window: int

    @property
    def tile_tokens(self) -> int:
        return (32 if self._is_wide else 64) // self._heads_at_once

    def short(self, rows: int, kv: Tensor, sinks: Tensor | None) -> None:
        spec, heads = self.spec, max(self._heads_at_once, 16)
        programs = rows * spec.kv_heads * triton.cdiv(spec.heads // spec.kv_heads, heads)
        splits = min(max(_PROGRAMS // programs, 1), _MAX_SPLITS)
        out, log_sums = self.batch.attended, None
        if splits > 1:
            out = out.new_empty((rows, spec.heads, splits, spec.value_dim), dtype=torch.float32)
            log_sums = out.new_empty((rows, spec.heads, splits))
        self._launch((splits, rows), kv, sinks, None, out, log_sums, heads, 1)
        if splits > 1:
            dims = spec.value_dim, triton.next_power_of_2(spec.value_dim)
            _merge[(rows * spec.heads,)](
                out, log_sums, self.batch.attended, splits, *dims, _MAX_SPLITS
            )

    def long(self, tiles: Tensor, kv: Tensor, sinks: Tensor | None) -> None:
        """A tile is a row, how far before its end the tile ends, and the tile's tokens."""
        sizes = self._heads_at_once, self.tile_tokens
        self._launch((1, len(tiles)), kv, sinks, tiles, self.batch.attended, None, *sizes)

    @property
    def _is_wide(self) -> bool:
        return self.spec.value_dim > 256

    @property
    def _heads_at_once(self) -> int:
        return int(min(triton.next_power_of_2(self.spec.heads // self.spec.kv_heads), 16))

    def _launch(
        self, grid: tuple[int, int], kv: Tensor, sinks: Tensor | None, tiles: Tensor | None,
        out: Tensor, log_sums: Tensor | None, heads: int, tokens: int,
    ) -> None:  # fmt: skip
        spec, batch, pages = self.spec, self.batch, self.slots.pages
        group, width = spec.heads // spec.kv_heads, triton.next_power_of_2(spec.value_dim)
        _attend[(spec.kv_heads * triton.cdiv(group, heads), *grid)](
            batch.queries, kv[0], kv[1] if len(kv) > 1 else None, sinks, pages, batch.slots,
            batch.ends, batch.last, tiles, out, log_sums, pages.stride(0),
            spec.scale or 1 / math.sqrt(spec.head_dim), spec.cap, self.window, spec.kv_heads, group,
            heads, tokens, spec.head_dim - spec.value_dim, spec.value_dim, width, PAGE_SIZE,
            32 if self._is_wide else 64,
            num_warps=max(width // 64, 2 if tiles is None else 4), num_stages=3 - (width > 128),
        )  # fmt: skip


@triton.jit(do_not_specialize=["page_stride"])
def _attend(
    queries, keys, values, sinks, pages, slots, ends, last, tiles, out, log_sums, page_stride,
    scale, CAP: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    HEADS: tl.constexpr, TOKENS: tl.constexpr, LEAD: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A key is LEAD dimensions and then DIM, which with no `values` are the value too."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    PARTS: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head, split, splits = tl.program_id(0) // PARTS, tl.program_id(1), tl.num_programs(1)
    row, lane = tl.program_id(2), tl.arange(0, TOKENS * HEADS)
    member, back = tl.program_id(0) % PARTS * HEADS + lane % HEADS, lane // HEADS
    real, token, count = member < GROUP, row, 1
    if tiles is None:
        end = tl.load(ends + row)
    else:
        skip, count = tl.load(tiles + 3 * row + 1), tl.load(tiles + 3 * row + 2)
        row = tl.load(tiles + 3 * row)
        end, token = tl.load(ends + row) - skip, tl.load(last + row) - skip - back
        real &= back < count
    table = pages + tl.load(slots + row) * page_stride
    first = tl.maximum(end - count + 1 - WINDOW, 0) if WINDOW else 0
    share = tl.cdiv(end - first, splits * BLOCK) * BLOCK
    stop = tl.minimum(end, first + (split + 1) * share)

    own, column = kv_head * GROUP + member, tl.arange(0, DIM_BLOCK)[None, :]
    head = token * KV_HEADS * GROUP + own
    query_at = queries + head[:, None] * (LEAD + DIM)
    query = tl.load(query_at + LEAD + column, mask=_within(real, column, DIM), other=0)
    if LEAD:
        lead = tl.arange(0, LEAD)[None, :]
        query_lead = tl.load(query_at + lead, mask=real[:, None], other=0)
    peak = tl.full([TOKENS * HEADS], -1e30, tl.float32)
    total = tl.zeros([TOKENS * HEADS], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + own, mask=real, other=0).to(tl.float32) * LOG2_E
        peak, total = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, total)
    weighted = tl.zeros([TOKENS * HEADS, DIM_BLOCK], tl.float32)
    for start in range(first + split * share, stop, BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < stop
        page = tl.load(table + position // PAGE, mask=inside, other=0).to(tl.int64)
        at = (((page * PAGE + position % PAGE) * KV_HEADS + kv_head) * (LEAD + DIM))[:, None]
        wanted = _within(inside, column, DIM)
        key = tl.load(keys + at + LEAD + column, mask=wanted, other=0.0).to(query.dtype)
        value = key
        if values is not None:
            value = tl.load(values + at + column, mask=wanted, other=0.0).to(query.dtype)
        score = tl.dot(query, tl.trans(key))
        if LEAD:
            key_lead = tl.load(keys + at + lead, mask=inside[:, None], other=0.0)
            score = tl.dot(query_lead, tl.trans(key_lead.to(query.dtype)), score)
        if CAP > 0:  # tanh, by way of the sigmoid.
            score = (2 * tl.sigmoid(score * (2 * scale / CAP)) - 1) * (CAP * LOG2_E)
        else:
            score *= scale * LOG2_E
        visible = inside[None, :]
        if tiles is not None:
            age = (end - back)[:, None] - position[None, :]
            visible = (age > 0) & (age <= WINDOW) if WINDOW else age > 0
        score = tl.where(visible, score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, axis=1))
        weight, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, axis=1)
        weighted = tl.dot(weight.to(value.dtype), value, weighted * decay[:, None])
        peak = new_peak

    total = tl.maximum(total, 1.0)  # Changes only a split with no tokens.
    part, result = head * splits + split, weighted / total[:, None]
    tl.store(out + part[:, None] * DIM + column, result, mask=_within(real, column, DIM))
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total), mask=real)


@triton.jit
def _within(rows, column, DIM: tl.constexpr):
    mask = rows[:, None]
    if DIM & (DIM - 1):
        mask &= column < DIM
    return mask


@triton.jit(do_not_specialize=["splits"])
def _merge(
    parts, log_sums, out, splits,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, MAX_SPLITS: tl.constexpr,
):  # fmt: skip
    head, split, column = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, DIM_BLOCK)
    part, real = head * splits + split, split < splits
    log_sum = tl.load(log_sums + part, mask=real, other=-float("inf"))
    wanted = _within(real, column[None, :], DIM)
    value = tl.load(parts + part[:, None] * DIM + column[None, :], mask=wanted, other=0)
    weight = tl.exp2(log_sum - tl.max(log_sum))
    merged = tl.sum(value * weight[:, None], axis=0) / tl.sum(weight)
    tl.store(out + head * DIM + column, merged, mask=column < DIM)
