"""Linear layers. Ours start sooner than cuBLAS's and fold neighbours in; it takes the rest."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.gemm import WIDE, Tiling, gated_usage, tiled_linear
from appliance.kernels.cuda.layers import NO_ACTIVATION, act_and_mul, activate, add_norm
from appliance.kernels.cuda.pdl import is_chained, take_turn
from appliance.kernels.cuda.target import HOPPER, major_capability
from appliance.kernels.interface import Norm, Projected

_FEW_ROWS = 2
_ONE_TILE, _MANY_ROWS = 128, 896
_HIGH_USAGE = 0.95
_LEAST_OUTPUTS = 1024  # Fewer fill the chip only if their sums are split.
_STAGED_CELLS = 100 << 10  # So many fit the shared memory.
_MOST_INPUTS = 16384  # A program holds its rows of the matrix whole.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _is_few(x):
        return _launch(x, weight, bias, x.dtype)
    tiling = _tiling(x, weight, is_gated=False)
    return tiled_linear(x, weight, bias, tiling) if tiling else F.linear(x, weight, bias)


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    if _is_few(hidden):
        return _launch(hidden, head, None, torch.float32)
    return torch.mm(hidden, head.t(), out_dtype=torch.float32)


def norm_linear(
    x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Tensor, bias: Tensor | None,
    activation: Activation | None,
) -> Projected:  # fmt: skip
    if not _is_few(x) or norm.bias is not None:
        normed = add_norm(x, residual, norm, scale)
        if activation and (tiling := _tiling(x, weight, is_gated=True)):
            out = tiled_linear(normed, weight, bias, tiling, activation)
        else:
            out = linear(normed, weight, bias)
            out = act_and_mul(out, activation) if activation else out
        return Projected(out, normed, residual)
    normed, total = torch.empty_like(x), torch.empty_like(x)  # Other programs still read the old.
    before = residual, norm.weight, total, normed, norm.eps, scale, norm.offset
    return Projected(_launch(x, weight, bias, x.dtype, activation, before), normed, total)


def _is_few(x: Tensor) -> bool:
    return 0 < len(x) <= _FEW_ROWS and x.shape[1] <= _MOST_INPUTS and x.is_contiguous()


def _tiling(x: Tensor, weight: Tensor, is_gated: bool) -> Tiling | None:
    """Where it beats cuBLAS on an H100, which fits its tiles to the counts in between better."""
    (rows, inputs), outputs = x.shape, len(weight)
    is_aligned = weight.is_contiguous() and not (inputs % 8 or weight.data_ptr() % 16)
    if not (rows and is_aligned and outputs >= _LEAST_OUTPUTS and _is_tuned(x)):
        return None
    if rows > _ONE_TILE:
        pays = is_gated and (rows >= _MANY_ROWS or gated_usage(x, weight) >= _HIGH_USAGE)
        return WIDE if pays else None
    height, width = 64 if rows <= 64 else _ONE_TILE, triton.next_power_of_2(-(-outputs // 132))
    if width >= 128:
        return Tiling(height, 128, 128, 4, 3)
    width = max(width, 16 << is_gated)
    depth = 256 if width <= 32 and height == 64 and inputs <= 3072 else 128
    return Tiling(height, width, depth, 4, min(_STAGED_CELLS // ((height + width) * depth), 8))


def _is_tuned(x: Tensor) -> bool:
    """Off the GPU, in tests, everything is."""
    major = major_capability()
    return major is None or (major == HOPPER and x.itemsize == 2)


def _tuning(outputs: int, inputs: int, is_gated: bool) -> tuple[int, int]:
    """A program's outputs, and its warps."""
    cells = 16384 if outputs * inputs > 1 << 23 else 8192
    return max(cells // inputs >> is_gated, 1), 4 if inputs <= 4096 else 8


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype,
    activation: Activation | None = None,
    before: tuple[object, ...] = (None, None, None, None, 0.0, 1.0, 0.0),
) -> Tensor:  # fmt: skip
    (rows, inputs), outputs = x.shape, len(weight) >> bool(activation)
    out, width = x.new_empty(rows, outputs, dtype=dtype), triton.next_power_of_2(inputs)
    height, warps = _tuning(outputs, width, bool(activation))
    _project[(triton.cdiv(outputs, height),)](
        x, weight, bias, out, *before, *(astuple(activation) if activation else NO_ACTIVATION),
        rows, inputs, outputs, width, height, num_warps=warps, launch_pdl=is_chained(),
    )  # fmt: skip
    return out


@triton.jit
def _project(
    x, weight, bias, out, residual, gains, new_residual, normed, eps,
    SCALE: tl.constexpr, OFFSET: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
    ROWS: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr,
    IN_BLOCK: tl.constexpr, OUT_BLOCK: tl.constexpr,
):  # fmt: skip
    column, is_first = tl.arange(0, IN_BLOCK)[None, :], tl.program_id(0) == 0
    output, inside = tl.program_id(0) * OUT_BLOCK + tl.arange(0, OUT_BLOCK), column < IN
    own = tl.minimum(output, OUT - 1).to(tl.int64)
    at = weight + own[:, None] * IN + column
    first = tl.load(at, mask=inside, other=0, eviction_policy="evict_first")
    if KIND != "":
        second = tl.load(at + OUT * IN, mask=inside, other=0, eviction_policy="evict_first")
    if gains is not None:
        gain = tl.load(gains + column, mask=inside, other=0)
    take_turn()
    for row in tl.static_range(ROWS):
        cell, factor = row * IN + column, 1.0
        given = tl.load(x + cell, mask=inside, other=0).to(tl.float32)
        if gains is not None:
            earlier = tl.load(residual + cell, mask=inside, other=0)
            total = (given * SCALE + earlier).to(earlier.dtype)
            tl.store(new_residual + cell, total, mask=inside & is_first)
            given = total.to(tl.float32)
            factor = tl.rsqrt(tl.sum(given * given) / IN + eps)
            given *= gain.to(tl.float32) + OFFSET
            if is_first:
                tl.store(normed + cell, given * factor, mask=inside)
        result = _outputs(first, given, factor, bias, own)
        if KIND != "":
            up = _outputs(second, given, factor, bias, own + OUT)
            result = activate(result, up, KIND, SLOPE, LIMIT)
        tl.store(out + row * OUT + output, result, mask=output < OUT)


@triton.jit
def _outputs(matrix, given, factor, bias, output):
    result = tl.sum(matrix.to(tl.float32) * given, axis=1) * factor
    if bias is not None:
        result += tl.load(bias + output)
    return result
