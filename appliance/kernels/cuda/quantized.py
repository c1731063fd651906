"""Products with quantized weights. The activations stay in 16 bits."""

import math

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Quantized

_FEW_ROWS = 64  # With more, the matrix is restored for the moment, and cuBLAS multiplies.
_OUTPUTS = 32


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    x = x if weight.order is None else x.index_select(1, weight.order)
    (rows, inputs), outputs = x.shape, len(weight.codes)
    block, tiles = math.gcd(weight.group, 128), triton.cdiv(outputs, _OUTPUTS)
    matrix = weight.codes, weight.scales, weight.zeros, outputs, inputs, weight.group or inputs
    if rows > _FEW_ROWS:
        restored = x.new_empty(outputs, inputs)
        _restore[(triton.cdiv(inputs, block), tiles)](restored, *matrix, _OUTPUTS, block)
        return F.linear(x, restored, bias)
    out, height = x.new_empty(rows, outputs), 16 if rows <= 16 else _FEW_ROWS
    _multiply[(tiles,)](x, bias, out, rows, *matrix, _OUTPUTS, block, height, num_stages=4)
    return out


@triton.jit(do_not_specialize=["rows"])
def _multiply(
    x, bias, out, rows, codes, scales, zeros,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr,
    OUT_BLOCK: tl.constexpr, IN_BLOCK: tl.constexpr, ROW_BLOCK: tl.constexpr,
):  # fmt: skip
    row, output = tl.arange(0, ROW_BLOCK)[:, None], tl.program_id(0) * OUT_BLOCK
    output += tl.arange(0, OUT_BLOCK)
    total = tl.zeros([ROW_BLOCK, OUT_BLOCK], tl.float32)
    for start in range(0, IN, IN_BLOCK):
        column = start + tl.arange(0, IN_BLOCK)[None, :]
        given = tl.load(x + row * IN + column, mask=(row < rows) & (column < IN), other=0)
        steps, scale = _tile(codes, scales, zeros, output, start, OUT, IN, GROUP, IN_BLOCK)
        # The steps are exact in 16 bits, as long as the scale comes after.
        total += tl.dot(given, tl.trans(steps.to(given.dtype))) * scale[None, :]
    if bias is not None:
        total += tl.load(bias + output, mask=output < OUT).to(tl.float32)[None, :]
    tl.store(out + row * OUT + output[None, :], total, mask=(row < rows) & (output[None, :] < OUT))


@triton.jit
def _restore(
    out, codes, scales, zeros, OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr,
    OUT_BLOCK: tl.constexpr, IN_BLOCK: tl.constexpr,
):  # fmt: skip
    start = tl.program_id(0) * IN_BLOCK
    output = tl.program_id(1) * OUT_BLOCK + tl.arange(0, OUT_BLOCK)
    steps, scale = _tile(codes, scales, zeros, output, start, OUT, IN, GROUP, IN_BLOCK)
    row, column = output[:, None], start + tl.arange(0, IN_BLOCK)[None, :]
    tl.store(out + row * IN + column, steps * scale[:, None], mask=(row < OUT) & (column < IN))


@triton.jit
def _tile(
    codes, scales, zeros, output, start,
    OUT: tl.constexpr, IN: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Columns of one group, and each row's scale."""
    output = tl.minimum(output, OUT - 1)
    group = output * ((IN + GROUP - 1) // GROUP) + start // GROUP
    if zeros is None:
        column = start + tl.arange(0, BLOCK)[None, :]
        byte = tl.load(codes + output[:, None] * IN + column, mask=column < IN, other=0)
        steps = byte.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        pair = start // 2 + tl.arange(0, BLOCK // 2)[None, :]
        byte = tl.load(codes + output[:, None] * (IN // 2) + pair, mask=pair < IN // 2, other=0)
        steps = tl.interleave(byte & 15, byte >> 4).to(tl.float32)
        steps -= tl.load(zeros + group).to(tl.float32)[:, None]
    return steps, tl.load(scales + group).to(tl.float32)
