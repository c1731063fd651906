"""The RMSNorm by groups, with a gate, that follows a scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Gating, Norm
from appliance.protocol.plan import cdiv

_ELEMENTS_PER_PROGRAM = 1024


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, group_size: int, *, gating: Gating) -> Tensor:
    num_tokens, width = x.shape
    block_n = next_power_of_2(group_size)
    block_g = max(_ELEMENTS_PER_PROGRAM // block_n, 1)
    out = torch.empty_like(x)
    _gated_norm_kernel[(num_tokens, cdiv(width // group_size, block_g))](
        x,
        gate,
        norm.weight,
        out,
        norm.eps,
        STRIDE_GATE=gate.stride(0),
        STRIDE_PART=gate.stride(-2),
        GROUPS_PER_PART=gate.shape[-1] // group_size,
        STRIDE_WEIGHT=0 if len(norm.weight) == group_size else group_size,
        N=width,
        GROUP_SIZE=group_size,
        GATES_FIRST=gating == "silu, then norm",
        IS_SIGMOID=gating == "norm, then sigmoid",
        BLOCK_G=block_g,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 4), 16),
        launch_pdl=supports_pdl(),
    )
    return out


@triton.jit
def _gated_norm_kernel(
    x_ptr,
    gate_ptr,
    weight_ptr,
    out_ptr,
    eps,
    STRIDE_GATE: tl.constexpr,
    STRIDE_PART: tl.constexpr,
    GROUPS_PER_PART: tl.constexpr,
    STRIDE_WEIGHT: tl.constexpr,
    N: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    IS_SIGMOID: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Computes out = norm(x) * act(gate), or with GATES_FIRST, norm(x * act(gate)).

    Grid: (tokens, blocks of BLOCK_G groups)

    x, out: [tokens, N]
    gate:   [tokens, parts, GROUPS_PER_PART, GROUP_SIZE]
    weight: [groups, GROUP_SIZE]
    """
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_G + tl.arange(0, BLOCK_G)[:, None]
    offs_n = tl.arange(0, BLOCK_N)[None, :]
    columns = groups * GROUP_SIZE + offs_n
    offs_gate = groups // GROUPS_PER_PART * STRIDE_PART + groups % GROUPS_PER_PART * GROUP_SIZE
    gate_ptrs = gate_ptr + token * STRIDE_GATE + offs_gate + offs_n
    mask = (groups < N // GROUP_SIZE) & (offs_n < GROUP_SIZE)
    weight = tl.load(weight_ptr + groups * STRIDE_WEIGHT + offs_n, mask=mask, other=0)
    pdl_launch_dependents()
    pdl_wait()
    x = tl.load(x_ptr + token * N + columns, mask=mask, other=0).to(tl.float32)
    gate = tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32)
    gate = tl.sigmoid(gate) if IS_SIGMOID else gate * tl.sigmoid(gate)
    if GATES_FIRST:
        x *= gate
    x *= tl.rsqrt(tl.sum(x * x, axis=1, keep_dims=True) / GROUP_SIZE + eps) * weight
    if not GATES_FIRST:
        x *= gate
    tl.store(out_ptr + token * N + columns, x, mask=mask)
