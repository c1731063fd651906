"""Our attention kernel. Lengths and page tables are read on the device, so it can be captured."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.pdl import is_chained, start_next, wait
from appliance.kernels.cuda.target import DATACENTER_BLACKWELL, HOPPER, major_capability
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE

Mode = Literal["short", "long", "shared", "rest"]  # The rest of short rows, after shared prefixes.
_MAX_PARTS = 32


class _Tuning(NamedTuple):
    queries: int  # Of a program: tokens times heads.
    keys: int  # At once.
    warps: int
    stages: int  # The page table takes every other one.
    programs: int  # With fewer than this, each is split along its length.


_TUNINGS = {
    "short": _Tuning(16, 64, 2, 3, 256),
    "long": _Tuning(64, 64, 4, 3, 0),
    # These two are small enough to share a processor: one multiplies while the other reads.
    "shared": _Tuning(64, 64, 4, 5, 132),
    "rest": _Tuning(16, 32, 1, 3, 512),
}
_LATENT_TUNINGS = {"short": _Tuning(16, 32, 4, 3, 256), "long": _Tuning(64, 64, 8, 2, 0)}


def _has_room(width: int) -> bool:
    """Whether the GPU's shared memory holds Hopper's tiles, for values of this width.

    A B200 has as much as Hopper, but its matrix instructions need more of it. Others have less.
    """
    major = major_capability()
    return major == HOPPER or (major == DATACENTER_BLACKWELL and width <= 256)


class Sharing(NamedTuple):
    """Short rows whose prefixes are attended to in groups."""

    starts: Tensor  # By row: the length of that prefix, or 0.
    order: Tensor  # Those rows, group by group.
    tiles: Tensor  # [tiles, 3]: first in `order`, the prefix's length, and count, which may be 0.


@dataclass(frozen=True)
class TritonAttention:
    """A program takes the heads of one KV head, or some of them, for one token or for a tile.

    A launch that `is_beside` the one before it runs at the same time.
    """

    slots: Slots
    batch: Batch
    spec: AttentionSpec
    window: int

    def tile_tokens(self, mode: Mode) -> int:
        return self._tuning(mode).queries // self._heads(mode)

    def short(
        self, rows: int, kv: Tensor, sinks: Tensor | None, sharing: Sharing | None = None,
        limit: Tensor | None = None, long_tiles: Tensor | None = None,
    ) -> None:  # fmt: skip
        """`limit` begins with the count of short rows, if that may be less than `rows`.

        What takes longest starts first: the short rows, unless their prefixes are shared.
        """
        spec, out, log_sums = self.spec, self.batch.attended, None
        mode: Mode = "rest" if sharing else "short"
        shared = self._splits("shared", len(sharing.tiles), _MAX_PARTS // 2) if sharing else 0
        splits = self._splits(mode, rows, _MAX_PARTS - shared)
        starts = sharing.starts if sharing else self.batch.ends  # Without sharing it is not read.
        if (parts := splits + shared) > 1:
            out = out.new_empty((rows, spec.num_heads, parts, spec.value_dim), dtype=torch.float32)
            log_sums = out.new_empty((rows, spec.num_heads, parts))
        results = out, log_sums, parts
        own, has_long = (mode, (splits, rows), kv, sinks, limit, starts), long_tiles is not None
        if not sharing:
            self._launch(*own, *results, is_beside=False, is_last=not has_long)
        if long_tiles is not None:
            self.long(long_tiles, kv, sinks, is_beside=not sharing)
        if sharing:
            _, order, tiles = sharing
            self._launch("shared", (shared, len(tiles)), kv, None, tiles, order, *results, has_long)
            self._launch(*own, *results, is_beside=True, is_last=True)
        if parts > 1:
            padded = 4 if parts <= 4 else 8 if parts <= 8 else _MAX_PARTS
            heads = math.gcd(spec.num_heads, _MAX_PARTS // padded)
            _merge[(spec.num_heads // heads, rows)](
                out, log_sums, starts, limit, self.batch.attended, splits, parts, heads, padded,
                spec.value_dim, triton.next_power_of_2(spec.value_dim), launch_pdl=is_chained(),
            )  # fmt: skip

    def long(
        self, tiles: Tensor, kv: Tensor, sinks: Tensor | None, is_beside: bool = False
    ) -> None:
        """A tile is a row, how far before its end the tile ends, and the tile's tokens.

        A token's result has the same bits in any tile.
        """
        results = self.batch.attended, None, 1
        self._launch("long", (1, len(tiles)), kv, sinks, tiles, None, *results, is_beside)

    def _tuning(self, mode: Mode) -> _Tuning:
        width = self.spec.value_dim
        tuning = (_LATENT_TUNINGS if width > 256 else _TUNINGS)[mode]
        if 128 < width <= 256:
            keys, programs = 64 if _has_room(width) else 32, min(tuning.programs, 256)
            return tuning._replace(keys=keys, warps=4, stages=2, programs=programs)
        if _has_room(width):
            return tuning
        most, stages = (32, 2) if width > 256 else (64, 3)
        return tuning._replace(
            queries=min(tuning.queries, most), keys=min(tuning.keys, most), stages=stages
        )

    def _heads(self, mode: Mode) -> int:
        group = triton.next_power_of_2(self.spec.num_heads // self.spec.num_kv_heads)
        return 16 if mode in ("short", "rest") else int(min(group, 16))

    def _programs(self, mode: Mode) -> int:
        """For each row or tile."""
        return self.spec.num_kv_heads * -(
            -self.spec.num_heads // self.spec.num_kv_heads // self._heads(mode)
        )

    def _splits(self, mode: Mode, count: int, most: int) -> int:
        return min(max(self._tuning(mode).programs // (count * self._programs(mode)), 1), most)

    def _launch(
        self, mode: Mode, grid: tuple[int, int], kv: Tensor, sinks: Tensor | None,
        tiles: Tensor | None, by_row: Tensor | None, out: Tensor, log_sums: Tensor | None,
        parts: int, is_beside: bool, is_last: bool = False,
    ) -> None:  # fmt: skip
        spec, batch, pages, tuning = self.spec, self.batch, self.slots.pages, self._tuning(mode)
        heads = self._heads(mode)
        _paged_attention_kernel[(self._programs(mode), *grid)](
            batch.queries, kv[0], kv[1] if len(kv) > 1 else None, sinks, pages, batch.slots,
            batch.ends, batch.last, tiles, by_row, out, log_sums, parts, int(is_beside),
            int(is_last), pages.stride(0), spec.scale or 1 / math.sqrt(spec.head_dim),
            "short" if mode == "rest" else mode, spec.softcap,
            self.window, spec.num_kv_heads, spec.num_heads // spec.num_kv_heads,
            heads, tuning.queries // heads,
            spec.head_dim - spec.value_dim, spec.value_dim, triton.next_power_of_2(spec.value_dim),
            PAGE_SIZE, tuning.keys, math.prod(kv.shape[1:]) >= 2**31,
            num_warps=tuning.warps, num_stages=tuning.stages, launch_pdl=is_chained(),
        )  # fmt: skip


@triton.jit(do_not_specialize=["parts", "is_beside", "is_last", "page_stride"])
def _paged_attention_kernel(
    queries, keys, values, sinks, pages, slots, ends, last, tiles, by_row, out, log_sums, parts,
    is_beside, is_last, page_stride, scale, MODE: tl.constexpr, CAP: tl.constexpr,
    WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEADS: tl.constexpr,
    TOKENS: tl.constexpr, LEAD: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr, BLOCK: tl.constexpr, IS_HUGE: tl.constexpr,
):  # fmt: skip
    """A key is LEAD dimensions and then DIM, which with no `values` are the value too."""
    LOG2_E: tl.constexpr = 1.4426950408889634
    SHARES: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head, split, splits = tl.program_id(0) // SHARES, tl.program_id(1), tl.num_programs(1)
    row, attn_dp_rank = tl.program_id(2), tl.arange(0, TOKENS * HEADS)
    member, back = tl.program_id(0) % SHARES * HEADS + attn_dp_rank % HEADS, attn_dp_rank // HEADS
    real, token, count, first, part = member < GROUP, row, 1, 0, split
    if is_last:  # A launch beside this one would not wait, and so must not start yet.
        start_next()
    if MODE == "short":
        end, first = tl.load(ends + row), tl.load(by_row + row, mask=parts > splits, other=0)
        if tiles is not None:
            is_short = row < tl.load(tiles)
            real, end, first = real & is_short, end * is_short, first * is_short
    else:
        tile = tiles + 3 * row
        row, end, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
        real &= back < count
        if MODE == "long":
            end, token = (tl.load(ends + row) - end) * (count > 0), tl.load(last + row) - end - back
        else:
            token, part = tl.load(by_row + row + back, mask=real, other=0), parts - 1 - split
            row = tl.load(by_row + row)
    table = pages + tl.load(slots + row) * page_stride
    if WINDOW:  # Blocks begin at the same positions, whatever the tile.
        oldest = end - count + 1 - WINDOW
        first = tl.maximum(oldest, 0) // BLOCK * BLOCK
    share = tl.cdiv(end - first, splits * BLOCK) * BLOCK
    stop = tl.minimum(end, first + (split + 1) * share)
    if is_beside == 0:  # Otherwise the launch before this one has waited for both.
        wait()
    start_next()

    own, column = kv_head * GROUP + member, tl.arange(0, DIM_BLOCK)[None, :]
    head = token * KV_HEADS * GROUP + own
    if LEAD:  # So wide that a large step's queries pass 32 bits.
        head = head.to(tl.int64)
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
    factor = (CAP if CAP > 0 else scale) * LOG2_E
    for start in range(first + split * share, stop, BLOCK):
        position = start + tl.arange(0, BLOCK)
        inside = position < stop
        if WINDOW:
            inside &= position >= oldest
        page = tl.load(table + position // PAGE, mask=inside, other=0)
        if IS_HUGE:  # Offsets of 32 bits take fewer registers.
            page = page.to(tl.int64)
        at = (((page * PAGE + position % PAGE) * KV_HEADS + kv_head) * (LEAD + DIM))[:, None]
        # A shared prefix is whole blocks.
        wanted = _within(tl.full([1], True, tl.int1) if MODE == "shared" else inside, column, DIM)
        key = tl.load(keys + at + LEAD + column, mask=wanted, other=0.0).to(query.dtype)
        value = key
        if values is not None:
            value = tl.load(values + at + column, mask=wanted, other=0.0).to(query.dtype)
        score = tl.dot(query, tl.trans(key))
        if LEAD:
            key_lead = tl.load(keys + at + lead, mask=inside[:, None], other=0.0)
            score = tl.dot(query_lead, tl.trans(key_lead.to(query.dtype)), score)
        if CAP > 0:  # tanh, by way of the sigmoid.
            score = 2 * tl.sigmoid(score * (2 * scale / CAP)) - 1
        if MODE == "short":
            score = tl.where(inside[None, :], score, -float("inf"))
        elif MODE == "long":
            age = (end - back)[:, None] - position[None, :]
            visible = (age > 0) & (age <= WINDOW) if WINDOW else age > 0
            score = tl.where(visible, score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, axis=1) * factor)
        weight, decay = tl.exp2(score * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weight, axis=1)
        weighted = tl.dot(weight.to(value.dtype), value, weighted * decay[:, None])
        peak = new_peak

    total = tl.maximum(total, 0.5)  # Changes only a split with no tokens.
    place, result = head * parts + part, weighted / total[:, None]
    tl.store(out + place[:, None] * DIM + column, result, mask=_within(real, column, DIM))
    if log_sums is not None:
        tl.store(log_sums + place, peak + tl.log2(total), mask=real)
    if tl.program_id(0) + split + tl.num_programs(2) - tl.program_id(2) == 1:
        wait()  # So that this launch ends after the one beside it.


@triton.jit
def _within(rows, column, DIM: tl.constexpr):
    mask = rows[:, None]
    if DIM & (DIM - 1):
        mask &= column < DIM
    return mask


@triton.jit(do_not_specialize=["splits", "parts"])
def _merge(
    results, log_sums, starts, limit, out, splits, parts, HEADS: tl.constexpr, PADDED: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    """A row's own `splits` come first among its parts."""
    row, part, column = tl.program_id(1), tl.arange(0, PADDED)[None, :], tl.arange(0, DIM_BLOCK)
    head = ((row * tl.num_programs(0) + tl.program_id(0)) * HEADS + tl.arange(0, HEADS))[:, None]
    start_next()
    is_shared = tl.load(starts + row, mask=parts > splits, other=0) > 0
    place, real = head * parts + part, part < tl.where(is_shared, parts, splits)
    inside = column < DIM
    if limit is not None:
        inside &= row < tl.load(limit)
    wait()
    log_sum = tl.load(log_sums + place, mask=real, other=-float("inf"))
    at = results + place[:, :, None] * DIM + column
    value = tl.load(at, mask=real[:, :, None] & inside, other=0)
    weight = tl.exp2(log_sum - tl.max(log_sum, axis=1)[:, None])
    merged = tl.sum(value * weight[:, :, None], axis=1) / tl.sum(weight, axis=1)[:, None]
    tl.store(out + head * DIM + column, merged, mask=inside)
