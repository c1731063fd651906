"""The sigmoid gate on attention's output."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.protocol.plan import cdiv

_BLOCK_N = 1024


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    num_tokens, num_heads, head_dim = x.shape
    stride_token, stride_head, stride_element = gate.expand_as(x).stride()
    out = torch.empty_like(x)
    _sigmoid_gate_kernel[(num_tokens, cdiv(num_heads * head_dim, _BLOCK_N))](
        x,
        gate,
        out,
        STRIDE_TOKEN=stride_token,
        STRIDE_HEAD=stride_head,
        STRIDE_ELEMENT=stride_element,
        N=num_heads * head_dim,
        HEAD_DIM=head_dim,
        BLOCK_N=_BLOCK_N,
        launch_pdl=supports_pdl(),
    )
    return out


@triton.jit
def _sigmoid_gate_kernel(
    x_ptr,
    gate_ptr,
    out_ptr,
    STRIDE_TOKEN: tl.constexpr,
    STRIDE_HEAD: tl.constexpr,
    STRIDE_ELEMENT: tl.constexpr,
    N: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Computes out = x * sigmoid(gate).

    Grid: (tokens, blocks of BLOCK_N columns)

    x, out: [tokens, N]
    gate:   [tokens, N / HEAD_DIM, HEAD_DIM], with the given strides.
    """
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_gate = offs_n // HEAD_DIM * STRIDE_HEAD + offs_n % HEAD_DIM * STRIDE_ELEMENT
    mask = offs_n < N
    pdl_launch_dependents()
    pdl_wait()
    x = tl.load(x_ptr + token * N + offs_n, mask=mask)
    gate = tl.load(gate_ptr + token * STRIDE_TOKEN + offs_gate, mask=mask, other=0)
    tl.store(out_ptr + token * N + offs_n, x * tl.sigmoid(gate.to(tl.float32)), mask=mask)
