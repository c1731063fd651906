"""A GEMV for a few rows, which can fuse the RMSNorm before it and the activation after it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.pdl import pdl_wait_then_launch, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Norm
from appliance.protocol.plan import cdiv

_LARGE_WEIGHT_ELEMENTS = 1 << 23


class FusedNorm(NamedTuple):
    """An `add_norm` for the GEMV to apply to its input, and the tensors for its two results."""

    norm: Norm  # An RMSNorm.
    scale: float
    residual: Tensor
    new_residual: Tensor
    normed: Tensor

    @classmethod
    def create(cls, residual: Tensor, norm: Norm, scale: float) -> "FusedNorm":
        new_residual = torch.empty_like(residual)  # Not in place: other programs read the old one.
        return cls(norm, scale, residual, new_residual, normed=torch.empty_like(residual))


def gemv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    activation: Activation | None = None,
    fused_norm: FusedNorm | None = None,
) -> Tensor:
    """Returns x @ weight.T + bias. With an activation, `weight` is the gate's rows and the up's."""
    num_rows, in_features = x.shape
    num_matrices = 2 if activation else 1
    out_features = len(weight) // num_matrices
    block_k = next_power_of_2(in_features)
    elements_per_program = 16384 if out_features * block_k > _LARGE_WEIGHT_ELEMENTS else 8192
    block_n = max(elements_per_program // block_k // num_matrices, 1)
    out = x.new_empty(num_rows, out_features, dtype=out_dtype)
    block_m = 1 if num_rows % 2 else 2
    _gemv_kernel[(cdiv(out_features, block_n), num_rows // block_m)](
        x,
        weight,
        bias,
        out,
        **norm_arguments(fused_norm),
        **activation_arguments(activation),
        N=out_features,
        K=in_features,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=4 if block_k <= 4096 else 8,
        launch_pdl=supports_pdl(),
    )
    return out


def norm_arguments(fused_norm: FusedNorm | None) -> dict[str, Tensor | float | None]:
    """Returns the arguments of a kernel that calls `load_input_row`."""
    if fused_norm is None:
        return {
            "residual_ptr": None,
            "norm_weight_ptr": None,
            "new_residual_ptr": None,
            "normed_ptr": None,
            "eps": 0.0,
            "SCALE": 1.0,
            "NORM_WEIGHT_OFFSET": 0.0,
        }
    return {
        "residual_ptr": fused_norm.residual,
        "norm_weight_ptr": fused_norm.norm.weight,
        "new_residual_ptr": fused_norm.new_residual,
        "normed_ptr": fused_norm.normed,
        "eps": fused_norm.norm.eps,
        "SCALE": fused_norm.scale,
        "NORM_WEIGHT_OFFSET": fused_norm.norm.offset,
    }


@triton.jit
def _gemv_kernel(
    x_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    residual_ptr,
    norm_weight_ptr,
    new_residual_ptr,
    normed_ptr,
    eps,
    SCALE: tl.constexpr,
    NORM_WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = activation(norm(x * SCALE + residual) @ weight.T + bias).

    A program loads BLOCK_N whole rows of the weight while the kernel before it still runs.

    Grid: (blocks of BLOCK_N outputs, blocks of BLOCK_M rows)

    x:      [M, K]
    weight: [N, K], or with an activation [2 * N, K]: gate, then up.
    bias:   [N] or [2 * N] likewise, or None.
    out:    [M, N]

    The norm's tensors are as in `load_input_row`.
    """
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask_k = offs_k < K
    weight_rows = tl.minimum(offs_n, N - 1).to(tl.int64)
    weight_ptrs = weight_ptr + weight_rows[:, None] * K + offs_k
    weight = tl.load(weight_ptrs, mask=mask_k, other=0, eviction_policy="evict_first")
    if ACTIVATION != "":
        up_weight = tl.load(
            weight_ptrs + N * K, mask=mask_k, other=0, eviction_policy="evict_first"
        )
    norm_weight = None
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_k, mask=mask_k, other=0)
    pdl_wait_then_launch()

    for index in tl.static_range(BLOCK_M):
        row = tl.program_id(1) * BLOCK_M + index
        x, inv_rms = load_input_row(
            x_ptr, residual_ptr, norm_weight, new_residual_ptr, normed_ptr, eps, row, offs_k,
            SCALE, NORM_WEIGHT_OFFSET, K,
        )  # fmt: skip
        out = _dot_rows(weight, x, inv_rms, bias_ptr, weight_rows)
        if ACTIVATION != "":
            up = _dot_rows(up_weight, x, inv_rms, bias_ptr, weight_rows + N)
            out = gated_activation(out, up, ACTIVATION, SLOPE, LIMIT)
        tl.store(out_ptr + row * N + offs_n, out, mask=offs_n < N)


@triton.jit
def load_input_row(
    x_ptr, residual_ptr, norm_weight, new_residual_ptr, normed_ptr, eps, row, offs_k,
    SCALE: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """Returns a row of a GEMV's input in float32, as a vector and a factor that it still lacks.

    Every program computes the norm for itself, and the first one stores it.

    norm_weight:                    the loaded values, or None for no norm and no residual.
    residual, new_residual, normed: [rows, K]. The last two are written.
    """
    is_first_program = tl.program_id(0) == 0
    mask_k = offs_k < K
    offs_x = row * K + offs_k
    inv_rms = 1.0
    x = tl.load(x_ptr + offs_x, mask=mask_k, other=0).to(tl.float32)
    if norm_weight is not None:
        residual = tl.load(residual_ptr + offs_x, mask=mask_k, other=0)
        new_residual = (x * SCALE + residual).to(residual.dtype)
        tl.store(new_residual_ptr + offs_x, new_residual, mask=mask_k & is_first_program)
        x = new_residual.to(tl.float32)
        inv_rms = tl.rsqrt(tl.sum(x * x) / K + eps)
        x *= norm_weight.to(tl.float32) + NORM_WEIGHT_OFFSET
        if is_first_program:
            tl.store(normed_ptr + offs_x, x * inv_rms, mask=mask_k)
    return x, inv_rms


@triton.jit
def _dot_rows(weight, x, inv_rms, bias_ptr, weight_rows):
    """Returns (weight @ x) * inv_rms + bias, as [BLOCK_N]."""
    acc = tl.sum(weight.to(tl.float32) * x, axis=1) * inv_rms
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + weight_rows)
    return acc
