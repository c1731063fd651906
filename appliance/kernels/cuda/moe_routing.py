"""MoE routing in one kernel: softmax or sigmoid scores, grouped top-k, and normalization."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import MoESpec
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2


def select_experts(
    logits: Tensor, correction: Tensor | None, spec: MoESpec, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    num_tokens = len(logits)
    top_k = spec.top_k
    topk_ids = logits.new_empty((num_tokens, top_k), dtype=torch.int64)
    topk_weights = logits.new_empty((num_tokens, top_k))
    num_groups = spec.num_groups if spec.top_k_groups < spec.num_groups else 1
    group_size = spec.num_experts // num_groups
    _select_experts_kernel[(num_tokens,)](
        logits,
        correction,
        scales,
        topk_ids,
        topk_weights,
        LOGIT_SCALE=spec.logit_scale,
        SCALE=spec.routed_scale,
        USE_SIGMOID=spec.has_correction_bias,
        RENORMALIZE=spec.renormalize,
        NUM_GROUPS=num_groups,
        TOPK_GROUPS=spec.top_k_groups,
        GROUP_SIZE=group_size,
        TOP_K=top_k,
        BLOCK_G=next_power_of_2(num_groups),
        BLOCK_E=next_power_of_2(group_size),
        BLOCK_K=next_power_of_2(top_k),
        num_warps=1,
        launch_pdl=supports_pdl(),
    )
    return topk_ids, topk_weights


@triton.jit
def _select_experts_kernel(
    logits_ptr,
    correction_bias_ptr,
    scales_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    LOGIT_SCALE: tl.constexpr,
    SCALE: tl.constexpr,
    USE_SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOPK_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Selects each token's TOP_K experts, best first, from its TOPK_GROUPS best groups.

    Even a token of NaNs gets distinct experts that exist. For that, a NaN ranks as -1e30, an expert
    of a dropped group as -2e30, and only padding and experts already taken as -inf.

    Grid: (tokens,)

    logits:                 [tokens, NUM_GROUPS, GROUP_SIZE]
    correction_bias:        [NUM_GROUPS, GROUP_SIZE], or None. It sways the choice, not the weights.
    scales:                 [NUM_GROUPS, GROUP_SIZE], or None. It multiplies the weights.
    topk_ids, topk_weights: [tokens, TOP_K], written.
    """
    token = tl.program_id(0)
    offs_g = tl.arange(0, BLOCK_G)
    offs_e = tl.arange(0, BLOCK_E)
    experts = offs_g[:, None] * GROUP_SIZE + offs_e
    mask = (offs_g[:, None] < NUM_GROUPS) & (offs_e < GROUP_SIZE)
    pdl_launch_dependents()
    pdl_wait()
    logit_ptrs = logits_ptr + token * NUM_GROUPS * GROUP_SIZE + experts
    logits = tl.load(logit_ptrs, mask=mask, other=-float("inf")) * LOGIT_SCALE
    if USE_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)

    choice_scores = scores
    if correction_bias_ptr is not None:
        choice_scores += tl.load(correction_bias_ptr + experts, mask=mask, other=0)
    choice_scores = tl.where(choice_scores > -1e30, choice_scores, -1e30)
    choice_scores = tl.where(mask, choice_scores, -float("inf"))
    if NUM_GROUPS > 1:
        group_scores, best_in_group = tl.max(choice_scores, axis=1, return_indices=True)
        if USE_SIGMOID:  # A group then scores the sum of its best two.
            without_best = tl.where(offs_e == best_in_group[:, None], -float("inf"), choice_scores)
            group_scores += tl.max(without_best, axis=1)
        is_better = group_scores > group_scores[:, None]
        wins_tie = (group_scores == group_scores[:, None]) & (offs_g < offs_g[:, None])
        group_ranks = tl.sum((is_better | wins_tie).to(tl.int32), axis=1)
        is_kept = (group_ranks < TOPK_GROUPS)[:, None]
        choice_scores = tl.where(is_kept, choice_scores, tl.minimum(choice_scores, -2e30))

    offs_k = tl.arange(0, BLOCK_K)
    topk_ids = tl.zeros_like(offs_k)
    topk_weights = tl.zeros([BLOCK_K], tl.float32)
    for k in tl.static_range(TOP_K):
        is_max = choice_scores == tl.max(choice_scores)
        best = tl.min(tl.where(is_max, experts, NUM_GROUPS * GROUP_SIZE))
        is_best = mask & (experts == best)
        topk_ids = tl.where(offs_k == k, best, topk_ids)
        topk_weights = tl.where(offs_k == k, tl.sum(tl.where(is_best, scores, 0)), topk_weights)
        choice_scores = tl.where(is_best, -float("inf"), choice_scores)
    if RENORMALIZE:
        topk_weights /= tl.sum(topk_weights) + 1e-20
    if scales_ptr is not None:
        topk_weights *= tl.load(scales_ptr + topk_ids)
    tl.store(topk_ids_ptr + token * TOP_K + offs_k, topk_ids, mask=offs_k < TOP_K)
    tl.store(topk_weights_ptr + token * TOP_K + offs_k, topk_weights * SCALE, mask=offs_k < TOP_K)
