"""Routed experts. Tiles are found on the device, so a graph serves any routing.

A pair is a token and one of its experts. A tile has pairs of one expert.
"""

import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.gemm import Tiling
from appliance.kernels.cuda.layers import activate
from appliance.kernels.cuda.pdl import is_chained, start_next, take_turn, wait
from appliance.kernels.cuda.quantized import matrix, product
from appliance.kernels.interface import ExpertWeights


def fused_moe(
    x: Tensor, chosen: Tensor, shares: Tensor, weights: ExpertWeights, activation: Activation,
    dense: Tensor | None = None, tiling: Tiling | None = None,
) -> Tensor:  # fmt: skip
    (tokens, hidden), pairs, count = x.shape, chosen.numel(), weights.count
    height, outputs, inputs, warps, stages = tiling or _tiling(tokens, pairs / count, weights)
    is_early, order, counts = is_chained(), chosen, None  # One token's pairs are its tiles.
    if tokens > 1:
        order, counts = (x.new_empty(size, dtype=torch.int32) for size in (count * tokens, count))
        block = 512 if pairs <= 512 else 4096
        _group[(count,)](chosen, order, counts, pairs, tokens, block, launch_pdl=is_early)
    tiles = min(pairs // height + count, pairs) if tokens > 1 else pairs
    shared = order, counts, tokens, count, triton.next_power_of_2(count), height, outputs
    options = {"num_warps": warps, "num_stages": stages, "launch_pdl": is_early}
    inner, parts, out = (
        x.new_empty(pairs, weights.width),
        x.new_empty(pairs, hidden),
        torch.empty_like(x),
    )
    _widen[(triton.cdiv(2 * weights.width, outputs), tiles)](
        x, weights.up_bias, inner, chosen.shape[1], weights.width, *astuple(activation),
        *shared, *matrix(weights.up, inputs), **options,
    )  # fmt: skip
    _narrow[(triton.cdiv(hidden, outputs), tiles)](
        inner, weights.down_bias, parts, hidden, *shared, *matrix(weights.down, inputs), **options
    )
    _mix[(tokens, triton.cdiv(hidden, 1024))](
        parts, chosen, shares, dense, out, count, chosen.shape[1], hidden, 1024, launch_pdl=is_early
    )
    return out


def _tiling(tokens: int, load: float, weights: ExpertWeights) -> Tiling:
    """`load` is an expert's pairs, on average."""
    if not isinstance(weights.up, Tensor):
        return Tiling(16 if load <= 16 else 64, 64, 64, 4, 3)
    if tokens == 1:
        return Tiling(16, 32, 128, 2, 6)
    if load <= 8:
        return Tiling(16, 64, 128, 4, 3)
    return Tiling(64, 128, 64, 4, 3) if load <= 96 else Tiling(128, 128, 64, 8, 3)


@triton.jit(do_not_specialize=["pairs", "tokens"])
def _group(chosen, order, counts, pairs, tokens, BLOCK: tl.constexpr):
    """Lists each expert's pairs. It has at most one of each token."""
    expert, found = tl.program_id(0), 0
    take_turn()
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        is_own = (tl.load(chosen + pair, mask=pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + expert * tokens + found + tl.cumsum(is_own, 0) - 1, pair, mask=is_own > 0)
        found += tl.sum(is_own)
    tl.store(counts + expert, found)


@triton.jit(do_not_specialize=["tokens"])
def _widen(
    x, bias, out, CHOSEN: tl.constexpr, OUT: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    order, counts, tokens, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    OUT_BLOCK: tl.constexpr, codes, scales, zeros,
    BITS: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert, pair, real = _find_tile(order, counts, tokens, EXPERTS, PADDED, ROWS)
    if expert < EXPERTS:
        HALF: tl.constexpr = OUT_BLOCK // 2
        first, both = tl.program_id(0) * HALF, tl.arange(0, OUT_BLOCK)  # Gate and up by turns.
        own = (expert * 2 + both % 2) * OUT + tl.minimum(first + both // 2, OUT - 1)
        rows, output = x + pair // CHOSEN * IN, first + tl.arange(0, HALF)[None, :]
        total = product(rows, real, own, bias, codes, scales, zeros, BITS, IN, GROUP, BLOCK)
        gate, up = tl.split(tl.reshape(total, ROWS, HALF, 2))
        result = activate(gate, up, KIND, SLOPE, LIMIT)
        tl.store(out + pair * OUT + output, result, mask=real & (output < OUT))


@triton.jit(do_not_specialize=["tokens"])
def _narrow(
    x, bias, out, OUT: tl.constexpr,
    order, counts, tokens, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    OUT_BLOCK: tl.constexpr, codes, scales, zeros,
    BITS: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert, pair, real = _find_tile(order, counts, tokens, EXPERTS, PADDED, ROWS)
    if expert < EXPERTS:
        output = tl.program_id(0) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
        rows, own = x + pair * IN, expert * OUT + tl.minimum(output, OUT - 1)
        total = product(rows, real, own, bias, codes, scales, zeros, BITS, IN, GROUP, BLOCK)
        tl.store(out + pair * OUT + output[None, :], total, mask=real & (output[None, :] < OUT))


@triton.jit
def _find_tile(
    order, counts, tokens, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    """This program's expert, which is EXPERTS or more if it has none, and pairs as [rows, 1]."""
    tile, index = tl.program_id(1), tl.arange(0, ROWS)[:, None]
    take_turn()
    if counts is None:
        expert, pair, real = tl.load(order + tile), tile + tl.zeros_like(index), index == 0
    else:
        each = tl.arange(0, PADDED)
        sizes = tl.load(counts + each, mask=each < EXPERTS, other=0)
        tiles = tl.cdiv(sizes, ROWS)
        is_before = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(is_before.to(tl.int32))
        index += (tile - tl.sum(tl.where(is_before, tiles, 0))) * ROWS
        real = index < tl.sum(tl.where(each == expert, sizes, 0))
        pair = tl.load(order + expert * tokens + index, mask=real, other=0)
    return expert.to(tl.int64), pair.to(tl.int64), real


@triton.jit
def _mix(
    parts, chosen, shares, dense, out, EXPERTS: tl.constexpr, CHOSEN: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < WIDTH, tl.zeros([BLOCK], tl.float32)
    start_next()
    wait()
    if dense is not None:
        total += tl.load(dense + token * WIDTH + column, mask=inside, other=0)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        part = tl.load(parts + pair * WIDTH + column, mask=inside, other=0)
        total += tl.where(tl.load(chosen + pair) < EXPERTS, part * tl.load(shares + pair), 0)
    tl.store(out + token * WIDTH + column, total, mask=inside)
