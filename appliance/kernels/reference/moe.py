import torch
from torch import Tensor

from appliance.config.model import Activation, MoESpec
from appliance.kernels.interface import ExpertWeights, Quantized
from appliance.kernels.reference.layers import act_and_mul, linear
from appliance.kernels.reference.quantized import dequantize


def select_experts(
    logits: Tensor, correction: Tensor | None, spec: MoESpec
) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid() if spec.has_correction_bias else logits.softmax(1)
    merits = scores if correction is None else scores + correction
    if spec.top_k_groups < spec.num_groups:
        groups = merits.unflatten(1, (spec.num_groups, -1))
        best = groups.topk(2 if spec.has_correction_bias else 1).values.sum(2)
        barred = torch.ones_like(best, dtype=torch.bool)
        barred.scatter_(1, best.topk(spec.top_k_groups).indices, False)
        merits = groups.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
    chosen = merits.topk(spec.top_k).indices
    shares = scores.gather(1, chosen)
    if spec.renormalize:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return chosen, shares if spec.routed_scale == 1 else shares * spec.routed_scale


def fused_moe(
    x: Tensor, chosen: Tensor, shares: Tensor, weights: ExpertWeights, activation: Activation,
    dense: Tensor | None = None,
) -> Tensor:  # fmt: skip
    out = torch.zeros_like(x, dtype=torch.float32) if dense is None else dense.float().clone()
    for expert in chosen[chosen < weights.count].unique().tolist():
        tokens, ranks = (chosen == expert).nonzero().T
        inner = _project(x[tokens], weights.up, weights.up_bias, expert, 2 * weights.width)
        own = _project(
            act_and_mul(inner, activation), weights.down, weights.down_bias, expert, x.shape[1]
        )
        out.index_add_(0, tokens, own * shares[tokens, ranks, None])
    return out.to(x.dtype)


def _project(
    x: Tensor, weight: Tensor | Quantized, bias: Tensor | None, expert: int, outputs: int
) -> Tensor:
    rows = slice(expert * outputs, (expert + 1) * outputs)
    own = dequantize(weight, rows).to(x.dtype) if isinstance(weight, Quantized) else weight[rows]
    return linear(x, own, None if bias is None else bias[rows])
