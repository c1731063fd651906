import torch
import triton
import triton.language as tl
from msgspec.structs import astuple
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.pdl import is_chained, start_next, wait
from appliance.kernels.interface import Batch, Norm, Rotary

NO_ACTIVATION = "", 0.0, 0.0


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    tokens, width = x.shape
    out, block = torch.empty_like(x), triton.next_power_of_2(width)
    _add_norm[(tokens,)](
        x, residual, norm.weight, norm.bias, out, norm.eps, scale, norm.offset, width, block,
        num_warps=min(max(block // 512, 4), 16), launch_pdl=is_chained(),
    )  # fmt: skip
    return out


@triton.jit
def _add_norm(
    x, residual, weight, bias, out, eps,
    SCALE: tl.constexpr, OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + column
    gain = tl.load(weight + column, mask=inside).to(tl.float32) + OFFSET
    start_next()
    wait()
    total = tl.load(x + at, mask=inside, other=0)
    if residual is not None:
        earlier = tl.load(residual + at, mask=inside, other=0)
        total = (total.to(tl.float32) * SCALE + earlier).to(earlier.dtype)
        tl.store(residual + at, total, mask=inside)
    total = total.to(tl.float32)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / WIDTH, 0)
    total *= tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain
    if bias is not None:
        total += tl.load(bias + column, mask=inside)
    tl.store(out + at, total, mask=inside)


def rope_and_store_kv(qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
    (_, heads, dim), kv_heads, norms = batch.queries.shape, kv.shape[-2], rotary.qk_norms
    q_norm, k_norm = (norm.weight for norm in norms) if norms else (None, None)
    eps, offset = (norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)
    all_heads, width = qkv.shape[1] // dim, triton.next_power_of_2(dim)
    block = max(1024 // width, 1)
    _rotate_store[(len(qkv), triton.cdiv(all_heads, block))](
        qkv, rotary.angles, q_norm, k_norm, batch.positions, batch.locations,
        batch.queries, kv[0], kv[-1], eps, offset, heads, kv_heads, all_heads, dim,
        rotary.angles.shape[1] // 2, rotary.is_interleaved, block, width,
        num_warps=2, launch_pdl=is_chained(),
    )  # fmt: skip


@triton.jit
def _rotate_store(
    qkv, angles, q_norm, k_norm, positions, locations, queries, keys, values, eps,
    OFFSET: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ALL_HEADS: tl.constexpr,
    DIM: tl.constexpr, PAIRS: tl.constexpr, IS_INTERLEAVED: tl.constexpr,
    HEAD_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
):  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, DIM_BLOCK)[None, :]
    head = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    if IS_INTERLEAVED:
        pair, is_first, partner = column // 2, column % 2 == 0, column ^ 1
    else:
        pair, is_first, partner = column % PAIRS, column < PAIRS, (column + PAIRS) % (2 * PAIRS)
    real, turns = (head < ALL_HEADS) & (column < DIM), column < 2 * PAIRS
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS

    start_next()
    location = tl.load(locations + token).to(tl.int64)
    angle = angles + tl.load(positions + token).to(tl.int64) * 2 * PAIRS + pair
    cos, sin = tl.load(angle, mask=turns, other=1), tl.load(angle + PAIRS, mask=turns, other=0)
    wait()
    source = qkv + (token * ALL_HEADS + head) * DIM
    given = tl.load(source + column, mask=real, other=0).to(tl.float32)
    own, other = given, tl.load(source + partner, mask=real & turns, other=0).to(tl.float32)
    if q_norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, axis=1) / DIM + eps)[:, None]
        own *= scale * (_gain(q_norm, k_norm, is_query, column, DIM) + OFFSET)
        other *= scale * (_gain(q_norm, k_norm, is_query, partner, DIM) + OFFSET)
    turned = own * cos + other * tl.where(is_first, -sin, sin)

    tl.store(queries + (token * HEADS + head) * DIM + column, turned, mask=real & is_query)
    # To an FP8, a cast saturates.
    at = (location * KV_HEADS + head - HEADS) * DIM + column
    tl.store(keys + at, turned, mask=real & ~is_query & ~is_value)
    tl.store(values + at - KV_HEADS * DIM, given, mask=real & is_value)


@triton.jit
def _gain(q_norm, k_norm, is_query, column, DIM: tl.constexpr):
    for_keys = tl.load(k_norm + column, mask=column < DIM, other=0)
    for_queries = tl.load(q_norm + column, mask=column < DIM, other=0)
    return tl.where(is_query, for_queries, for_keys).to(tl.float32)


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    tokens, width, block = len(gate_up), gate_up.shape[1] // 2, 1024
    out, blocks = gate_up.new_empty(tokens, width), triton.cdiv(width, block)
    _gated[(tokens * blocks,)](
        gate_up, out, width, blocks, block, *astuple(activation), launch_pdl=is_chained()
    )
    return out


@triton.jit
def _gated(
    gate_up, out, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) // BLOCKS).to(tl.int64)
    column = tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = gate_up + token * 2 * WIDTH + column
    start_next()
    wait()
    gate = tl.load(at, mask=inside, other=0).to(tl.float32)
    up = tl.load(at + WIDTH, mask=inside, other=0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activate(gate, up, KIND, SLOPE, LIMIT), mask=inside)


@triton.jit
def activate(gate, up, KIND: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr):
    steep = gate
    if KIND == "gelu":  # (1 + tanh(x)) / 2 is sigmoid(2x).
        steep = 1.5957691216 * (gate + 0.044715 * gate * gate * gate)
    if KIND == "clamped":
        gate, up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1
        steep = gate * SLOPE
    return gate * _sigmoid(steep) * up


@triton.jit
def _sigmoid(x):
    if tl.target_info.cuda_capability_geq(8):  # One instruction, good to 11 bits.
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, is_pure=True, pack=1
        )
        return tanh * 0.5 + 0.5
    return tl.sigmoid(x)
