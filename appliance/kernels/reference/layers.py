import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.kernels.interface import Batch, Rotary

_FEW_ROWS = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not x.is_cpu or len(x) > _FEW_ROWS:
        return F.linear(x, weight, bias)
    # For few rows BLAS repacks the weights, or uses one thread. With the weights on the left, a
    # slice for each thread, it does neither, and is up to twice as fast.
    slices = math.gcd(len(weight), torch.get_num_threads())
    out = torch.bmm(weight.unflatten(0, (slices, -1)), x.T.expand(slices, -1, -1))
    out = out.flatten(0, 1).T.contiguous()
    return out if bias is None else out + bias


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    return linear(hidden, head, None).float()


def add_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
    residual += x
    return _rms_norm(residual.float(), weight, eps).to(x.dtype)


def rotate(
    qkv: Tensor, rotary: Rotary, positions: Tensor, heads: int, kv_heads: int
) -> tuple[Tensor, Tensor]:
    """The queries; and the keys and values, stacked."""
    qkv = qkv.unflatten(1, (heads + 2 * kv_heads, -1))
    qk, values = qkv[:, :-kv_heads].float(), qkv[:, -kv_heads:]
    if rotary.qk_norms:
        q_norm, k_norm = rotary.qk_norms
        norms = torch.cat([q_norm.expand(heads, -1), k_norm.expand(kv_heads, -1)])
        qk = _rms_norm(qk, norms, rotary.eps)
    cos, sin = rotary.angles.index_select(0, positions)[:, None].chunk(2, dim=-1)
    a, b = qk.chunk(2, dim=-1)
    qk = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(qkv.dtype)
    return qk[:, :heads], torch.stack([qk[:, heads:], values])


def rotate_store(
    qkv: Tensor,
    rotary: Rotary,
    batch: Batch,
    kv: Tensor,
    rotate: Callable[..., tuple[Tensor, Tensor]] = rotate,
) -> None:
    tokens, heads = len(qkv), batch.queries.shape[1]
    batch.queries[:tokens], new = rotate(qkv, rotary, batch.positions[:tokens], heads, kv.shape[-2])
    if kv.dtype != new.dtype:
        limit = torch.finfo(kv.dtype).max
        new = new.clamp(-limit, limit).to(kv.dtype)
    kv.flatten(1, 2)[:, batch.locations[:tokens]] = new


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
