"""A matrix product in tiles, which can end in a gated activation. No sum is split."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from appliance.config.model import Activation
from appliance.kernels.cuda.layers import NO_ACTIVATION, activate
from appliance.kernels.cuda.pdl import is_chained, take_turn


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int  # At once, of a matrix that is not quantized.
    warps: int
    stages: int


WIDE = Tiling(128, 256, 64, 8, 4)


def tiled_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiling: Tiling,
    activation: Activation | None = None, dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    (rows, inputs), parts = x.shape, 2 if activation else 1
    (height, width, depth, warps, stages), outputs = tiling, len(weight) // parts
    x, out, width = x.contiguous(), x.new_empty(rows, outputs, dtype=dtype), width // parts
    down, across, is_few = -(-rows // height), -(-outputs // width), rows < height
    programs, halves, matrix = down * across, None, weight.view(parts, outputs, inputs)
    # A program then stays, and loads for its next tile while the copy engine stores the last.
    if stays := bool(activation) and tiling == WIDE and not outputs % 8:
        programs = min(programs, _processors(x.device))
        halves = TensorDescriptor.from_tensor(matrix, [parts, width // 2, depth])
        across = _whole_columns(down, across, programs)
    _tiled[(programs,)](
        x if is_few else TensorDescriptor.from_tensor(x, [height, depth]),
        TensorDescriptor.from_tensor(matrix, [parts, width, depth]), halves, bias, out,
        TensorDescriptor.from_tensor(out, [height, width]) if stays else None, rows, across,
        inputs, outputs, height, width, depth, is_few,
        *(astuple(activation) if activation else NO_ACTIVATION),
        num_warps=warps, num_stages=stages, launch_pdl=is_chained(),
    )  # fmt: skip
    return out


def gated_usage(x: Tensor, weight: Tensor) -> float:
    """The share of the chip that `WIDE` tiles keep busy, if they end in an activation."""
    down, across = -(-len(x) // WIDE.rows), -(-len(weight) // WIDE.outputs)
    programs = _processors(x.device)
    whole = _whole_columns(down, across, programs)
    return down * across / programs / (-(-down * whole // programs) + (whole < across) / 2)


def _whole_columns(down: int, across: int, programs: int) -> int:
    """Of tiles. The others would leave half the chip idle in a last round, and so are halved."""
    whole = down * across // programs * programs // down
    return whole if whole and 2 * down * (across - whole) <= programs else across


@cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@triton.jit(do_not_specialize=["rows", "across"])
def _tiled(
    x, weight, halves, bias, out, out_tiles, rows, across, IN: tl.constexpr, OUT: tl.constexpr,
    ROW_BLOCK: tl.constexpr, OUT_BLOCK: tl.constexpr, BLOCK: tl.constexpr, IS_FEW: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    BAND: tl.constexpr = 16  # Tiles of rows that go through the matrix together, for the cache.
    STAYS: tl.constexpr = out_tiles is not None
    down = tl.cdiv(rows, ROW_BLOCK)
    take_turn()
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=STAYS):
        band, index = tile // (BAND * across), tile % (BAND * across)
        height = tl.minimum(down - band * BAND, BAND)
        top, left = (band * BAND + index % height) * ROW_BLOCK, index // height * OUT_BLOCK
        _tile(
            x, weight, bias, out, out_tiles, rows, top, left,
            IN, OUT, ROW_BLOCK, OUT_BLOCK, BLOCK, IS_FEW, KIND, SLOPE, LIMIT,
        )  # fmt: skip
    if STAYS:
        half = tl.num_programs(0) - 1 - tl.program_id(0)
        first = across * OUT_BLOCK + half // down * (OUT_BLOCK // 2)
        if first < OUT:
            _tile(
                x, halves, bias, out, None, rows, half % down * ROW_BLOCK, first,
                IN, OUT, ROW_BLOCK, OUT_BLOCK // 2, BLOCK, IS_FEW, KIND, SLOPE, LIMIT,
            )  # fmt: skip


@triton.jit
def _tile(
    x, weight, bias, out, out_tiles, rows, top, left, IN: tl.constexpr, OUT: tl.constexpr,
    ROW_BLOCK: tl.constexpr, OUT_BLOCK: tl.constexpr, BLOCK: tl.constexpr, IS_FEW: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = OUT_BLOCK * (1 if KIND == "" else 2)
    DTYPE: tl.constexpr = weight.dtype
    row = top + tl.arange(0, ROW_BLOCK)[:, None]
    output = left + tl.arange(0, OUT_BLOCK)[None, :]
    total = tl.zeros([ROW_BLOCK, WIDTH], tl.float32)
    for start in range(0, IN, BLOCK):
        if IS_FEW:  # The copy engine is slow to fill in rows that are missing.
            column = start + tl.arange(0, BLOCK)[None, :]
            given = tl.load(x + row * IN + column, mask=(row < rows) & (column < IN), other=0)
        else:
            given = x.load([top, start])
        total = tl.dot(given, weight.load([0, left, start]).reshape(WIDTH, BLOCK).T, total)
    if KIND == "":
        result = _biased(total, bias, output, 0, OUT)
    else:
        gate, up = total.reshape(ROW_BLOCK, 2, OUT_BLOCK).permute(0, 2, 1).split()
        # Rounded as in a step with adapters, which keeps product and activation apart.
        gate = _biased(gate, bias, output, 0, OUT).to(DTYPE).to(tl.float32)
        up = _biased(up, bias, output, OUT, OUT).to(DTYPE).to(tl.float32)
        result = activate(gate, up, KIND, SLOPE, LIMIT)
    if out_tiles is not None:
        out_tiles.store([top, left], result.to(DTYPE))
    else:
        tl.store(out + row.to(tl.int64) * OUT + output, result, mask=(row < rows) & (output < OUT))


@triton.jit
def _biased(total, bias, output, FIRST: tl.constexpr, OUT: tl.constexpr):
    if bias is not None:
        total += tl.load(bias + FIRST + output, mask=output < OUT, other=0)
    return total
