"""MoE routing, and the routed experts as a loop over those that were selected."""

import torch
from torch import Tensor

from appliance.config.model import Activation, MoESpec
from appliance.kernels.interface import ExpertWeights, Quantized, SharedOutput
from appliance.kernels.reference.activation import act_and_mul
from appliance.kernels.reference.linear import linear
from appliance.kernels.reference.quantized import dequantize, round_input


def select_experts(
    logits: Tensor, correction: Tensor | None, spec: MoESpec, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    logits = logits * spec.logit_scale
    scores = logits.sigmoid() if spec.has_correction_bias else logits.softmax(1)
    choice_scores = scores if correction is None else scores + correction
    if spec.top_k_groups < spec.num_groups:
        grouped = choice_scores.unflatten(1, (spec.num_groups, -1))
        group_scores = grouped.topk(2 if spec.has_correction_bias else 1).values.sum(2)
        is_dropped = torch.ones_like(group_scores, dtype=torch.bool)
        is_dropped.scatter_(1, group_scores.topk(spec.top_k_groups).indices, value=False)
        choice_scores = grouped.masked_fill(is_dropped[:, :, None], -torch.inf).flatten(1)
    topk_ids = choice_scores.topk(spec.top_k).indices
    topk_weights = scores.gather(1, topk_ids)
    if spec.renormalize:
        topk_weights = topk_weights / (topk_weights.sum(1, keepdim=True) + 1e-20)
    if spec.routed_scale != 1:
        topk_weights = topk_weights * spec.routed_scale
    if scales is not None:
        topk_weights = topk_weights * scales[topk_ids]
    return topk_ids, topk_weights


def fused_moe(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    weights: ExpertWeights,
    activation: Activation,
    shared: SharedOutput | None = None,
) -> Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    if shared:
        out += shared.hidden
        if shared.gate is not None:
            out *= linear(x, shared.gate, None).sigmoid()
    local_experts = chosen[chosen < weights.count].unique().tolist()
    up_features = 2 * weights.width if activation.is_gated else weights.width
    for expert in local_experts:
        tokens, choices = (chosen == expert).nonzero().T
        up = _expert_linear(x[tokens], weights.up, weights.up_bias, expert, up_features)
        intermediate = act_and_mul(up, activation) if activation.is_gated else up.relu_().square_()
        down = _expert_linear(intermediate, weights.down, weights.down_bias, expert, x.shape[1])
        out.index_add_(0, tokens, down * shares[tokens, choices, None])
    return out.to(x.dtype)


def _expert_linear(
    x: Tensor, stacked: Tensor | Quantized, bias: Tensor | None, expert: int, out_features: int
) -> Tensor:
    """Computes `linear` with one expert's rows of a stacked weight and bias."""
    rows = slice(expert * out_features, (expert + 1) * out_features)
    if isinstance(stacked, Quantized):
        x = round_input(x, stacked, expert)
        weight = dequantize(stacked, rows).to(x.dtype)
    else:
        weight = stacked[rows]
    return linear(x, weight, None if bias is None else bias[rows])
