"""Sampling by the Gumbel-max trick, with top-k, top-p and min-p by rejection and no sort.

One kernel summarizes blocks of the logits in parallel, and a second chooses each row's token. That
one reads only the groups of logits whose maximum says that they can hold an allowed token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import LOGIT_GROUP, Batch, Slots
from appliance.protocol.plan import cdiv

_BLOCK_V = 4096
_GROUP = tl.constexpr(LOGIT_GROUP)
_NUM_BISECTIONS = tl.constexpr(10)


def sample(logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = cdiv(vocab_size, _BLOCK_V)
    block_stats = logits.new_empty(num_rows, 4, num_blocks)
    group_stats = logits.new_empty(num_rows, 2, num_blocks * _BLOCK_V // LOGIT_GROUP)
    tokens = torch.empty(num_rows, dtype=torch.int32, device=logits.device)
    # Both kernels begin with these. They are positional, since keywords would slow each step.
    common_arguments = (
        logits,
        block_stats,
        group_stats,
        batch.slots,
        batch.ends,
        slots.temperature,
        slots.seed_low,
        slots.seed_high,
        logits.stride(0),
        vocab_size,
        num_blocks,
        _BLOCK_V,
    )
    _sample_blocks_kernel[(num_blocks, num_rows)](*common_arguments, num_warps=8)
    _sample_token_kernel[(num_rows,)](
        *common_arguments,
        slots.top_k,
        slots.top_p,
        slots.min_p,
        slots.filled,
        slots.tokens,
        tokens,
        slots.tokens.stride(0),
        NUM_BLOCKS_PADDED=next_power_of_2(num_blocks),
        num_warps=16,
    )
    return tokens


@triton.jit
def _sample_blocks_kernel(
    logits_ptr,
    block_stats_ptr,
    group_stats_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    temperature_ptr,
    seed_low_ptr,
    seed_high_ptr,
    stride_logits,
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Computes the statistics of a block of BLOCK_V logits, each divided by the temperature.

    Grid: (NUM_BLOCKS, rows)

    logits:                           [rows, VOCAB_SIZE]
    block_stats:                      [rows, 4, NUM_BLOCKS], written: the maximum; the sum of
                                      exp(logit - maximum); the best logit plus noise; its token id.
                                      A greedy row has no noise, and only the last two.
    group_stats:                      [rows, 2, groups]: each group's maximum, written unless the
                                      row is greedy; and room for the second kernel.
    row_slots, seq_lens:              [rows]
    temperature, seed_low, seed_high: [slots]
    """
    block = tl.program_id(0)
    row = tl.program_id(1)
    slot = tl.load(row_slots_ptr + row)
    temperature = tl.load(temperature_ptr + slot)
    ids = block * BLOCK_V + tl.arange(0, BLOCK_V)
    row_ptr = logits_ptr + row.to(tl.int64) * stride_logits
    scores = _load_scaled_logits(row_ptr, ids, temperature, VOCAB_SIZE)
    stats_ptr = block_stats_ptr + row * 4 * NUM_BLOCKS + block
    if temperature > 0:
        BLOCK_G: tl.constexpr = BLOCK_V // _GROUP
        group_maxes = tl.max(scores.reshape(BLOCK_G, _GROUP), axis=1)
        groups = (row * 2 * NUM_BLOCKS + block) * BLOCK_G + tl.arange(0, BLOCK_G)
        tl.store(group_stats_ptr + groups, group_maxes)
        block_max = tl.maximum(tl.max(group_maxes), -1e38)
        tl.store(stats_ptr, block_max)
        tl.store(stats_ptr + NUM_BLOCKS, tl.sum(tl.exp(scores - block_max)))
        seed_low = tl.load(seed_low_ptr + slot)
        seed_high = tl.load(seed_high_ptr + slot)
        position = tl.load(seq_lens_ptr + row)
        scores += _gumbel_noise(seed_low, seed_high, position, ids)
    best_score, best_index = tl.max(scores, axis=0, return_indices=True)
    tl.store(stats_ptr + 2 * NUM_BLOCKS, best_score)
    tl.store(stats_ptr + 3 * NUM_BLOCKS, (block * BLOCK_V + best_index).to(tl.float32))


