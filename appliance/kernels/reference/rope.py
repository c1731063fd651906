"""QK norm, RoPE and the write to the KV cache."""

import torch
from torch import Tensor

from appliance.kernels.interface import Batch, Rotary
from appliance.kernels.reference.norm import apply_norm


def rope_and_store_kv(qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
    num_tokens = len(qkv)
    num_q_heads = batch.queries.shape[1]
    num_kv_heads, head_dim = kv.shape[-2:]
    heads = qkv.unflatten(1, (-1, head_dim))
    qk, values = heads.tensor_split([num_q_heads + num_kv_heads], dim=1)  # MLA has no values.
    qk = qk.float()
    if rotary.qk_norms:
        q_norm, k_norm = rotary.qk_norms
        queries, keys = qk.tensor_split([num_q_heads], dim=1)
        qk = torch.cat([apply_norm(queries, q_norm), apply_norm(keys, k_norm)], dim=1)
    qk = _apply_rope(qk, rotary, batch.positions[:num_tokens]).to(qkv.dtype)
    batch.queries[:num_tokens] = qk[:, :num_q_heads]

    new_kv = torch.cat([qk[:, num_q_heads:], values], dim=1)
    new_kv = new_kv.unflatten(1, (-1, num_kv_heads)).transpose(0, 1)  # Keys, then any values.
    if kv.dtype != new_kv.dtype:  # An FP8 cache saturates.
        limit = torch.finfo(kv.dtype).max
        new_kv = new_kv.clamp(-limit, limit).to(kv.dtype)
    kv.flatten(1, 2)[:, batch.locations[:num_tokens]] = new_kv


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
