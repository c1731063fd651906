"""LoRA for tiles of tokens that share an adapter: `_shrink` to its rank, and `_expand` back.

Ranks and offsets are read on the device, so one graph serves any mix of adapters. Most tiles that
a graph allows for are empty, so a program goes through several, until it meets such a one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.chain import is_chained, start_next, take_turn, wait
from appliance.kernels.interface import Lora

_RANK_BLOCK = 16
_FEW_TOKENS = 512
_MOST_SPLITS = 8
SMALL_TILE = 16


class _Tuning(NamedTuple):
    share: int  # Few tokens make few tiles, so a program takes only so many of a tile's inputs.
    inputs: int
    outputs: int
    programs: int
    warps: int


_SMALL, _LARGE = _Tuning(1024, 256, 256, 2048, 2), _Tuning(1 << 30, 128, 128, 4096, 4)


def lora_tile_size(tokens: int) -> int:
    return SMALL_TILE if tokens <= _FEW_TOKENS else 64


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    tokens, parts, tiles, is_ids = len(x), len(widths), len(lora.tiles), x.ndim == 1
    tuning = _SMALL if lora.tile_size == SMALL_TILE else _LARGE
    splits = 1 if is_ids else min(-(-inputs // tuning.share), _MOST_SPLITS)
    ranks = -(-lora.max_rank // _RANK_BLOCK) * _RANK_BLOCK
    low = out.new_empty((tokens, parts, splits, ranks), dtype=torch.float32)
    shared = (
        low, lora.arena, lora.table, lora.order, lora.tiles, tiles, module, lora.table.shape[1],
        inputs, parts, splits, ranks, lora.tile_size, _RANK_BLOCK,
    )  # fmt: skip

    def at_once(programs: int) -> int:
        return min(max(tuning.programs // programs, 1), tiles)

    _shrink[(splits, parts, at_once(splits * parts))](
        x, *shared, is_ids, tuning.inputs, launch_pdl=is_chained()
    )
    blocks = sum(-(-width // tuning.outputs) for width in widths)
    _expand[(blocks, at_once(blocks))](
        out,
        *shared,
        *(*widths, 0, 0)[:3],
        tuning.outputs,
        num_warps=tuning.warps,
        launch_pdl=is_chained(),
    )


@triton.jit(do_not_specialize=["most", "module"])
def _shrink(
    x, low, arena, table, order, tiles, most, module, MODULES: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    RANK_BLOCK: tl.constexpr, IS_IDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    SHARE: tl.constexpr = (INPUTS + SPLITS * BLOCK - 1) // (SPLITS * BLOCK) * BLOCK
    split, part, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, begin, count = _tile(tile, most, tiles)
    if count == 0:
        take_turn()
    while count > 0:
        token, real = _tokens(order, begin, count, TILE)
        offset, rank = _place(table, slot * MODULES + module + part)
        tile += tl.num_programs(2)
        slot, begin, count = _tile(tile, most, tiles)
        take_turn()
        for first in range(0, rank, RANK_BLOCK):
            row = first + tl.arange(0, RANK_BLOCK)[None, :]
            a = arena + offset + row * INPUTS
            if IS_IDS:
                ids = tl.load(x + token, mask=real, other=0)
                total = tl.load(a + ids, mask=real & (row < rank), other=0).to(tl.float32)
            else:
                total = tl.zeros([TILE, RANK_BLOCK], tl.float32)
                for start in range(0, SHARE, BLOCK):
                    column = split * SHARE + start + tl.arange(0, BLOCK)
                    inside = column < INPUTS
                    left = tl.load(x + token * INPUTS + column, mask=real & inside, other=0)
                    right = tl.load(
                        a + column[:, None], mask=inside[:, None] & (row < rank), other=0
                    )
                    total = tl.dot(left, right, total)
            at = low + ((token * PARTS + part) * SPLITS + split) * RANKS + row
            tl.store(at, total, mask=real)


@triton.jit(do_not_specialize=["most", "module"])
def _expand(
    out, low, arena, table, order, tiles, most, module, MODULES: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    RANK_BLOCK: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    FIRST_BLOCKS: tl.constexpr = (FIRST + BLOCK - 1) // BLOCK
    SECOND_BLOCKS: tl.constexpr = (SECOND + BLOCK - 1) // BLOCK
    block, tile = tl.program_id(0), tl.program_id(1)
    past_first = (block >= FIRST_BLOCKS).to(tl.int32)
    past_second = (block >= FIRST_BLOCKS + SECOND_BLOCKS).to(tl.int32)
    part = past_first + past_second
    block -= past_first * FIRST_BLOCKS + past_second * SECOND_BLOCKS
    width = FIRST + past_first * (SECOND - FIRST) + past_second * (THIRD - SECOND)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, out = column < width, out + past_first * FIRST + past_second * SECOND
    start_next()
    slot, begin, count = _tile(tile, most, tiles)
    while count > 0:
        token, real = _tokens(order, begin, count, TILE)
        offset, rank = _place(table, slot * MODULES + module + part)
        tile += tl.num_programs(1)
        slot, begin, count = _tile(tile, most, tiles)
        if rank > 0:
            row, target = tl.arange(0, RANK_BLOCK), out + token * (FIRST + SECOND + THIRD) + column
            b = arena + offset + rank * INPUTS + row[:, None] * width + column
            right = tl.load(b, mask=(row[:, None] < rank) & inside, other=0)
            before = tl.load(target, mask=real & inside, other=0)  # `_shrink` has waited for it.
            wait()
            source = low + (token * PARTS + part) * SPLITS * RANKS + row[None, :]
            total = tl.dot(_summed(source, real, SPLITS, RANKS).to(right.dtype), right)
            for first in tl.range(RANK_BLOCK, rank, RANK_BLOCK, num_stages=1):
                more = tl.load(
                    b + first * width, mask=(first + row[:, None] < rank) & inside, other=0
                )
                total = tl.dot(
                    _summed(source + first, real, SPLITS, RANKS).to(more.dtype), more, total
                )
            tl.store(target, before + total.to(before.dtype), mask=real & inside)
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait()  # Even with no tokens, so that this launch ends after the one before.


@triton.jit
def _summed(source, real, SPLITS: tl.constexpr, RANKS: tl.constexpr):
    total = tl.load(source, mask=real, other=0)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(source + split * RANKS, mask=real, other=0)
    return total


@triton.jit
def _tile(tile, most, tiles):
    at = tiles + 3 * tl.minimum(tile, most - 1)
    return tl.load(at), tl.load(at + 1), tl.where(tile < most, tl.load(at + 2), 0)


@triton.jit
def _tokens(order, begin, count, TILE: tl.constexpr):
    """And which of them are real, both as columns."""
    index = tl.arange(0, TILE)[:, None]
    return tl.load(order + begin + index, mask=index < count, other=0).to(tl.int64), index < count


@triton.jit
def _place(table, entry):
    """A module's offset and rank."""
    offset = tl.multiple_of(tl.load(table + 2 * entry), 16)
    return offset, tl.load(table + 2 * entry + 1).to(tl.int32)