@triton.jit(do_not_specialize=["stride_slot_tokens"])
def _sample_token_kernel(
    logits_ptr,
    block_stats_ptr,
    group_stats_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    temperature_ptr,
    seed_low_ptr,
    seed_high_ptr,
    stride_logits,
    VOCAB_SIZE: tl.constexpr,
    NUM_BLOCKS: tl.constexpr,
    BLOCK_V: tl.constexpr,
    top_k_ptr,
    top_p_ptr,
    min_p_ptr,
    num_filled_ptr,
    slot_tokens_ptr,
    out_ptr,
    stride_slot_tokens,
    NUM_BLOCKS_PADDED: tl.constexpr,
):
    """Chooses each row's token: the best logit plus noise that top-k, top-p and min-p allow.

    Grid: (rows,)

    top_k, top_p, min_p: [slots]
    num_filled:          [slots]. The token is stored in `slot_tokens` only beyond these.
    slot_tokens:         [slots, max length + 1]
    out:                 [rows], written. It is NO_TOKEN (-1) if the best logit is not finite.

    The other tensors are those of `_sample_blocks_kernel`.
    """
    row = tl.program_id(0)
    slot = tl.load(row_slots_ptr + row)
    position = tl.load(seq_lens_ptr + row)
    row_ptr = logits_ptr + row.to(tl.int64) * stride_logits
    stats_ptr = block_stats_ptr + row * 4 * NUM_BLOCKS
    offs_b = tl.arange(0, NUM_BLOCKS_PADDED)
    mask_b = offs_b < NUM_BLOCKS
    block_scores = tl.load(stats_ptr + 2 * NUM_BLOCKS + offs_b, mask=mask_b, other=-float("inf"))
    best_score, best_block = tl.max(block_scores, axis=0, return_indices=True)
    token = tl.load(stats_ptr + 3 * NUM_BLOCKS + best_block).to(tl.int32)
    is_finite = tl.abs(best_score) < float("inf")

    temperature = tl.load(temperature_ptr + slot)
    top_k = tl.load(top_k_ptr + slot)
    top_p = tl.load(top_p_ptr + slot)
    min_p = tl.load(min_p_ptr + slot)
    needs_check = is_finite & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    if needs_check:
        block_maxes = tl.load(stats_ptr + offs_b, mask=mask_b, other=-1e38)
        block_sums = tl.load(stats_ptr + NUM_BLOCKS + offs_b, mask=mask_b, other=0)
        row_max = tl.max(block_maxes)
        total_mass = tl.sum(block_sums * tl.exp(block_maxes - row_max))
        limits = top_k, top_p, min_p, row_max, total_mass
        noise_key = tl.load(seed_low_ptr + slot), tl.load(seed_high_ptr + slot), position
        NUM_GROUPS: tl.constexpr = NUM_BLOCKS * BLOCK_V // _GROUP
        group_maxes_ptr = group_stats_ptr + row * 2 * NUM_GROUPS
        offs_g = tl.arange(0, NUM_BLOCKS_PADDED * BLOCK_V // _GROUP)
        group_maxes = tl.load(
            group_maxes_ptr + offs_g, mask=offs_g < NUM_GROUPS, other=-float("inf")
        )
        # Each pass counts and weighs the tokens that are likelier than the candidate, which tells
        # whether it is allowed. If it is not, the best of those is the next candidate.
        while needs_check:
            threshold = _load_scaled_logits(row_ptr, token, temperature, VOCAB_SIZE)
            is_rejected = _groups_exclude(group_maxes, threshold, limits)
            if is_rejected:
                threshold = _raise_threshold(group_maxes, threshold, limits)
            groups_ptr = group_maxes_ptr + NUM_GROUPS
            num_groups = _list_groups(groups_ptr, offs_g, group_maxes > threshold)
            num_likelier, mass, next_token = _scan_likelier(
                row_ptr, groups_ptr, num_groups, threshold, temperature, row_max, noise_key,
                VOCAB_SIZE, BLOCK_V,
            )  # fmt: skip
            is_rejected |= _is_excluded(threshold, num_likelier, mass, limits)
            needs_check = is_rejected & (num_likelier > 0)
            token = tl.where(needs_check, next_token, token)

    tl.store(out_ptr + row, tl.where(is_finite, token, -1))
    is_new_position = position >= tl.load(num_filled_ptr + slot)
    token_ptr = slot_tokens_ptr + slot * stride_slot_tokens + position
    tl.store(token_ptr, tl.where(is_finite, token, 0), mask=is_new_position)


@triton.jit
def _is_excluded(logit, num_likelier, likelier_mass, limits):
    """Whether top-k, top-p or min-p excludes a token. Masses are over the likeliest token's."""
    top_k, top_p, min_p, row_max, total_mass = limits
    is_excluded = (top_k > 0) & (num_likelier >= top_k)
    is_excluded |= (top_p < 1) & (likelier_mass >= top_p * total_mass)
    return (is_excluded | (tl.exp(logit - row_max) < min_p)) & (num_likelier > 0)


@triton.jit
def _groups_exclude(group_maxes, logit, limits):
    """Whether the groups' maxima alone are enough to exclude a logit."""
    _, _, _, row_max, _ = limits
    is_likelier = group_maxes > logit
    mass = tl.sum(tl.where(is_likelier, tl.exp(group_maxes - row_max), 0))
    return _is_excluded(logit, tl.sum(is_likelier.to(tl.int32)), mass, limits)


@triton.jit
def _raise_threshold(group_maxes, excluded, limits):
    """Returns about the largest logit that the groups' maxima exclude, given one that they do."""
    _, _, _, allowed, _ = limits
    for _step in range(_NUM_BISECTIONS):
        middle = 0.5 * excluded + 0.5 * allowed
        is_excluded = _groups_exclude(group_maxes, middle, limits)
        excluded = tl.where(is_excluded, middle, excluded)
        allowed = tl.where(is_excluded, allowed, middle)
    return excluded


@triton.jit
def _list_groups(groups_ptr, offs_g, is_wanted):
    """Writes the wanted groups' numbers side by side, and returns how many there are."""
    places = tl.cumsum(is_wanted.to(tl.int32), axis=0)
    tl.debug_barrier()  # Other threads may still be reading the last list.
    tl.store(groups_ptr + places - 1, offs_g.to(tl.float32), mask=is_wanted)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def _scan_likelier(
    row_ptr, groups_ptr, num_groups, threshold, temperature, row_max, noise_key,
    VOCAB_SIZE: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Returns the number and the mass of the logits above a threshold, and the best with noise."""
    BLOCK_G: tl.constexpr = BLOCK_V // _GROUP
    seed_low, seed_high, position = noise_key
    counts = tl.zeros([BLOCK_G, _GROUP], tl.int32)
    masses = tl.zeros([BLOCK_G, _GROUP], tl.float32)
    best_scores = tl.full([BLOCK_G, _GROUP], -float("inf"), tl.float32)
    best_ids = tl.zeros_like(counts)
    for start in range(0, num_groups, BLOCK_G):
        places = start + tl.arange(0, BLOCK_G)[:, None]
        groups = tl.load(groups_ptr + places, mask=places < num_groups, other=VOCAB_SIZE)
        ids = groups.to(tl.int32) * _GROUP + tl.arange(0, _GROUP)[None, :]
        logits = _load_scaled_logits(row_ptr, ids, temperature, VOCAB_SIZE)
        is_likelier = logits > threshold
        counts += is_likelier.to(tl.int32)
        masses += tl.where(is_likelier, tl.exp(logits - row_max), 0)
        scores = logits + _gumbel_noise(seed_low, seed_high, position, ids)
        is_better = is_likelier & (scores > best_scores)
        best_scores = tl.where(is_better, scores, best_scores)
        best_ids = tl.where(is_better, ids, best_ids)
    best_id = tl.min(tl.where(best_scores == tl.max(best_scores), best_ids, VOCAB_SIZE))
    return tl.sum(counts), tl.sum(masses), best_id


@triton.jit
def _load_scaled_logits(row_ptr, ids, temperature, VOCAB_SIZE: tl.constexpr):
    """Returns the logits over the temperature, or over 1 if it is 0. A NaN becomes -inf."""
    logits = tl.load(row_ptr + ids, mask=ids < VOCAB_SIZE, other=-float("inf"))
    is_number = logits == logits
    logits = tl.where(is_number, logits, -float("inf"))
    return logits / tl.where(temperature > 0, temperature, 1.0)


@triton.jit
def _gumbel_noise(seed_low, seed_high, position, ids):
    """Returns noise that is a hash of (seed, position, token id), as the reference's is."""
    inner_key = _murmur_mix(_murmur_mix((position + 1).to(tl.uint32)) ^ seed_low.to(tl.uint32))
    outer_key = _murmur_mix(inner_key ^ seed_high.to(tl.uint32))
    bits = _murmur_mix(_murmur_mix(ids.to(tl.uint32) ^ inner_key) ^ outer_key)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # This is -log1p(-u), by its series where 1 - u would lose the digits of a small u.
    exponential = tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u))
    return -tl.log(exponential)


@triton.jit
def _murmur_mix(x):
    """Returns MurmurHash3's finalizer of 32-bit words."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
