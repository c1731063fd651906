"""Attention for rows of one token. Lengths are read on the device, so it can be captured."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE

_MAX_SPLITS = 32
_PROGRAMS = 256  # With fewer (row, KV head) pairs than this, each is split along its length.
_BLOCK, _STAGES = 64, 3


def attend_short(rows: int, slots: Slots, batch: Batch, kv: Tensor) -> None:
    (_, heads, dim), kv_heads = batch.queries.shape, kv.shape[-2]
    splits = min(max(_PROGRAMS // (rows * kv_heads), 1), _MAX_SPLITS)
    out, log_sums = batch.attended, None
    if splits > 1:
        out = out.new_empty((rows, heads, splits, dim), dtype=torch.float32)
        log_sums = out.new_empty((rows, heads, splits))
    group = heads // kv_heads
    _attend[(kv_heads, splits, rows)](
        batch.queries, kv[0], kv[1], slots.pages, batch.slots, batch.ends, out, log_sums,
        slots.pages.stride(0), math.log2(math.e) / math.sqrt(dim),
        kv_heads, group, max(triton.next_power_of_2(group), 16), dim, PAGE_SIZE, _BLOCK,
        num_warps=max(dim // 64, 2), num_stages=_STAGES,
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](out, log_sums, batch.attended, splits, dim, _MAX_SPLITS)


@triton.jit(do_not_specialize=["page_stride"])
def _attend(
    queries, keys, values, pages, slots, ends, out, log_sums, page_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, GROUP_BLOCK: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    splits = tl.num_programs(1)
    end = tl.load(ends + row)
    table = pages + tl.load(slots + row) * page_stride
    share = tl.cdiv(end, splits * BLOCK) * BLOCK
    stop = tl.minimum(end, (split + 1) * share)

    member, column = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM)[None, :]
    head = (row * KV_HEADS + kv_head) * GROUP + member
    real = member < GROUP
    query = tl.load(queries + head[:, None] * DIM + column, mask=real[:, None], other=0)
    peak = tl.full([GROUP_BLOCK], -1e30, tl.float32)
    total = tl.zeros([GROUP_BLOCK], tl.float32)
    weighted = tl.zeros([GROUP_BLOCK, DIM], tl.float32)
    for start in range(split * share, stop, BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < stop
        page = tl.load(table + position // PAGE, mask=inside, other=0).to(tl.int64)
        at = (((page * PAGE + position % PAGE) * KV_HEADS + kv_head) * DIM)[:, None] + column
        key = tl.load(keys + at, mask=inside[:, None], other=0.0).to(query.dtype)
        value = tl.load(values + at, mask=inside[:, None], other=0.0).to(query.dtype)
        score = tl.where(inside[None, :], tl.dot(query, tl.trans(key)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, axis=1))
        weight, decay = tl.exp2(score - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, axis=1)
        weighted = tl.dot(weight.to(value.dtype), value, weighted * decay[:, None])
        peak = new_peak

    total = tl.maximum(total, 1.0)  # Changes only a split with no tokens.
    part = head * splits + split
    tl.store(out + part[:, None] * DIM + column, weighted / total[:, None], mask=real[:, None])
    if log_sums is not None:
        tl.store(log_sums + part, peak + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, log_sums, out, splits, DIM: tl.constexpr, MAX_SPLITS: tl.constexpr):
    head, split, column = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, DIM)
    part, real = head * splits + split, split < splits
    log_sum = tl.load(log_sums + part, mask=real, other=-float("inf"))
    value = tl.load(parts + part[:, None] * DIM + column[None, :], mask=real[:, None], other=0)
    weight = tl.exp2(log_sum - tl.max(log_sum))
    tl.store(out + head * DIM + column, tl.sum(value * weight[:, None], axis=0) / tl.sum(weight))
