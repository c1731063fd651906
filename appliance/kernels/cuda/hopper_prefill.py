"""Prefill attention for Hopper, in Gluon: FlashAttention-3's schedule, over paged KV.

In each program one warp loads with TMA, and two warp groups compute 64 queries each. They take
turns on the tensor cores, so that one's softmax runs during the other's GEMMs.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait
from appliance.kernels.cuda.prefill_merge import MAX_SPLITS, PrefillParts
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import HOPPER, major_capability, num_sms
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import PAGE_SIZE

_HEAD_DIMS = (64, 128, 256)
_MAX_SPLIT_ITEMS = 128  # About the SMs, but alike on all cards, so that ranks split alike.
_PAGE = gl.constexpr(PAGE_SIZE)
_BLOCK_M = gl.constexpr(64)  # The queries of one warp group.
_BOX = gl.constexpr(64)  # The columns of one TMA copy: the 128 bytes of the widest swizzle.
_STAGES = gl.constexpr(2)
_LOADER_REGISTERS = gl.constexpr(40)
# From this length on, programs take one head at a time, so that they share its KV in the L2 cache.
_MIN_KEYS_BY_HEAD = gl.constexpr(32_768)
# The barriers, by their first index. A buffer is empty once both warp groups have read it.
_KV_FULL = gl.constexpr(0)  # Each stage's keys, then each stage's values.
_KV_EMPTY = gl.constexpr(2 * _STAGES.value)
_Q_EMPTY = gl.constexpr(4 * _STAGES.value)
_Q_FULL = gl.constexpr(_Q_EMPTY.value + 1)
_TURNS = gl.constexpr(_Q_FULL.value + 1)  # One for each warp group.


class _Tuning(NamedTuple):
    """How the warp groups run."""

    registers: int  # Of each of their threads.
    overlaps_softmax: bool  # With the group's own GEMM too, which takes more registers.


_ALONE = _Tuning(registers=232, overlaps_softmax=True)
# This leaves each SM room for a program of decode attention, which reads while this multiplies.
_BESIDE_DECODES = _Tuning(registers=184, overlaps_softmax=False)


def suits_hopper_prefill(spec: AttentionSpec, window: int, kv_dtype: torch.dtype) -> bool:
    is_plain = not (window or spec.softcap or spec.has_sinks or spec.mla or spec.max_image_tokens)
    has_shape = spec.head_dim in _HEAD_DIMS and spec.num_heads // spec.num_kv_heads <= 64
    return major_capability() == HOPPER and kv_dtype.itemsize == 2 and is_plain and has_shape


@dataclass(frozen=True)
class HopperPrefill:
    """Attention from `batch.queries` into `batch.attended`, for tiles of prefill rows."""

    slots: Slots
    batch: Batch
    spec: AttentionSpec

    @property
    def tokens_per_tile(self) -> int:
        return 2 * int(_BLOCK_M.value) // self._block_h

    @property
    def leaves_room(self) -> bool:
        """Whether decode attention can share its SMs. Wide heads take all registers."""
        return self.spec.head_dim <= 128

    @property
    def _block_h(self) -> int:
        return next_power_of_2(self.spec.num_heads // self.spec.num_kv_heads)

    def num_splits(self, num_tiles: int) -> int:
        """Returns the parts of each tile's KV with which so many tiles would fill the GPU."""
        return min(max(_MAX_SPLIT_ITEMS // (num_tiles * self.spec.num_kv_heads), 1), MAX_SPLITS)

    def run(
        self,
        tiles: Tensor,
        kv: Tensor,
        *,
        num_splits: int = 1,
        is_concurrent: bool = False,
        has_decodes: bool = False,
    ) -> PrefillParts | None:
        """Attends for `prefill_tiles`, which should come longest first.

        With several splits, it returns their parts for the caller to merge. With `is_concurrent`,
        the launch runs at the same time as the attention launch before it.
        """
        spec = self.spec
        batch = self.batch
        tuning = _BESIDE_DECODES if has_decodes and self.leaves_room else _ALONE
        layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
        q_box = [_BLOCK_M.value // self._block_h, self._block_h, _BOX.value]
        pages = kv.view(-1, PAGE_SIZE, spec.num_kv_heads * spec.head_dim)
        num_items = len(tiles) * spec.num_kv_heads * num_splits
        parts = None
        if num_splits > 1:
            shape = len(tiles), spec.num_kv_heads, num_splits, 2 * int(_BLOCK_M.value)
            lse = kv.new_empty(shape, dtype=torch.float32)
            parts = PrefillParts(tiles, lse.new_empty(*shape, spec.head_dim), lse)
        _hopper_prefill_kernel[(min(num_items, num_sms(kv.device)),)](
            TensorDescriptor.from_tensor(batch.queries, q_box, layout),
            TensorDescriptor.from_tensor(pages, [1, PAGE_SIZE, _BOX.value], layout),
            parts.values if parts else batch.attended,
            parts.lse if parts else batch.attended,  # Unused without parts.
            self.slots.pages,
            batch.slots,
            batch.ends,
            batch.last,
            tiles,
            num_items,
            num_splits,
            kv.shape[1],
            self.slots.pages.stride(0),
            int(is_concurrent),
            (spec.scale or spec.head_dim**-0.5) * math.log2(math.e),
            NUM_KV_HEADS=spec.num_kv_heads,
            GROUP_SIZE=spec.num_heads // spec.num_kv_heads,
            HEAD_DIM=spec.head_dim,
            BLOCK_N=128 if spec.head_dim <= 128 else 64,
            SPLITS_KV=parts is not None,
            REGISTERS=tuning.registers,
            OVERLAPS_SOFTMAX=tuning.overlaps_softmax,
            num_warps=4,
            maxnreg=(2 * tuning.registers + _LOADER_REGISTERS.value) // 3,
            launch_pdl=True,
        )
        return parts


@gluon.jit(
    do_not_specialize=["num_items", "num_splits", "num_pages", "stride_page_table", "is_concurrent"]
)
def _hopper_prefill_kernel(
    q_desc,
    kv_desc,
    out_ptr,
    lse_ptr,
    page_table_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    last_token_ptr,
    tiles_ptr,
    num_items,
    num_splits,
    num_pages,
    stride_page_table,
    is_concurrent,
    qk_scale,
    NUM_KV_HEADS: gl.constexpr,
    GROUP_SIZE: gl.constexpr,
    HEAD_DIM: gl.constexpr,
    BLOCK_N: gl.constexpr,
    SPLITS_KV: gl.constexpr,
    REGISTERS: gl.constexpr,
    OVERLAPS_SOFTMAX: gl.constexpr,
):
    """Computes causal attention. An item of work is one tile's queries of one KV head.

    With SPLITS_KV, an item has one split of their KV, and `out` and `lse` are `PrefillParts`.

    Grid: persistent, (at most the SMs,)

    q:   [tokens, heads, HEAD_DIM]. A box has one warp group's tokens and heads.
    kv:  [2 * num_pages, PAGE_SIZE, NUM_KV_HEADS * HEAD_DIM]: keys, then values. A box has one page.
    out: [tokens, heads, HEAD_DIM]

    The other tensors are those of `paged_attention_kernel`.
    """
    NUM_BOXES: gl.constexpr = HEAD_DIM // _BOX
    DTYPE: gl.constexpr = kv_desc.dtype
    # Boxes that lie side by side have the layout of one larger tile.
    TILE_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    q_boxes = gl.allocate_shared_memory(
        DTYPE, [2 * NUM_BOXES, q_desc.block_shape[0], q_desc.block_shape[1], _BOX], q_desc.layout
    )
    kv_boxes = gl.allocate_shared_memory(
        DTYPE, [2 * _STAGES * NUM_BOXES * BLOCK_N // _PAGE, 1, _PAGE, _BOX], kv_desc.layout
    )
    q = q_boxes._reinterpret(DTYPE, [2, _BLOCK_M, HEAD_DIM], TILE_LAYOUT)
    kv = kv_boxes._reinterpret(DTYPE, [2 * _STAGES, BLOCK_N, HEAD_DIM], TILE_LAYOUT)
    barriers = gl.allocate_shared_memory(gl.int64, [_TURNS + 2, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(_TURNS + 2):
        mbarrier.init(barriers.index(index), 2 if index >= _KV_EMPTY and index <= _Q_EMPTY else 1)
    fence_async_shared()
    goes_by_head = num_items >= NUM_KV_HEADS * gl.num_programs(0)
    goes_by_head &= gl.load(seq_lens_ptr + gl.load(tiles_ptr)) >= _MIN_KEYS_BY_HEAD
    if is_concurrent == 0:  # Otherwise the launch before this one has waited for both.
        pdl_wait()
    pdl_launch_dependents()

    items = (
        tiles_ptr, row_slots_ptr, seq_lens_ptr, last_token_ptr, num_items, goes_by_head, num_splits
    )  # fmt: skip
    BLOCK_H: gl.constexpr = q_desc.block_shape[1]
    gl.warp_specialize(
        [
            (_compute, (
                q, kv, barriers, items, out_ptr, lse_ptr, qk_scale, gl.constexpr(0),
                NUM_KV_HEADS, GROUP_SIZE, BLOCK_H, SPLITS_KV, OVERLAPS_SOFTMAX,
            )),
            (_compute, (
                q, kv, barriers, items, out_ptr, lse_ptr, qk_scale, gl.constexpr(1),
                NUM_KV_HEADS, GROUP_SIZE, BLOCK_H, SPLITS_KV, OVERLAPS_SOFTMAX,
            )),
            (_load, (
                q_desc, kv_desc, q_boxes, kv_boxes, barriers, items, page_table_ptr,
                stride_page_table, num_pages, NUM_KV_HEADS, GROUP_SIZE, HEAD_DIM, BLOCK_N,
                SPLITS_KV,
            )),
        ],
        [4, 1],
        [REGISTERS, _LOADER_REGISTERS],
    )  # fmt: skip
    if gl.program_id(0) == 0:  # So that a concurrent launch ends after the one before it.
        pdl_wait()


@gluon.jit
def _item(items, wave, NUM_KV_HEADS: gl.constexpr, BLOCK_N: gl.constexpr, SPLITS_KV: gl.constexpr):
    """Returns the item's number, KV head, slot, last token, tokens, first key and keys.

    It may have no keys. Every other wave is dealt out backwards, which evens out tiles that come
    longest first. A split before the last counts as one token, since all its queries see every key.
    """
    tiles_ptr, row_slots_ptr, seq_lens_ptr, last_token_ptr, num_items = items[:5]
    goes_by_head, num_splits = items[5:]
    program = gl.program_id(0)
    if wave % 2 == 1:
        program = gl.num_programs(0) - 1 - program
    item = wave * gl.num_programs(0) + program
    if SPLITS_KV:
        tile = item // num_splits // NUM_KV_HEADS
        kv_head = item // num_splits % NUM_KV_HEADS
    else:
        num_tiles = num_items // NUM_KV_HEADS
        tile = gl.where(goes_by_head, item % num_tiles, item // NUM_KV_HEADS)
        kv_head = gl.where(goes_by_head, item // num_tiles, item % NUM_KV_HEADS)
    tile_ptr = tiles_ptr + 3 * tile
    row = gl.load(tile_ptr, mask=item < num_items, other=0)
    num_later_tokens = gl.load(tile_ptr + 1, mask=item < num_items, other=0)
    num_tokens = gl.load(tile_ptr + 2, mask=item < num_items, other=0)
    kv_end = gl.where(num_tokens > 0, gl.load(seq_lens_ptr + row) - num_later_tokens, 0)
    last_token = gl.load(last_token_ptr + row) - num_later_tokens
    kv_start = 0
    if SPLITS_KV:
        split = item % num_splits
        num_blocks = (kv_end - num_tokens) // BLOCK_N + 1  # Up to that of the first query.
        kv_start = split * num_blocks // num_splits * BLOCK_N
        if split < num_splits - 1:
            kv_end = (split + 1) * num_blocks // num_splits * BLOCK_N
            num_tokens = gl.minimum(num_tokens, 1)
        kv_end -= kv_start
    slot = gl.load(row_slots_ptr + row)
    return item, kv_head, slot, last_token, num_tokens, kv_start, kv_end


@gluon.jit
def _load(
    q_desc, kv_desc, q_boxes, kv_boxes, barriers, items, page_table_ptr, stride_page_table,
    num_pages, NUM_KV_HEADS: gl.constexpr, GROUP_SIZE: gl.constexpr, HEAD_DIM: gl.constexpr,
    BLOCK_N: gl.constexpr, SPLITS_KV: gl.constexpr,
):  # fmt: skip
    """Loads each item's queries, and its blocks of KV from the last to the first."""
    num_blocks_done = 0
    q_phase = 1
    for wave in range(gl.cdiv(items[4], gl.num_programs(0))):
        item = _item(items, wave, NUM_KV_HEADS, BLOCK_N, SPLITS_KV)
        _, kv_head, slot, last_token, _, kv_start, kv_end = item
        first_page_ptr = page_table_ptr + slot * stride_page_table + kv_start // _PAGE
        last_block = gl.cdiv(kv_end, BLOCK_N) - 1
        for block in range(last_block, -1, -1):
            pages_ptr = first_page_ptr + block * (BLOCK_N // _PAGE)
            _load_block(
                kv_desc, kv_boxes, barriers, pages_ptr, num_pages, kv_end - block * BLOCK_N,
                kv_head, num_blocks_done, HEAD_DIM, BLOCK_N,
            )  # fmt: skip
            num_blocks_done += 1
            if block == last_block:  # Only now, since the item before holds its queries longest.
                mbarrier.wait(barriers.index(_Q_EMPTY), q_phase)
                q_phase ^= 1
                _load_queries(q_desc, q_boxes, barriers, last_token, kv_head * GROUP_SIZE)


@gluon.jit
def _load_queries(q_desc, q_boxes, barriers, last_token, first_head):
    """Loads a whole tile. Tokens and heads that are not the item's are computed, and not stored."""
    NUM_BOXES: gl.constexpr = q_boxes.shape[0] // 2
    mbarrier.expect(barriers.index(_Q_FULL), q_boxes.shape[0] * _BLOCK_M * _BOX * 2)
    for group in gl.static_range(2):
        first_token = last_token + 1 - (2 - group) * q_desc.block_shape[0]
        for box in gl.static_range(NUM_BOXES):
            tma.async_copy_global_to_shared(
                q_desc,
                [first_token, first_head, box * _BOX],
                barriers.index(_Q_FULL),
                q_boxes.index(group * NUM_BOXES + box),
            )


@gluon.jit
def _load_block(
    kv_desc, kv_boxes, barriers, pages_ptr, num_pages, num_keys, kv_head, count,
    HEAD_DIM: gl.constexpr, BLOCK_N: gl.constexpr,
):  # fmt: skip
    """Loads the keys and then the values of a block, of which only `num_keys` may be read.

    What lies past those may be NaN, which even a weight of 0 would spread. TMA fills in zeros
    before a page's start, so a page that is not whole is shifted until it ends with its last key.
    """
    NUM_BOXES: gl.constexpr = HEAD_DIM // _BOX
    PAGES_PER_BLOCK: gl.constexpr = BLOCK_N // _PAGE
    pages = ()
    for index in gl.static_range(PAGES_PER_BLOCK):
        pages += (gl.load(pages_ptr + index, mask=index * _PAGE < num_keys, other=0),)  # type: ignore[assignment]
    for part in gl.static_range(2):
        buffer = part * _STAGES + count % _STAGES
        mbarrier.wait(barriers.index(_KV_EMPTY + buffer), count // _STAGES % 2 ^ 1)
        mbarrier.expect(barriers.index(_KV_FULL + buffer), BLOCK_N * HEAD_DIM * 2)
        for index in gl.static_range(PAGES_PER_BLOCK):
            shift = gl.minimum(num_keys - (index + 1) * _PAGE, 0)
            for box in gl.static_range(NUM_BOXES):
                tma.async_copy_global_to_shared(
                    kv_desc,
                    [part * num_pages + pages[index], shift, kv_head * HEAD_DIM + box * _BOX],
                    barriers.index(_KV_FULL + buffer),
                    kv_boxes.index((buffer * NUM_BOXES + box) * PAGES_PER_BLOCK + index),
                )


@gluon.jit
def _compute(
    q_tiles, kv, barriers, items, out_ptr, lse_ptr, qk_scale, GROUP: gl.constexpr,
    NUM_KV_HEADS: gl.constexpr, GROUP_SIZE: gl.constexpr, BLOCK_H: gl.constexpr,
    SPLITS_KV: gl.constexpr, OVERLAPS_SOFTMAX: gl.constexpr,
):  # fmt: skip
    """Runs one warp group's online softmax, in base 2, for each of the program's items."""
    BLOCK_N: gl.constexpr = kv.shape[1]
    HEAD_DIM: gl.constexpr = kv.shape[2]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_N, 16])
    OUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HEAD_DIM, 16])
    q = q_tiles.index(GROUP)
    no_scores = gl.zeros([_BLOCK_M, BLOCK_N], gl.float32, SCORES)
    count = 0  # Of the blocks whose keys have been taken.
    turn = 1 - GROUP
    q_phase = 0
    next_item = _item(items, 0, NUM_KV_HEADS, BLOCK_N, SPLITS_KV)
    for wave in range(gl.cdiv(items[4], gl.num_programs(0))):
        item, kv_head, _, last_token, num_tokens, _, kv_end = next_item
        next_item = _item(items, wave + 1, NUM_KV_HEADS, BLOCK_N, SPLITS_KV)
        first_part_row = (2 * item + GROUP) * _BLOCK_M
        lse_ptrs = lse_ptr + first_part_row + gl.arange(0, _BLOCK_M, gl.SliceLayout(1, SCORES))
        if kv_end > 0:
            offs_t = _tokens_before_last(gl.SliceLayout(1, SCORES), GROUP, BLOCK_H)
            positions = kv_end - 1 - gl.minimum(offs_t, num_tokens - 1)
            last_block = (kv_end - 1) // BLOCK_N
            num_unmasked = gl.minimum((kv_end - num_tokens + 1) // BLOCK_N, last_block)
            m_i = gl.full([_BLOCK_M], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
            l_i = gl.zeros_like(m_i)

            mbarrier.wait(barriers.index(_Q_FULL), q_phase)
            q_phase ^= 1
            qk = warpgroup_mma(
                q, _full(kv, barriers, 0, count).permute((1, 0)), no_scores, use_acc=False
            )
            _release(barriers, 0, count)
            qk = _mask_scores(qk, last_block, kv_end, positions)
            p, m_i, l_i, alpha = _softmax(qk, m_i, l_i, qk_scale)
            p = gl.convert_layout(p.to(kv.dtype), gl.DotOperandLayout(0, OUT, 2))
            acc = gl.zeros([_BLOCK_M, HEAD_DIM], gl.float32, OUT)
            state = p, acc, m_i, l_i, alpha, count + 1, turn
            for block in range(last_block - 1, num_unmasked - 1, -1):
                state = _step(
                    q, kv, barriers, state, no_scores, qk_scale, (block, kv_end, positions),
                    GROUP, OVERLAPS_SOFTMAX,
                )  # fmt: skip
            for _block in range(num_unmasked):
                state = _step(
                    q, kv, barriers, state, no_scores, qk_scale, None, GROUP, OVERLAPS_SOFTMAX
                )
            mbarrier.arrive(barriers.index(_Q_EMPTY))
            p, acc, m_i, l_i, alpha, count, turn = state
            acc = warpgroup_mma(p, _full(kv, barriers, 1, count - 1), _scale_rows(acc, alpha))
            _release(barriers, 1, count - 1)

            out = _scale_rows(acc, 1 / l_i)
            offs_m = gl.arange(0, _BLOCK_M, gl.SliceLayout(1, OUT))[:, None]
            offs_d = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUT))[None, :]
            if SPLITS_KV:
                gl.store(out_ptr + (first_part_row + offs_m) * HEAD_DIM + offs_d, out)
                gl.store(lse_ptrs, m_i + gl.log2(l_i))
            else:
                out_t = _tokens_before_last(gl.SliceLayout(1, OUT), GROUP, BLOCK_H)[:, None]
                out_h = offs_m % BLOCK_H
                out_rows = ((last_token - out_t) * NUM_KV_HEADS + kv_head) * GROUP_SIZE + out_h
                mask = (out_t < num_tokens) & (out_h < GROUP_SIZE)
                gl.store(out_ptr + out_rows * HEAD_DIM + offs_d, out.to(kv.dtype), mask=mask)
        elif SPLITS_KV:
            gl.store(lse_ptrs, -float("inf"), mask=num_tokens > 0)


@gluon.jit
def _step(
    q, kv, barriers, state, no_scores, qk_scale, diagonal, GROUP: gl.constexpr,
    OVERLAPS_SOFTMAX: gl.constexpr,
):  # fmt: skip
    """Multiplies the block before by its values, and this block's keys. A `diagonal` is masked."""
    p, acc, m_i, l_i, alpha, count, turn = state
    own_turn = barriers.index(_TURNS + GROUP)
    other_turn = barriers.index(_TURNS + 1 - GROUP)
    if OVERLAPS_SOFTMAX:
        keys = _full(kv, barriers, 0, count).permute((1, 0))
        mbarrier.wait(own_turn, turn % 2)
        pending_qk = warpgroup_mma(q, keys, no_scores, use_acc=False, is_async=True)
        acc = _scale_rows(acc, alpha)
        pending_acc = warpgroup_mma(p, _full(kv, barriers, 1, count - 1), acc, is_async=True)
        mbarrier.arrive(other_turn)
        qk = warpgroup_mma_wait(1, [pending_qk])
    else:
        acc = _scale_rows(acc, alpha)
        values = _full(kv, barriers, 1, count - 1)
        mbarrier.wait(own_turn, turn % 2)
        acc = warpgroup_mma(p, values, acc)
        keys = _full(kv, barriers, 0, count).permute((1, 0))
        pending_qk = warpgroup_mma(q, keys, no_scores, use_acc=False, is_async=True)
        mbarrier.arrive(other_turn)
        _release(barriers, 1, count - 1)
        qk = warpgroup_mma_wait(0, [pending_qk])
    _release(barriers, 0, count)
    if diagonal is not None:
        qk = _mask_scores(qk, diagonal[0], diagonal[1], diagonal[2])
    weights, m_i, l_i, alpha = _softmax(qk, m_i, l_i, qk_scale)
    if OVERLAPS_SOFTMAX:
        # This returns at once. Without its branch, the assembler would put the softmax after the
        # wait that follows, and nothing would overlap.
        _full(kv, barriers, 1, count - 1)
        acc, _ = warpgroup_mma_wait(0, [pending_acc, p])
        _release(barriers, 1, count - 1)
    p = gl.convert_layout(weights.to(kv.dtype), p.type.layout)
    return p, acc, m_i, l_i, alpha, count + 1, turn + 1


@gluon.jit
def _full(kv, barriers, PART: gl.constexpr, count):
    """Waits for a block's keys (part 0) or values, and returns them."""
    buffer = PART * _STAGES + count % _STAGES
    mbarrier.wait(barriers.index(_KV_FULL + buffer), count // _STAGES % 2)
    return kv.index(buffer)


@gluon.jit
def _release(barriers, PART: gl.constexpr, count):
    mbarrier.arrive(barriers.index(_KV_EMPTY + PART * _STAGES + count % _STAGES))


@gluon.jit
def _tokens_before_last(LAYOUT: gl.constexpr, GROUP: gl.constexpr, BLOCK_H: gl.constexpr):
    """Returns how far each of a warp group's queries lies before its tile's last token."""
    return ((2 - GROUP) * _BLOCK_M - 1 - gl.arange(0, _BLOCK_M, LAYOUT)) // BLOCK_H


@gluon.jit
def _mask_scores(qk, block, kv_end, query_positions):
    """Hides each query's later keys, and the zeros before those of a shifted page."""
    BLOCK_N: gl.constexpr = qk.shape[1]
    columns = block * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, qk.type.layout))
    last_page_start = kv_end // _PAGE * _PAGE
    shifted = columns - (last_page_start + _PAGE - kv_end)
    shifted = gl.where(shifted >= last_page_start, shifted, kv_end)
    positions = gl.where(columns < last_page_start, columns, shifted)
    return gl.where(positions[None, :] <= query_positions[:, None], qk, -float("inf"))


@gluon.jit
def _softmax(qk, m_i, l_i, qk_scale):
    """Returns a block's weights, the new maxima and sums, and the factor of what came before."""
    m_new = gl.maximum(m_i, gl.max(qk, axis=1) * qk_scale)
    p = gl.exp2(qk * qk_scale - m_new[:, None])
    alpha = gl.exp2(m_i - m_new)
    return p, m_new, l_i * alpha + gl.sum(p, axis=1), alpha


@gluon.jit
def _scale_rows(acc, factors):
    return acc * gl.convert_layout(factors, gl.SliceLayout(1, acc.type.layout))[:, None]
