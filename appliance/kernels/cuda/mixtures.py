"""Routed experts in two launches. Tiles are found on the device, so a graph serves any routing."""

import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.layers import activate
from appliance.kernels.cuda.quantized import matrix, product
from appliance.kernels.interface import ExpertWeights

_OUTPUTS = 64


def experts(
    x: Tensor, chosen: Tensor, shares: Tensor, weights: ExpertWeights, activation: Activation
) -> Tensor:
    """A pair is a token and one of its experts. A tile has pairs of one expert."""
    (tokens, hidden), pairs, count = x.shape, chosen.numel(), weights.count
    sorted_experts, order = chosen.flatten().sort()
    bounds = torch.searchsorted(sorted_experts, torch.arange(count + 1, device=x.device))
    height = 16 if pairs <= 16 * count else 64
    tiles = min(pairs // height + count, pairs)
    shared = order, bounds, count, triton.next_power_of_2(count), height, _OUTPUTS
    inner = x.new_empty(pairs, weights.width)
    out = (x.new_zeros if weights.is_partial else x.new_empty)(pairs, hidden)
    _widen[(triton.cdiv(weights.width, _OUTPUTS), tiles)](
        x, weights.up_bias, inner, chosen.shape[1], weights.width, *astuple(activation),
        *shared, *matrix(weights.up),
    )  # fmt: skip
    _narrow[(triton.cdiv(hidden, _OUTPUTS), tiles)](
        inner, weights.down_bias, shares, out, hidden, *shared, *matrix(weights.down)
    )
    return out.view(tokens, -1, hidden).sum(1)


@triton.jit
def _widen(
    x, bias, out, CHOSEN: tl.constexpr, OUT: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    order, bounds, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    OUT_BLOCK: tl.constexpr, codes, scales, zeros,
    BITS: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert, pair, real = _find_tile(order, bounds, EXPERTS, PADDED, ROWS)
    if expert < EXPERTS:
        output = tl.program_id(0) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
        rows, own = x + pair // CHOSEN * IN, expert * 2 * OUT + tl.minimum(output, OUT - 1)
        gate = product(rows, real, own, bias, codes, scales, zeros, BITS, IN, GROUP, BLOCK)
        up = product(rows, real, own + OUT, bias, codes, scales, zeros, BITS, IN, GROUP, BLOCK)
        at, wanted = pair * OUT + output[None, :], real & (output[None, :] < OUT)
        tl.store(out + at, activate(gate, up, KIND, SLOPE, LIMIT), mask=wanted)


@triton.jit
def _narrow(
    x, bias, shares, out, OUT: tl.constexpr,
    order, bounds, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr,
    OUT_BLOCK: tl.constexpr, codes, scales, zeros,
    BITS: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    expert, pair, real = _find_tile(order, bounds, EXPERTS, PADDED, ROWS)
    if expert < EXPERTS:
        output = tl.program_id(0) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
        rows, own = x + pair * IN, expert * OUT + tl.minimum(output, OUT - 1)
        total = product(rows, real, own, bias, codes, scales, zeros, BITS, IN, GROUP, BLOCK)
        total *= tl.load(shares + pair, mask=real, other=0)
        tl.store(out + pair * OUT + output[None, :], total, mask=real & (output[None, :] < OUT))


@triton.jit
def _find_tile(order, bounds, EXPERTS: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, which is EXPERTS or more if it has none, and pairs as [rows, 1]."""
    tile, each = tl.program_id(1), tl.arange(0, PADDED)
    starts = tl.load(bounds + each, mask=each < EXPERTS, other=0)
    stops = tl.load(bounds + each + 1, mask=each < EXPERTS, other=0)
    tiles = tl.cdiv(stops - starts, ROWS)
    after = tl.cumsum(tiles, 0)
    expert = tl.sum((after <= tile).to(tl.int64))
    first = tl.sum(tl.where(each == expert, starts + (tile - after + tiles) * ROWS, 0))
    index = first + tl.arange(0, ROWS)[:, None]
    real = index < tl.sum(tl.where(each == expert, stops, 0))
    return expert, tl.load(order + index, mask=real, other=0), real
