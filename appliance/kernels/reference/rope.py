"""QK norm, RoPE and the write to the KV cache."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.kernels.interface import Batch, KVQuantization, Rotary
from appliance.kernels.reference.norm import apply_norm
from appliance.protocol.plan import PAGE_SIZE


def rope_and_store_kv(
    qkv: Tensor,
    rotary: Rotary,
    batch: Batch,
    kv: Tensor,
    quantization: KVQuantization | None = None,
) -> None:
    num_tokens = len(qkv)
    num_q_heads = batch.queries.shape[1]
    num_kv_heads, head_dim = kv.shape[-2:]
    heads = qkv.unflatten(1, (-1, head_dim))
    if rotary.skips_gates:
        heads = torch.cat([heads[:, : 2 * num_q_heads : 2], heads[:, 2 * num_q_heads :]], dim=1)
    qk, values = heads.tensor_split([num_q_heads + num_kv_heads], dim=1)  # MLA has no values.
    if rotary.keys_are_values:
        values = qk[:, num_q_heads:]
    qk = qk.float()
    if rotary.qk_norms:
        q_norm, k_norm = rotary.qk_norms
        queries, keys = qk.tensor_split([num_q_heads], dim=1)
        qk = torch.cat([apply_norm(queries, q_norm), apply_norm(keys, k_norm)], dim=1)
        if rotary.norms_values:
            values = F.rms_norm(values.float(), [head_dim], eps=k_norm.eps)
    qk = _apply_rope(qk, rotary, batch.positions[:num_tokens])
    queries, keys = qk.tensor_split([num_q_heads], dim=1)
    if rotary.query_scales is not None:
        queries = queries * rotary.query_scales[batch.positions[:num_tokens], None, None]
    new_kv = torch.cat([keys, values], dim=1)
    num_parts = new_kv.shape[1] // num_kv_heads  # Any keys, then any values.
    new_kv = new_kv.unflatten(1, (num_parts, num_kv_heads)).transpose(0, 1)
    locations = batch.locations[:num_tokens]
    if quantization:
        scales = quantization.scales
        queries = queries * scales[0, :, None].repeat_interleave(num_q_heads // num_kv_heads, dim=0)
        new_kv = new_kv / scales[:num_parts, None, :, None]
        is_padding = locations[:, None, None] < PAGE_SIZE
        quantization.num_clipped.add_(((new_kv.abs() > quantization.limit) & ~is_padding).sum())
    if kv.dtype != qkv.dtype:  # An FP8 cache saturates.
        largest = torch.finfo(kv.dtype).max
        new_kv = new_kv.clamp(-largest, largest)
    batch.queries[:num_tokens] = queries
    kv.flatten(1, 2)[:num_parts, locations] = new_kv.to(kv.dtype)


def _apply_rope(x: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """Rotates the leading dimensions of each head of [tokens, heads, head_dim]."""
    cos, sin = rotary.angles.index_select(0, positions)[:, None].chunk(2, dim=-1)
    x_rotary, x_pass = x.tensor_split([rotary.angles.shape[1]], dim=2)
    if rotary.is_interleaved:
        x1 = x_rotary[..., ::2]
        x2 = x_rotary[..., 1::2]
        rotated = [torch.stack([x1 * cos - x2 * sin, x2 * cos + x1 * sin], dim=3).flatten(2)]
    else:
        x1, x2 = x_rotary.chunk(2, dim=2)
        rotated = [x1 * cos - x2 * sin, x2 * cos + x1 * sin]
    return torch.cat([*rotated, x_pass], dim=2)
