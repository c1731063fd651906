"""LoRA for tiles of tokens that share an adapter: `_shrink` to its rank, and `_expand` back.

Ranks and offsets are read on the device, so one graph serves any mix of adapters. Most tiles that
a graph allows for are empty, so a program goes through several, until it meets such a one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.layers import activate
from appliance.kernels.cuda.pdl import is_chained, start_next, take_turn, wait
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


_SMALL, _LARGE = _Tuning(1024, 256, 128, 2048, 1), _Tuning(1 << 30, 128, 128, 4096, 4)
_SMALL_GATED = _SMALL._replace(outputs=256, programs=1024, warps=4)


def lora_tile_size(tokens: int) -> int:
    return SMALL_TILE if tokens <= _FEW_TOKENS else 64


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    tuning = _SMALL if lora.tile_size == SMALL_TILE else _LARGE
    shrunk = _shrunk(x, lora, module, len(widths), inputs, tuning)
    blocks = sum(-(-width // tuning.outputs) for width in widths)
    _expand[(blocks, _at_once(blocks, lora, tuning))](
        out, *shrunk, *(*widths, 0, 0)[:3], tuning.outputs,
        num_warps=tuning.warps, launch_pdl=is_chained(),
    )  # fmt: skip


def gated_lora(
    gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
) -> Tensor:
    tuning = _SMALL_GATED if lora.tile_size == SMALL_TILE else _LARGE._replace(outputs=64)
    shrunk, width = _shrunk(x, lora, module, 2, x.shape[1], tuning), gate_up.shape[1] // 2
    out, blocks = gate_up.new_empty(len(x), width), -(-width // tuning.outputs)
    _expand_gated[(blocks, _at_once(blocks, lora, tuning))](
        out, gate_up, *shrunk, width, tuning.outputs, *astuple(activation),
        num_warps=tuning.warps, launch_pdl=is_chained(),
    )  # fmt: skip
    return out


def _shrunk(
    x: Tensor, lora: Lora, module: int, parts: int, inputs: int, tuning: _Tuning
) -> tuple[object, ...]:
    """Returns the arguments that all three kernels take."""
    is_ids = x.ndim == 1
    splits = 1 if is_ids else min(-(-inputs // tuning.share), _MOST_SPLITS)
    ranks = -(-lora.max_rank // _RANK_BLOCK) * _RANK_BLOCK
    low = x.new_empty((len(x), parts, splits, ranks), dtype=torch.float32)
    shared = (
        low, lora.arena, lora.table, lora.order, lora.tiles, len(lora.tiles), module,
        lora.table.shape[1], inputs, parts, splits, ranks, lora.tile_size, _RANK_BLOCK,
    )  # fmt: skip
    _shrink[(splits, parts, _at_once(splits * parts, lora, tuning))](
        x, *shared, is_ids, tuning.inputs, launch_pdl=is_chained()
    )
    return shared


def _at_once(programs: int, lora: Lora, tuning: _Tuning) -> int:
    """Tiles, of which each takes `programs`."""
    return min(max(tuning.programs // programs, 1), len(lora.tiles))


@triton.jit(do_not_specialize=["most", "module"])
def _shrink(
    x, low, arena, table, order, tiles, most, module, MODULES: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    RANK_BLOCK: tl.constexpr, IS_IDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    SHARE: tl.constexpr = (INPUTS + SPLITS * BLOCK - 1) // (SPLITS * BLOCK) * BLOCK
    split, part, tile = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    slot, begin, count = _tile(tile, most, tiles)
    if (count == 0) | (slot < 0):
        take_turn()
    while (count > 0) & (slot >= 0):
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
    while (count > 0) & (slot >= 0):
        token, real = _tokens(order, begin, count, TILE)
        offset, rank = _place(table, slot * MODULES + module + part)
        tile += tl.num_programs(1)
        slot, begin, count = _tile(tile, most, tiles)
        if rank > 0:
            target = out + token * (FIRST + SECOND + THIRD) + column
            b, right = _first_rows(arena + offset + column, rank, width, inside, INPUTS, RANK_BLOCK)
            before = tl.load(target, mask=real & inside, other=0)  # `_shrink` has waited for it.
            wait()
            source = low + (token * PARTS + part) * SPLITS * RANKS
            after = _added(before, source, b, right, rank, width, real, inside, SPLITS, RANKS)
            tl.store(target, after, mask=real & inside)
    if tl.program_id(0) + tl.program_id(1) == 0:
        wait()  # Even with no tokens, so that this launch ends after the one before.


@triton.jit(do_not_specialize=["most", "module"])
def _expand_gated(
    out, gate_up, low, arena, table, order, tiles, most, module, MODULES: tl.constexpr,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr,
    TILE: tl.constexpr, RANK_BLOCK: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    tile, column = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside, arena = column < WIDTH, arena + column
    start_next()
    slot, begin, count = _tile(tile, most, tiles)
    while count > 0:
        token, real = _tokens(order, begin, count, TILE)
        offset, rank = _place(table, slot * MODULES + module, slot >= 0)
        up_offset, up_rank = _place(table, slot * MODULES + module + 1, slot >= 0)
        tile += tl.num_programs(1)
        slot, begin, count = _tile(tile, most, tiles)
        b, right = _first_rows(arena + offset, rank, WIDTH, inside, INPUTS, RANK_BLOCK)
        up_b, up_right = _first_rows(arena + up_offset, up_rank, WIDTH, inside, INPUTS, RANK_BLOCK)
        at, source = gate_up + token * 2 * WIDTH + column, low + token * 2 * SPLITS * RANKS
        gate = tl.load(at, mask=real & inside, other=0)  # `_shrink` has waited for both.
        up = tl.load(at + WIDTH, mask=real & inside, other=0)
        wait()
        # What `_shrink` has not written counts as 0.
        gate = _added(gate, source, b, right, rank, WIDTH, real & (rank > 0), inside, SPLITS, RANKS)
        source, has_up = source + SPLITS * RANKS, real & (up_rank > 0)
        up = _added(up, source, up_b, up_right, up_rank, WIDTH, has_up, inside, SPLITS, RANKS)
        result = activate(gate.to(tl.float32), up.to(tl.float32), KIND, SLOPE, LIMIT)
        tl.store(out + token * WIDTH + column, result, mask=real & inside)


@triton.jit
def _first_rows(place, rank, width, inside, INPUTS: tl.constexpr, RANK_BLOCK: tl.constexpr):
    """Of B: where they lie, and their values."""
    row = tl.arange(0, RANK_BLOCK)[:, None]
    b = place + rank * INPUTS + row * width
    return b, tl.load(b, mask=(row < rank) & inside, other=0)


@triton.jit
def _added(
    before, source, b, right, rank, width, real, inside, SPLITS: tl.constexpr, RANKS: tl.constexpr
):
    row = tl.arange(0, right.shape[0])
    source += row[None, :]
    total = tl.dot(_summed(source, real, SPLITS, RANKS).to(right.dtype), right)
    for first in tl.range(right.shape[0], rank, right.shape[0], num_stages=1):
        more = tl.load(b + first * width, mask=(first + row[:, None] < rank) & inside, other=0)
        total = tl.dot(_summed(source + first, real, SPLITS, RANKS).to(more.dtype), more, total)
    return before + total.to(before.dtype)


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
def _place(table, entry, has_adapter=True):
    """A module's offset and rank."""
    offset = tl.multiple_of(tl.load(table + 2 * entry, mask=has_adapter, other=0), 16)
    return offset, tl.load(table + 2 * entry + 1, mask=has_adapter, other=0).to(tl.int32)
