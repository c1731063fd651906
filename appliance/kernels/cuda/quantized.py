"""Weight-only quantized GEMMs, for FP8, INT4 and MXFP4 weights. The activations stay in 16 bits."""

import math
from typing import Any

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import act_and_mul
from appliance.kernels.cuda.norm import add_norm
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import Norm, Projected, Quantized
from appliance.protocol.plan import cdiv

_BLOCK_N = 32
_MAX_BLOCK_K = 128


def repack(weight: Quantized, num_experts: int) -> Quantized:
    return weight


def quantized_norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Quantized,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    normed = add_norm(x, residual, norm, scale)
    out = quantized_linear(normed, weight, bias)
    if activation:
        out = act_and_mul(out, activation)
    return Projected(out, normed, residual)


def quantized_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None, input_activation: Activation | None = None
) -> Tensor:
    if input_activation:
        x = act_and_mul(x, input_activation)
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    num_rows, in_features = x.shape
    out_features = len(weight.codes)
    num_tiles_n = cdiv(out_features, _BLOCK_N)
    arguments = _quantized_arguments(weight)
    max_rows = device_profile(x.device).quantized_gemm_max_rows
    if num_rows > max_rows:
        dequantized = x.new_empty(out_features, in_features)
        num_tiles_k = cdiv(in_features, arguments["BLOCK_K"])
        _dequantize_kernel[(num_tiles_k, num_tiles_n)](
            dequantized, N=out_features, BLOCK_N=_BLOCK_N, **arguments
        )
        return F.linear(x, dequantized, bias)
    out = x.new_empty(num_rows, out_features)
    _quantized_gemm_kernel[(num_tiles_n,)](
        x,
        bias,
        out,
        num_rows,
        N=out_features,
        BLOCK_M=16 if num_rows <= 16 else max_rows,
        BLOCK_N=_BLOCK_N,
        **arguments,
        num_stages=4,
    )
    return out


def weight_arguments(weight: Tensor | Quantized, block_k: int) -> dict[str, Any]:
    """Returns the arguments that describe a weight to a kernel that calls `gemm_tile`.

    `block_k` holds only for a weight that is not quantized.
    """
    if not isinstance(weight, Tensor):
        return _quantized_arguments(weight)
    return {
        "weight_ptr": weight,
        "scales_ptr": None,
        "zeros_ptr": None,
        "BITS": 16,
        "K": weight.shape[1],
        "GROUP_SIZE": 1,
        "BLOCK_K": block_k,
    }


def _quantized_arguments(weight: Quantized) -> dict[str, Any]:
    return {
        "weight_ptr": weight.codes,
        "scales_ptr": weight.scales,
        "zeros_ptr": weight.zeros,
        "BITS": weight.bits,
        "K": weight.inputs,
        "GROUP_SIZE": weight.group or weight.inputs,
        "BLOCK_K": math.gcd(weight.group, _MAX_BLOCK_K),  # So that a block lies in one group.
    }


