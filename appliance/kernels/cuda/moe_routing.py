"""The choice among experts, in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import MoESpec
from appliance.kernels.cuda.pdl import is_chained, start_next, wait


def select_experts(
    logits: Tensor, correction: Tensor | None, spec: MoESpec
) -> tuple[Tensor, Tensor]:
    shape, padded = (len(logits), spec.top_k), triton.next_power_of_2
    chosen, shares = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape)
    groups = spec.num_groups if spec.top_k_groups < spec.num_groups else 1
    _route[(len(logits),)](
        logits, correction, chosen, shares, spec.routed_scale,
        spec.has_correction_bias, spec.renormalize,
        groups, padded(groups), spec.top_k_groups, spec.num_experts // groups,
        padded(spec.num_experts // groups), spec.top_k, padded(spec.top_k),
        num_warps=1, launch_pdl=is_chained(),
    )  # fmt: skip
    return chosen, shares


@triton.jit
def _route(
    logits, correction, chosen, shares, SCALE: tl.constexpr, IS_CORRECTED: tl.constexpr,
    NORMALIZES: tl.constexpr, GROUPS: tl.constexpr, GROUP_BLOCK: tl.constexpr, KEPT: tl.constexpr,
    SIZE: tl.constexpr, SIZE_BLOCK: tl.constexpr, CHOSEN: tl.constexpr, CHOSEN_BLOCK: tl.constexpr,
):  # fmt: skip
    """Even a token of NaNs gets distinct experts that exist."""
    token, group, member = tl.program_id(0), tl.arange(0, GROUP_BLOCK), tl.arange(0, SIZE_BLOCK)
    expert, real = group[:, None] * SIZE + member, (group[:, None] < GROUPS) & (member < SIZE)
    start_next()
    wait()
    given = tl.load(logits + token * GROUPS * SIZE + expert, mask=real, other=-float("inf"))
    if IS_CORRECTED:
        scores = tl.sigmoid(given)
    else:
        scores = tl.exp(given - tl.max(given))
        scores /= tl.sum(scores)
    merits = scores
    if correction is not None:
        merits += tl.load(correction + expert, mask=real, other=0)
    merits = tl.where(real, tl.where(merits > -1e30, merits, -1e30), -float("inf"))
    if GROUPS > 1:
        best, index = tl.max(merits, axis=1, return_indices=True)
        if IS_CORRECTED:
            best += tl.max(tl.where(member == index[:, None], -float("inf"), merits), axis=1)
        is_ahead = (best > best[:, None]) | ((best == best[:, None]) & (group < group[:, None]))
        is_kept = tl.sum(is_ahead.to(tl.int32), axis=1) < KEPT
        merits = tl.where(is_kept[:, None], merits, tl.minimum(merits, -2e30))

    rank = tl.arange(0, CHOSEN_BLOCK)
    winners, parts = tl.zeros_like(rank), tl.zeros([CHOSEN_BLOCK], tl.float32)
    for turn in tl.static_range(CHOSEN):
        winner = tl.min(tl.where(merits == tl.max(merits), expert, GROUPS * SIZE))
        is_winner = real & (expert == winner)
        winners = tl.where(rank == turn, winner, winners)
        parts = tl.where(rank == turn, tl.sum(tl.where(is_winner, scores, 0)), parts)
        merits = tl.where(is_winner, -float("inf"), merits)
    if NORMALIZES:
        parts /= tl.sum(parts) + 1e-20
    tl.store(chosen + token * CHOSEN + rank, winners, mask=rank < CHOSEN)
    tl.store(shares + token * CHOSEN + rank, parts * SCALE, mask=rank < CHOSEN)
