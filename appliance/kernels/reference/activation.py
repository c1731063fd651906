"""Gated activations: SwiGLU, GeGLU and gpt-oss's clamped SwiGLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation


def act_and_mul(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    if activation.kind == "clamped":
        gate = gate.clamp(max=activation.limit)
        up = up.clamp(-activation.limit, activation.limit)
        return gate * torch.sigmoid(gate * activation.slope) * (up + 1)
    gate = F.silu(gate) if activation.kind == "silu" else F.gelu(gate, approximate="tanh")
    return gate.mul_(up)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * gate.sigmoid()


def scale_both(first: Tensor, second: Tensor, scale: Tensor) -> None:
    first.mul_(scale)
    second.mul_(scale)