@triton.jit(do_not_specialize=["M"])
def _quantized_gemm_kernel(
    x_ptr,
    bias_ptr,
    out_ptr,
    M,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = x @ dequantize(weight).T + bias, for at most BLOCK_M rows.

    Grid: (blocks of BLOCK_N outputs,)

    x:             [M, K]
    bias:          [N], or None.
    out:           [M, N]
    weight:        [N, K * BITS / 8] bytes.
    scales, zeros: [N, groups of GROUP_SIZE inputs]. Only INT4 has zeros.
    """
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_row_ptrs = x_ptr + offs_m * K
    mask_m = offs_m < M
    weight_rows = tl.minimum(offs_n, N - 1)
    acc = gemm_tile(
        x_row_ptrs, mask_m, weight_rows, bias_ptr,
        weight_ptr, scales_ptr, zeros_ptr, K, BITS, GROUP_SIZE, BLOCK_K,
    )  # fmt: skip
    tl.store(out_ptr + offs_m * N + offs_n[None, :], acc, mask=mask_m & (offs_n[None, :] < N))


@triton.jit
def _dequantize_kernel(
    out_ptr,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = (weight - zeros) * scales.

    Grid: (blocks of BLOCK_K inputs, blocks of BLOCK_N outputs)

    out:           [N, K]
    weight:        [N, K * BITS / 8] bytes.
    scales, zeros: [N, groups of GROUP_SIZE inputs]. Only INT4 has zeros.
    """
    start_k = tl.program_id(0) * BLOCK_K
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = tl.minimum(offs_n, N - 1)
    unscaled, scales = _unpack_block(
        weight_rows, start_k, weight_ptr, scales_ptr, zeros_ptr, K, BITS, GROUP_SIZE, BLOCK_K
    )
    out_rows = offs_n[:, None]
    offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    mask = (out_rows < N) & (offs_k < K)
    tl.store(out_ptr + out_rows * K + offs_k, unscaled * scales[:, None], mask=mask)


@triton.jit
def gemm_tile(
    x_row_ptrs,
    mask_m,
    weight_rows,
    bias_ptr,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Returns x @ weight[weight_rows].T + bias, as [rows, outputs] in float32.

    `x_row_ptrs` and `mask_m` are [rows, 1], and `weight_rows` is [outputs]. A weight with no scales
    is not quantized.
    """
    acc = tl.zeros([x_row_ptrs.shape[0], weight_rows.shape[0]], tl.float32)
    for start_k in range(0, K, BLOCK_K):
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        x = tl.load(x_row_ptrs + offs_k, mask=mask_m & (offs_k < K), other=0)
        if scales_ptr is None:
            mask_k = offs_k < K
            weight = tl.load(weight_ptr + weight_rows[:, None] * K + offs_k, mask=mask_k, other=0)
            acc = tl.dot(x, tl.trans(weight), acc)
        else:
            unscaled, scales = _unpack_block(
                weight_rows, start_k, weight_ptr, scales_ptr, zeros_ptr,
                K, BITS, GROUP_SIZE, BLOCK_K,
            )  # fmt: skip
            # The unscaled values are exact in 16 bits, so the scale comes after the dot.
            acc += tl.dot(x, tl.trans(unscaled.to(x.dtype))) * scales[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]
    return acc


@triton.jit
def _unpack_block(
    weight_rows,
    start_k,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Returns a block's values before scaling, as [outputs, BLOCK_K], and its rows' scales."""
    NUM_GROUPS: tl.constexpr = (K + GROUP_SIZE - 1) // GROUP_SIZE
    offs_group = weight_rows * NUM_GROUPS + start_k // GROUP_SIZE
    if BITS == 8:
        offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
        codes = tl.load(weight_ptr + weight_rows[:, None] * K + offs_k, mask=offs_k < K, other=0)
        unscaled = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
    else:
        offs_byte = start_k // 2 + tl.arange(0, BLOCK_K // 2)[None, :]
        mask = offs_byte < K // 2
        byte_ptrs = weight_ptr + weight_rows[:, None] * (K // 2) + offs_byte
        packed = tl.load(byte_ptrs, mask=mask, other=0)
        codes = tl.interleave(packed & 15, packed >> 4)
        if zeros_ptr is None:  # E2M1: 0, 0.5, 1, 1.5, 2, 3, 4 and 6, then their negatives.
            index = (codes & 7).to(tl.float32)
            magnitude = tl.maximum(tl.maximum(index / 2, index - 2), 2 * index - 8)
            unscaled = tl.where(codes < 8, magnitude, -magnitude)
        else:
            unscaled = codes.to(tl.float32)
            unscaled -= tl.load(zeros_ptr + offs_group).to(tl.float32)[:, None]
    scales = tl.load(scales_ptr + offs_group).to(tl.float32)
    if scales_ptr.dtype.element_ty == tl.uint8:
        scales = tl.exp2(scales - 127)
    return unscaled, scales
