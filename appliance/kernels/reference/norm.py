"""RMSNorm and LayerNorm, with the residual addition before them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.kernels.interface import Gating, Norm


def add_norm(x: Tensor, residual: Tensor | None, norm: Norm, scale: float) -> Tensor:
    total = x if residual is None else residual.add_(x, alpha=scale)
    return apply_norm(total.float(), norm).to(x.dtype)


def apply_norm(x: Tensor, norm: Norm) -> Tensor:
    """Returns the norm of a float32 tensor, over its last dimension."""
    if norm.bias is not None:
        return F.layer_norm(x, x.shape[-1:], norm.weight.float(), norm.bias.float(), norm.eps)
    weight = norm.weight.float() + norm.offset if norm.offset else norm.weight
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * weight


def gated_norm(x: Tensor, gate: Tensor, norm: Norm, group_size: int, *, gating: Gating) -> Tensor:
    gates_first = gating == "silu, then norm"
    gate = gate.flatten(1).float()
    factors = gate.sigmoid() if gating == "norm, then sigmoid" else F.silu(gate)
    values = x.float() * factors if gates_first else x.float()
    normed = F.rms_norm(values.unflatten(1, (-1, group_size)), [group_size], eps=norm.eps)
    out = (normed * norm.weight.view(-1, group_size)).flatten(1)
    return (out if gates_first else out * factors).to(x.dtype)
