"""Gated activations (SwiGLU, GeGLU and gpt-oss's clamped SwiGLU): a kernel, and an epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.protocol.plan import cdiv

_BLOCK_N = 1024


def activation_arguments(activation: Activation | None) -> dict[str, str | float]:
    """Returns the constants of a kernel that calls `gated_activation`. "" is no activation."""
    if activation is None:
        return {"ACTIVATION": "", "SLOPE": 0.0, "LIMIT": 0.0}
    return {"ACTIVATION": activation.kind, "SLOPE": activation.slope, "LIMIT": activation.limit}


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    num_tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    num_blocks = cdiv(width, _BLOCK_N)
    out = gate_up.new_empty(num_tokens, width)
    _act_and_mul_kernel[(num_tokens * num_blocks,)](
        gate_up,
        out,
        N=width,
        NUM_BLOCKS=num_blocks,
        BLOCK_N=_BLOCK_N,
        **activation_arguments(activation),
        launch_pdl=supports_pdl(),
    )
    return out


@triton.jit
def _act_and_mul_kernel(
    gate_up_ptr,
    out_ptr,
    N: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes out = activation(gate) * up.

    Grid: (tokens * NUM_BLOCKS,), with a program for each BLOCK_N columns of a token.

    gate_up: [tokens, 2 * N]
    out:     [tokens, N]
    """
    token = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64)
    offs_n = tl.program_id(0) % NUM_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    gate_ptrs = gate_up_ptr + token * 2 * N + offs_n
    pdl_launch_dependents()
    pdl_wait()
    gate = tl.load(gate_ptrs, mask=mask, other=0).to(tl.float32)
    up = tl.load(gate_ptrs + N, mask=mask, other=0).to(tl.float32)
    out_ptrs = out_ptr + token * N + offs_n
    tl.store(out_ptrs, gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT), mask=mask)


@triton.jit
def gated_activation(gate, up, ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    """Returns activation(gate) * up, in float32. Each kind is the gate times a sigmoid."""
    sigmoid_input = gate
    if ACTIVATION == "gelu":  # The tanh form, since (1 + tanh(x)) / 2 is sigmoid(2x).
        sigmoid_input = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    if ACTIVATION == "clamped":
        gate = tl.minimum(gate, LIMIT)
        up = tl.clamp(up, -LIMIT, LIMIT) + 1
        sigmoid_input = gate * SLOPE
    return gate * _fast_sigmoid(sigmoid_input) * up


@triton.jit
def _fast_sigmoid(x):
    """Returns the sigmoid, from Ampere on by one instruction that is good to 11 bits."""
    if tl.target_info.cuda_capability_geq(8):
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, is_pure=True, pack=1
        )
        return tanh * 0.5 + 0.5
    return tl.sigmoid(x)
