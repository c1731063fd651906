import math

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


def rotate_store(qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
    tokens, (_, heads, dim), kv_heads = len(qkv), batch.queries.shape, kv.shape[-2]
    qk, values = qkv.view(tokens, -1, dim).split_with_sizes([heads + kv_heads, kv_heads], dim=1)
    qk = qk.float()
    if rotary.qk_norms:
        q_norm, k_norm = rotary.qk_norms
        norms = torch.cat([q_norm.expand(heads, dim), k_norm.expand(kv_heads, dim)])
        qk = _rms_norm(qk, norms, rotary.eps)
    cos, sin = rotary.angles.index_select(0, batch.positions[:tokens])[:, None].chunk(2, dim=-1)
    a, b = qk.chunk(2, dim=-1)
    qk = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(qkv.dtype)
    batch.queries[:tokens] = qk[:, :heads]
    kv.flatten(1, 2)[:, batch.locations[:tokens]] = torch.stack([qk[:, heads:], values])


def gated_silu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate).mul_(up)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
