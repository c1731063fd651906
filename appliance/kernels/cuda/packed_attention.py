"""An encoder's attention: FlashAttention over packed prompts, in one launch.

The prompts' bounds are read on the device, and the grid depends on the number of tokens alone. So a
CUDA graph can hold the launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.protocol.plan import cdiv

# A tile of queries reads all prompts that it touches, so a larger one wastes more on short ones.
_BLOCK_M = 64


def packed_attention(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, spec: AttentionSpec
) -> Tensor:
    num_tokens = len(q)
    out = q.new_empty(q.shape)
    block_d = max(next_power_of_2(spec.head_dim), 16)
    _packed_attention_kernel[(cdiv(num_tokens, _BLOCK_M), spec.num_heads)](
        q,
        k,
        v,
        starts,
        ends,
        out,
        num_tokens,
        q.stride(0),
        k.stride(0),
        v.stride(0),
        spec.scale or spec.head_dim**-0.5,
        WINDOW=spec.window,
        GROUP_SIZE=spec.num_heads // spec.num_kv_heads,
        HEAD_DIM=spec.head_dim,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=64 if block_d <= 128 else 32,
        BLOCK_D=block_d,
        num_warps=4 if block_d <= 128 else 8,
        num_stages=3 if block_d <= 64 else 2,
    )
    return out


@triton.jit(
    do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["starts_ptr", "ends_ptr"]
)
def _packed_attention_kernel(
    q_ptr,
    k_ptr,
    v_ptr,
    starts_ptr,
    ends_ptr,
    out_ptr,
    num_tokens,
    stride_q,
    stride_k,
    stride_v,
    sm_scale,
    WINDOW: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Computes one head's attention for BLOCK_M tokens, with an online softmax in base 2.

    Grid: (blocks of BLOCK_M tokens, heads)

    q, out:       [tokens, heads, HEAD_DIM]
    k, v:         [tokens, heads / GROUP_SIZE, HEAD_DIM]
    starts, ends: [tokens]: the range of the tokens that each one sees.
    """
    head = tl.program_id(1)
    tokens = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = tokens < num_tokens
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    mask_d = offs_d < HEAD_DIM
    starts = tl.load(starts_ptr + tokens, mask=mask_m, other=num_tokens)
    ends = tl.load(ends_ptr + tokens, mask=mask_m, other=0)
    if WINDOW:
        starts = tl.maximum(starts, tokens + 1 - WINDOW)
        ends = tl.minimum(ends, tokens + WINDOW)
    rows = tokens.to(tl.int64)[:, None]
    q_ptrs = q_ptr + rows * stride_q + head * HEAD_DIM + offs_d
    q = tl.load(q_ptrs, mask=mask_m[:, None] & mask_d, other=0)

    offs_kv = head // GROUP_SIZE * HEAD_DIM + offs_d
    qk_scale = sm_scale * 1.4426950408889634
    m_i = tl.full([BLOCK_M], -1e30, tl.float32)
    l_i = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    kv_end = tl.max(ends)
    for start_n in range(tl.min(starts), kv_end, BLOCK_N):
        keys = start_n + tl.arange(0, BLOCK_N)
        kv_rows = keys.to(tl.int64)[:, None]
        mask_kv = (keys < kv_end)[:, None] & mask_d
        k = tl.load(k_ptr + kv_rows * stride_k + offs_kv, mask=mask_kv, other=0)
        v = tl.load(v_ptr + kv_rows * stride_v + offs_kv, mask=mask_kv, other=0)
        # One prompt's overflow must not reach another as 0 * inf. So it moves to the scores.
        is_finite = tl.abs(v) < float("inf")
        k = tl.where(is_finite, k, float("nan")).to(q.dtype)
        v = tl.where(is_finite, v, 0).to(q.dtype)
        is_visible = (keys[None, :] >= starts[:, None]) & (keys[None, :] < ends[:, None])
        qk = tl.where(is_visible, tl.dot(q, tl.trans(k)) * qk_scale, -float("inf"))
        m_new = tl.maximum(m_i, tl.max(qk, axis=1))
        p = tl.exp2(qk - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, axis=1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m_i = m_new

    out_ptrs = out_ptr + (rows * tl.num_programs(1) + head) * HEAD_DIM + offs_d
    tl.store(out_ptrs, acc / tl.maximum(l_i, 0.5)[:, None], mask=mask_m[:, None] & mask_d)
