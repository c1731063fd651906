"""LoRA for tiles of tokens that share an adapter: `_shrink` to its rank, and `_expand` back.

Ranks and offsets are read on the device, so one graph serves any mix of adapters.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Lora

_RANK_BLOCK = 16
_FEW_TOKENS = 512
_SPLITS = 8  # Few tokens make few tiles, so each tile's inputs are shared among several programs.


def lora_tile_size(tokens: int) -> int:
    return 16 if tokens <= _FEW_TOKENS else 64


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    tokens, parts, tiles, is_ids = len(x), len(widths), len(lora.tiles), x.ndim == 1
    splits = _SPLITS if tokens <= _FEW_TOKENS and not is_ids else 1
    ranks = triton.cdiv(lora.max_rank, _RANK_BLOCK) * _RANK_BLOCK
    low = out.new_empty((tokens, parts, splits, ranks), dtype=torch.float32)
    shared = (
        low, lora.arena, lora.table, lora.order, lora.tiles, module, lora.table.shape[1],
        inputs, parts, splits, ranks, lora.tile_size, _RANK_BLOCK,
    )  # fmt: skip
    _shrink[(tiles, parts, splits)](x, *shared, is_ids, 128)
    block = 256 if tokens <= _FEW_TOKENS else 128
    blocks = sum(triton.cdiv(width, block) for width in widths)
    _expand[(blocks, tiles)](out, *shared, *(*widths, 0, 0)[:3], block)


@triton.jit(do_not_specialize=["module"])
def _shrink(
    x, low, arena, table, order, tiles, module, MODULES: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    RANK_BLOCK: tl.constexpr, IS_IDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    part, split = tl.program_id(1), tl.program_id(2)
    token, real, offset, rank = _tile(
        tl.program_id(0), module + part, table, order, tiles, MODULES, TILE
    )
    SHARE: tl.constexpr = (INPUTS + SPLITS * BLOCK - 1) // (SPLITS * BLOCK) * BLOCK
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
                left = tl.load(
                    x + token * INPUTS + column[None, :], mask=real & inside[None, :], other=0
                )
                right = tl.load(a + column[:, None], mask=inside[:, None] & (row < rank), other=0)
                total = tl.dot(left, right, total)
        tl.store(low + ((token * PARTS + part) * SPLITS + split) * RANKS + row, total, mask=real)


@triton.jit(do_not_specialize=["module"])
def _expand(
    out, low, arena, table, order, tiles, module, MODULES: tl.constexpr, INPUTS: tl.constexpr,
    PARTS: tl.constexpr, SPLITS: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr,
    RANK_BLOCK: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    FIRST_BLOCKS: tl.constexpr = (FIRST + BLOCK - 1) // BLOCK
    SECOND_BLOCKS: tl.constexpr = (SECOND + BLOCK - 1) // BLOCK
    block = tl.program_id(0)
    past_first = (block >= FIRST_BLOCKS).to(tl.int32)
    past_second = (block >= FIRST_BLOCKS + SECOND_BLOCKS).to(tl.int32)
    part = past_first + past_second
    block -= past_first * FIRST_BLOCKS + past_second * SECOND_BLOCKS
    width = FIRST + past_first * (SECOND - FIRST) + past_second * (THIRD - SECOND)
    token, real, offset, rank = _tile(
        tl.program_id(1), module + part, table, order, tiles, MODULES, TILE
    )
    if rank > 0:
        column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = column < width
        target = out + token * (FIRST + SECOND + THIRD) + past_first * FIRST + past_second * SECOND
        total = tl.load(target + column, mask=real & inside, other=0).to(tl.float32)
        b = arena + offset + rank * INPUTS + column
        for first in range(0, rank, RANK_BLOCK):
            row = first + tl.arange(0, RANK_BLOCK)
            right = tl.load(b + row[:, None] * width, mask=(row[:, None] < rank) & inside, other=0)
            source = low + (token * PARTS + part) * SPLITS * RANKS + row[None, :]
            left = tl.zeros([TILE, RANK_BLOCK], tl.float32)
            for split in tl.static_range(SPLITS):
                left += tl.load(source + split * RANKS, mask=real, other=0)
            total = tl.dot(left.to(right.dtype), right, total)
        tl.store(target + column, total, mask=real & inside)


@triton.jit
def _tile(tile, module, table, order, tiles, MODULES: tl.constexpr, TILE: tl.constexpr):
    """Its tokens and which of them are real, as columns; its module's offset and rank."""
    slot, first = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 1)
    count = tl.load(tiles + 3 * tile + 2)
    place = table + (slot * MODULES + module) * 2
    offset = tl.multiple_of(tl.load(place), 16)
    rank = tl.load(place + 1, mask=count > 0, other=0).to(tl.int32)
    index = tl.arange(0, TILE)
    token = tl.load(order + first + index, mask=index < count, other=0).to(tl.int64)
    return token[:, None], (index < count)[:, None], offset, rank
