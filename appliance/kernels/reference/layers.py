import math

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import Batch, Norm, Projected, Rotary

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


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    total = x if residual is None else residual.add_(x, alpha=scale)
    return _normed(total.float(), norm).to(x.dtype)


def rotate(
    qkv: Tensor, rotary: Rotary, positions: Tensor, heads: int, kv_heads: int, dim: int
) -> tuple[Tensor, Tensor]:
    """The queries; and the keys and any values, stacked."""
    qk, values = qkv.unflatten(1, (-1, dim)).tensor_split([heads + kv_heads], dim=1)
    qk = qk.float()
    if rotary.qk_norms:
        parts = zip(qk.tensor_split([heads], dim=1), rotary.qk_norms, strict=True)
        qk = torch.cat([_normed(part, norm) for part, norm in parts], dim=1)
    cos, sin = rotary.angles.index_select(0, positions)[:, None].chunk(2, dim=-1)
    turned, rest = qk.tensor_split([rotary.angles.shape[1]], dim=2)
    if rotary.is_interleaved:
        a, b = turned[..., ::2], turned[..., 1::2]
        halves = [torch.stack([a * cos - b * sin, b * cos + a * sin], dim=3).flatten(2)]
    else:
        a, b = turned.chunk(2, dim=2)
        halves = [a * cos - b * sin, b * cos + a * sin]
    qk = torch.cat([*halves, rest], dim=2).to(qkv.dtype)
    new = torch.cat([qk[:, heads:], values], dim=1).unflatten(1, (-1, kv_heads))
    return qk[:, :heads], new.transpose(0, 1)


def rope_and_store_kv(qkv: Tensor, rotary: Rotary, batch: Batch, kv: Tensor) -> None:
    tokens, heads = len(qkv), batch.queries.shape[1]
    positions = batch.positions[:tokens]
    batch.queries[:tokens], new = rotate(qkv, rotary, positions, heads, *kv.shape[-2:])
    if kv.dtype != new.dtype:
        limit = torch.finfo(kv.dtype).max
        new = new.clamp(-limit, limit).to(kv.dtype)
    kv.flatten(1, 2)[:, batch.locations[:tokens]] = new


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation.kind == "clamped":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(gate * activation.slope) * (up + 1)
    gate = F.silu(gate) if activation.kind == "silu" else F.gelu(gate, approximate="tanh")
    return gate.mul_(up)


def norm_linear(
    x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Tensor, bias: Tensor | None,
    activation: Activation | None,
) -> Projected:  # fmt: skip
    out = linear(normed := add_norm(x, residual, norm, scale), weight, bias)
    return Projected(act_and_mul(out, activation) if activation else out, normed, residual)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.bias is not None:
        return F.layer_norm(x, x.shape[-1:], norm.weight.float(), norm.bias.float(), norm.eps)
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * weight
