"""RMSNorm and LayerNorm, fused with the residual addition before them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Norm


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    num_tokens, width = x.shape
    block_n = next_power_of_2(width)
    out = torch.empty_like(x)
    _add_norm_kernel[(num_tokens,)](
        x,
        residual,
        norm.weight,
        norm.bias,
        out,
        norm.eps,
        SCALE=scale,
        WEIGHT_OFFSET=norm.offset,
        N=width,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 4), 16),
        launch_pdl=supports_pdl(),
    )
    return out


@triton.jit
def _add_norm_kernel(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    out_ptr,
    eps,
    SCALE: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Computes residual += x * SCALE, and out = norm(residual). With no residual, out = norm(x).

    Grid: (tokens,)

    x, residual, out: [tokens, N]
    weight, bias:     [N], as in `add_norm_row`.
    """
    columns = tl.arange(0, BLOCK_N)
    mask = columns < N
    normed = add_norm_row(
        x_ptr, residual_ptr, weight_ptr, bias_ptr, eps, columns, mask, SCALE, WEIGHT_OFFSET, N
    )
    tl.store(out_ptr + tl.program_id(0).to(tl.int64) * N + columns, normed, mask=mask)


@triton.jit
def add_norm_row(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, eps, columns, mask,
    SCALE: tl.constexpr, WEIGHT_OFFSET: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    """Updates the residual of this program's token, and returns its norm in float32.

    With a bias the norm is LayerNorm, and without one RMSNorm. This also waits for earlier kernels.
    """
    offs = tl.program_id(0).to(tl.int64) * N + columns
    weight = tl.load(weight_ptr + columns, mask=mask).to(tl.float32) + WEIGHT_OFFSET
    pdl_launch_dependents()
    pdl_wait()
    x = tl.load(x_ptr + offs, mask=mask, other=0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offs, mask=mask, other=0)
        x = (x.to(tl.float32) * SCALE + residual).to(residual.dtype)
        tl.store(residual_ptr + offs, x, mask=mask)
    x = x.to(tl.float32)
    if bias_ptr is not None:
        x = tl.where(mask, x - tl.sum(x) / N, 0)
    x *= tl.rsqrt(tl.sum(x * x) / N + eps) * weight
    if bias_ptr is not None:
        x += tl.load(bias_ptr + columns, mask=mask)
    return x
