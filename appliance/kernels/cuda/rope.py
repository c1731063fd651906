"""QK norm, RoPE and the write to the KV cache, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Batch, KVQuantization, Rotary
from appliance.protocol.plan import PAGE_SIZE, cdiv

_ELEMENTS_PER_PROGRAM = 1024
_NULL_PAGE_END = tl.constexpr(PAGE_SIZE)  # Padding has the locations below this.


def rope_and_store_kv(
    qkv: Tensor,
    rotary: Rotary,
    batch: Batch,
    kv: Tensor,
    quantization: KVQuantization | None = None,
) -> None:
    _, num_q_heads, head_dim = batch.queries.shape
    num_gates = num_q_heads if rotary.skips_gates else 0
    num_input_heads = qkv.shape[1] // head_dim
    num_qkv_heads = num_input_heads - num_gates
    if rotary.keys_are_values:
        num_qkv_heads += num_qkv_heads - num_q_heads
    block_d = next_power_of_2(head_dim)
    block_h = max(_ELEMENTS_PER_PROGRAM // block_d, 1)
    q_weight = k_weight = None
    eps = weight_offset = 0.0
    if rotary.qk_norms:
        q_norm, k_norm = rotary.qk_norms
        q_weight = q_norm.weight
        k_weight = k_norm.weight
        eps = q_norm.eps
        weight_offset = q_norm.offset
    _rope_and_store_kv_kernel[(len(qkv), cdiv(num_qkv_heads, block_h))](
        qkv,
        rotary.angles,
        rotary.query_scales,
        q_weight,
        k_weight,
        batch.positions,
        batch.locations,
        batch.queries,
        kv[0],
        kv[-1],
        quantization and quantization.scales,
        quantization and quantization.num_clipped,
        eps,
        CLIP_LIMIT=quantization and quantization.limit,
        WEIGHT_OFFSET=weight_offset,
        NUM_Q_HEADS=num_q_heads,
        NUM_KV_HEADS=kv.shape[-2],
        NUM_QKV_HEADS=num_qkv_heads,
        NUM_INPUT_HEADS=num_input_heads,
        NUM_GATES=num_gates,
        KEYS_ARE_VALUES=rotary.keys_are_values,
        NORMS_VALUES=rotary.norms_values,
        HEAD_DIM=head_dim,
        NUM_PAIRS=rotary.angles.shape[1] // 2,
        IS_INTERLEAVED=rotary.is_interleaved,
        BLOCK_H=block_h,
        BLOCK_D=block_d,
        num_warps=2,
        launch_pdl=supports_pdl(),
    )


@triton.jit
def _rope_and_store_kv_kernel(
    qkv_ptr,
    cos_sin_ptr,
    query_scales_ptr,
    q_weight_ptr,
    k_weight_ptr,
    positions_ptr,
    locations_ptr,
    q_out_ptr,
    k_cache_ptr,
    v_cache_ptr,
    kv_scales_ptr,
    num_clipped_ptr,
    eps,
    CLIP_LIMIT: tl.constexpr,
    WEIGHT_OFFSET: tl.constexpr,
    NUM_Q_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QKV_HEADS: tl.constexpr,
    NUM_INPUT_HEADS: tl.constexpr,
    NUM_GATES: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_PAIRS: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Norms and rotates the query and key heads, and stores keys and values in the KV cache.

    Grid: (tokens, blocks of BLOCK_H heads)

    qkv:                  [tokens, NUM_INPUT_HEADS, HEAD_DIM]: query heads, each followed by any
                          gate, then any key heads, then any value heads.
    cos_sin:              [positions, 2 * NUM_PAIRS]. Later dimensions of a head are not rotated.
    query_scales:         [positions], or None.
    q_weight, k_weight:   [HEAD_DIM], or None for no QK norm.
    positions, locations: [tokens]
    q_out:                [tokens, NUM_Q_HEADS, HEAD_DIM]
    k_cache, v_cache:     [locations, NUM_KV_HEADS, HEAD_DIM]
    kv_scales:            [2, NUM_KV_HEADS], or None unless the cache is in FP8.
    num_clipped:          [1], or None likewise. It counts the stored values beyond CLIP_LIMIT.
    """
    token = tl.program_id(0).to(tl.int64)
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    offs_h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    # Each dimension is rotated with a partner: its neighbour, or the one in the other half.
    if IS_INTERLEAVED:
        offs_pair = offs_d // 2
        is_first_of_pair = offs_d % 2 == 0
        offs_partner = offs_d ^ 1
    else:
        offs_pair = offs_d % NUM_PAIRS
        is_first_of_pair = offs_d < NUM_PAIRS
        offs_partner = (offs_d + NUM_PAIRS) % (2 * NUM_PAIRS)
    mask = (offs_h < NUM_QKV_HEADS) & (offs_d < HEAD_DIM)
    is_rotated = offs_d < 2 * NUM_PAIRS
    is_query = offs_h < NUM_Q_HEADS
    is_value = offs_h >= NUM_Q_HEADS + NUM_KV_HEADS

    pdl_launch_dependents()
    location = tl.load(locations_ptr + token).to(tl.int64)
    position = tl.load(positions_ptr + token).to(tl.int64)
    cos_ptrs = cos_sin_ptr + position * 2 * NUM_PAIRS + offs_pair
    cos = tl.load(cos_ptrs, mask=is_rotated, other=1)
    sin = tl.load(cos_ptrs + NUM_PAIRS, mask=is_rotated, other=0)
    if kv_scales_ptr is not None:  # A query takes the scale of its keys.
        key_of_query = offs_h // (NUM_Q_HEADS // NUM_KV_HEADS)
        offs_scale = tl.where(is_query, key_of_query, offs_h - NUM_Q_HEADS)
        scale = tl.load(kv_scales_ptr + offs_scale, mask=offs_h < NUM_QKV_HEADS, other=1)
    pdl_wait()

    input_heads = token * NUM_INPUT_HEADS + offs_h + tl.minimum(offs_h, NUM_GATES)
    if KEYS_ARE_VALUES:
        input_heads -= tl.where(is_value, NUM_KV_HEADS, 0)
    head_ptrs = qkv_ptr + input_heads * HEAD_DIM
    unrotated = tl.load(head_ptrs + offs_d, mask=mask, other=0).to(tl.float32)
    x = unrotated
    partner = tl.load(head_ptrs + offs_partner, mask=mask & is_rotated, other=0).to(tl.float32)
    if q_weight_ptr is not None:
        inv_rms = tl.rsqrt(tl.sum(x * x, axis=1) / HEAD_DIM + eps)[:, None]
        weight = _load_norm_weight(q_weight_ptr, k_weight_ptr, is_query, offs_d, HEAD_DIM)
        x *= inv_rms * (weight + WEIGHT_OFFSET)
        weight = _load_norm_weight(q_weight_ptr, k_weight_ptr, is_query, offs_partner, HEAD_DIM)
        partner *= inv_rms * (weight + WEIGHT_OFFSET)
        if NORMS_VALUES:
            unrotated *= inv_rms
    rotated = x * cos + partner * tl.where(is_first_of_pair, -sin, sin)
    if query_scales_ptr is not None:
        rotated *= tl.where(is_query, tl.load(query_scales_ptr + position), 1)
    if kv_scales_ptr is not None:
        rotated = tl.where(is_query, rotated * scale, rotated / scale)
        unrotated /= scale
        is_clipped = tl.abs(tl.where(is_value, unrotated, rotated)) > CLIP_LIMIT
        num_clipped = tl.sum((is_clipped & mask & ~is_query).to(tl.int32))
        should_count = (num_clipped > 0) & (location >= _NULL_PAGE_END)
        tl.atomic_add(num_clipped_ptr, num_clipped.to(tl.int64), mask=should_count, sem="relaxed")

    q_mask = mask & is_query
    tl.store(q_out_ptr + (token * NUM_Q_HEADS + offs_h) * HEAD_DIM + offs_d, rotated, mask=q_mask)
    # A store to an FP8 cache saturates.
    offs_cache = (location * NUM_KV_HEADS + offs_h - NUM_Q_HEADS) * HEAD_DIM + offs_d
    tl.store(k_cache_ptr + offs_cache, rotated, mask=mask & ~is_query & ~is_value)
    tl.store(v_cache_ptr + offs_cache - NUM_KV_HEADS * HEAD_DIM, unrotated, mask=mask & is_value)


@triton.jit
def _load_norm_weight(q_weight_ptr, k_weight_ptr, is_query, offs_d, HEAD_DIM: tl.constexpr):
    """Returns the QK norm's weight for each head, as [BLOCK_H, BLOCK_D]."""
    k_weight = tl.load(k_weight_ptr + offs_d, mask=offs_d < HEAD_DIM, other=0)
    q_weight = tl.load(q_weight_ptr + offs_d, mask=offs_d < HEAD_DIM, other=0)
    return tl.where(is_query, q_weight, k_weight).to(tl.float32)
