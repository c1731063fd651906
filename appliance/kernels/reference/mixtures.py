import torch
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import ExpertWeights, Quantized
from appliance.kernels.reference.layers import gated, linear
from appliance.kernels.reference.quantized import restore


def experts(
    x: Tensor, chosen: Tensor, shares: Tensor, weights: ExpertWeights, activation: Activation
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen[chosen < weights.count].unique().tolist():
        tokens, ranks = (chosen == expert).nonzero().T
        inner = _project(x[tokens], weights.up, weights.up_bias, expert, 2 * weights.width)
        own = _project(
            gated(inner, activation), weights.down, weights.down_bias, expert, x.shape[1]
        )
        out.index_add_(0, tokens, own * shares[tokens, ranks, None])
    return out.to(x.dtype)


def _project(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, expert: int, outputs: int
) -> Tensor:
    rows = slice(expert * outputs, (expert + 1) * outputs)
    own = restore(weight, rows).to(x.dtype) if isinstance(weight, Quantized) else weight[rows]
    return linear(x, own, None if bias is None else bias[rows])
