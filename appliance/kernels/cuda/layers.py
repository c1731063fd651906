import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Rotary


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    return torch.mm(hidden, head.t(), out_dtype=torch.float32)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, width = x.shape
    out = torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _add_norm[(tokens,)](
        x, residual, weight, out, eps, width, block, num_warps=min(max(block // 512, 4), 16)
    )
    return out


@triton.jit
def _add_norm(x, residual, weight, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    scale = tl.load(weight + column, mask=inside).to(tl.float32)
    total = tl.load(x + at, mask=inside, other=0) + tl.load(residual + at, mask=inside, other=0)
    tl.store(residual + at, total, mask=inside)
    total = total.to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * scale, mask=inside)


def rotate_store(qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
    (_, heads, dim), kv_heads = batch.queries.shape, kv.shape[-2]
    q_norm, k_norm = rotary.qk_norms or (None, None)
    _rotate_store[(len(qkv),)](
        qkv, rotary.angles, q_norm, k_norm, batch.positions, batch.locations,
        batch.queries, kv[0], kv[1], rotary.eps, heads, kv_heads, dim,
        triton.next_power_of_2(heads), triton.next_power_of_2(kv_heads),
    )  # fmt: skip


@triton.jit
def _rotate_store(
    qkv, angles, q_norm, k_norm, positions, locations, queries, keys, values, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (HEADS + 2 * KV_HEADS) * DIM
    angle = angles + tl.load(positions + token).to(tl.int64) * DIM + tl.arange(0, DIM // 2)[None, :]
    target = tl.load(locations + token).to(tl.int64) * KV_HEADS * DIM
    column = tl.arange(0, KV_BLOCK * DIM)
    inside = column < KV_HEADS * DIM
    # Every load comes before the first store, so that all of them are in flight together.
    value = tl.load(source + (HEADS + KV_HEADS) * DIM + column, mask=inside)
    q_first, q_second = _load_heads(source, q_norm, eps, HEADS, HEAD_BLOCK, DIM)
    k_first, k_second = _load_heads(source + HEADS * DIM, k_norm, eps, KV_HEADS, KV_BLOCK, DIM)
    cos, sin = tl.load(angle), tl.load(angle + DIM // 2)
    _store_heads(queries + token * HEADS * DIM, q_first, q_second, cos, sin, HEADS, HEAD_BLOCK, DIM)
    _store_heads(keys + target, k_first, k_second, cos, sin, KV_HEADS, KV_BLOCK, DIM)
    tl.store(values + target + column, value, mask=inside)  # To FP8, a cast saturates.


@triton.jit
def _load_heads(source, norm, eps, HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr):
    head, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM // 2)[None, :]
    at = source + head * DIM + column
    first = tl.load(at, mask=head < HEADS, other=0).to(tl.float32)
    second = tl.load(at + DIM // 2, mask=head < HEADS, other=0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, axis=1) / DIM + eps)[:, None]
        first *= scale * tl.load(norm + column).to(tl.float32)
        second *= scale * tl.load(norm + DIM // 2 + column).to(tl.float32)
    return first, second


@triton.jit
def _store_heads(
    target, first, second, cos, sin, HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr
):
    head = tl.arange(0, BLOCK)[:, None]
    at = target + head * DIM + tl.arange(0, DIM // 2)[None, :]
    tl.store(at, first * cos - second * sin, mask=head < HEADS)
    tl.store(at + DIM // 2, second * cos + first * sin, mask=head < HEADS)


def gated_silu(gate_up: Tensor) -> Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out = gate_up.new_empty(tokens, width)
    blocks = triton.cdiv(width, block)
    _gated_silu[(tokens * blocks,)](gate_up, out, width, blocks, block)
    return out


@triton.jit
def _gated_silu(gate_up, out, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr):
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = gate_up + token * 2 * WIDTH + column
    gate = tl.load(at, mask=inside, other=0).to(tl.float32)
    up = tl.load(at + WIDTH, mask=inside, other=0).to(tl.float32)
    tl.store(out + token * WIDTH + column, gate * tl.sigmoid(gate) * up, mask=inside)
