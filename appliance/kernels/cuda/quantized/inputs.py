"""Quantizes the input of a W8A8 GEMM, alone or fused with the norm or the activation before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.gemm_tile import GemmInput
from appliance.kernels.cuda.norm import add_norm_row
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.quantized.repack import input_dtype
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import MIN_INPUT_RANGE, Norm, Quantized
from appliance.protocol.plan import cdiv

_MIN_INPUT_RANGE = tl.constexpr(MIN_INPUT_RANGE)
# The memory has a multiple of so many rows. cuBLAS needs that with scales by block, and Triton
# would compile again for another stride.
_ROW_ALIGNMENT = 16


def quantize(
    x: Tensor,
    weight: Quantized,
    activation: Activation | None = None,
    experts: Tensor | None = None,
) -> GemmInput:
    """Quantizes each row of `x`, or with an activation, of `act_and_mul(x)`.

    `experts` makes a row for each of its ids, with that expert's static scale. As many of them in
    turn belong to each row of `x`.
    """
    num_rows = len(x) if experts is None else experts.numel()
    out = _new_input(x, num_rows, weight)
    static_scales = weight.input_scales
    _quantize_kernel[(num_rows,)](
        x,
        static_scales,
        experts,
        out,
        NUM_EXPERTS=1 if static_scales is None else len(static_scales),
        STATIC_STRIDE=0 if static_scales is None else static_scales.stride(0),
        REPEATS=num_rows // len(x),
        **activation_arguments(activation),
        **_row_arguments(weight),
    )
    return out


def add_norm_and_quantize(
    x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Quantized
) -> tuple[Tensor, GemmInput]:
    """Returns the result of `add_norm`, and the same quantized."""
    normed = torch.empty_like(x)
    out = _new_input(x, len(x), weight)
    _add_norm_and_quantize_kernel[(len(x),)](
        x,
        residual,
        norm.weight,
        norm.bias,
        weight.input_scales,
        normed,
        out,
        norm.eps,
        SCALE=scale,
        WEIGHT_OFFSET=norm.offset,
        **_row_arguments(weight),
    )
    return normed, out


def _new_input(x: Tensor, num_rows: int, weight: Quantized) -> GemmInput:
    num_padded = cdiv(num_rows, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    return GemmInput(
        data=x.new_empty(num_padded, weight.inputs, dtype=input_dtype(weight))[:num_rows],
        scales=x.new_empty(weight.scales.shape[1], num_padded, dtype=torch.float32),
        scales_stride=num_padded,
    )


def _row_arguments(weight: Quantized) -> dict[str, int]:
    """Returns the sizes and options of a kernel whose program holds a row as [groups, columns]."""
    group_size = weight.group or weight.inputs
    block_g = next_power_of_2(cdiv(weight.inputs, group_size))
    block_k = next_power_of_2(group_size)
    return {
        "K": weight.inputs,
        "GROUP_SIZE": group_size,
        "BLOCK_G": block_g,
        "BLOCK_K": block_k,
        "num_warps": min(max(block_g * block_k // 512, 1), 16),
        "launch_pdl": supports_pdl(),
    }


@triton.jit
def _quantize_kernel(
    x_ptr,
    static_scales_ptr,
    experts_ptr,
    out,
    NUM_EXPERTS: tl.constexpr,
    STATIC_STRIDE: tl.constexpr,
    REPEATS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = quantize(x), or with an activation, quantize(activation(gate) * up).

    Grid: (rows,)

    x:             [rows / REPEATS, K], or with an activation twice as wide: gate, then up.
    static_scales: [NUM_EXPERTS], or None for dynamic scales.
    experts:       [rows], or None. An id of NUM_EXPERTS marks a row that nothing reads.
    out:           a `GemmInput`.
    """
    row = tl.program_id(0).to(tl.int64)
    columns, mask = _columns_by_group(K, GROUP_SIZE, BLOCK_G, BLOCK_K)
    pdl_launch_dependents()
    pdl_wait()
    if ACTIVATION == "":
        x = tl.load(x_ptr + row // REPEATS * K + columns, mask=mask, other=0).to(tl.float32)
    else:
        gate_ptrs = x_ptr + row // REPEATS * 2 * K + columns
        gate = tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32)
        up = tl.load(gate_ptrs + K, mask=mask, other=0).to(tl.float32)
        x = gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT)
    if experts_ptr is not None:
        static_scales_ptr += tl.minimum(tl.load(experts_ptr + row), NUM_EXPERTS - 1) * STATIC_STRIDE
    _store_quantized(x, static_scales_ptr, out, row, K, GROUP_SIZE)


@triton.jit
def _add_norm_and_quantize_kernel(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    static_scale_ptr,
    normed_ptr,
    out,
    eps,
    SCALE: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes residual += x * SCALE, normed = norm(residual), and out = quantize(normed).

    Grid: (tokens,)

    x, residual, normed: [tokens, K]
    weight, bias:        [K], as in `add_norm_row`.
    static_scale:        [1], or None for dynamic scales.
    out:                 a `GemmInput`.
    """
    row = tl.program_id(0).to(tl.int64)
    columns, mask = _columns_by_group(K, GROUP_SIZE, BLOCK_G, BLOCK_K)
    normed = add_norm_row(
        x_ptr, residual_ptr, weight_ptr, bias_ptr, eps, columns, mask, SCALE, WEIGHT_OFFSET, K
    )
    tl.store(normed_ptr + row * K + columns, normed, mask=mask)
    _store_quantized(tl.where(mask, normed, 0), static_scale_ptr, out, row, K, GROUP_SIZE)


@triton.jit
def _columns_by_group(
    K: tl.constexpr, GROUP_SIZE: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_K: tl.constexpr
):
    """Returns a row's column numbers and their mask, as [BLOCK_G, BLOCK_K]."""
    in_group = tl.arange(0, BLOCK_K)[None, :]
    columns = tl.arange(0, BLOCK_G)[:, None] * GROUP_SIZE + in_group
    return columns, (in_group < GROUP_SIZE) & (columns < K)


@triton.jit
def _store_quantized(x, static_scale_ptr, out, row, K: tl.constexpr, GROUP_SIZE: tl.constexpr):
    codes, scales = quantize_groups(x, static_scale_ptr, out.data.dtype.element_ty)
    columns, mask = _columns_by_group(K, GROUP_SIZE, x.shape[0], x.shape[1])
    tl.store(out.data + row * K + columns, codes, mask=mask)
    groups = tl.arange(0, x.shape[0])
    tl.store(out.scales + groups * out.scales_stride + row, scales, mask=groups * GROUP_SIZE < K)


@triton.jit
def quantize_groups(x, static_scale_ptr, DTYPE: tl.constexpr):
    """Turns [groups, columns] of float32 into codes of FP8 or INT8, and a scale for each group."""
    if static_scale_ptr is None:
        ranges = tl.maximum(tl.max(tl.abs(x), axis=1), _MIN_INPUT_RANGE)
        scales = ranges / (127 if tl.int8 == DTYPE else 448)
    else:
        scales = tl.load(static_scale_ptr).broadcast_to(x.shape[0])
    scaled = x * (1 / scales)[:, None]
    if tl.int8 == DTYPE:
        ROUNDER: tl.constexpr = 1.5 * 2**23  # A float32 of this size has no fraction.
        scaled = tl.clamp(scaled, -128, 127) + ROUNDER - ROUNDER
    return scaled.to(DTYPE), scales  # The conversion to FP8 saturates.
