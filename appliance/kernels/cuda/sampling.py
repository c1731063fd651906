"""Sampling by the Gumbel-max trick, with top-k, top-p and min-p by rejection and no sort.

One kernel summarizes blocks of the logits in parallel, and a second chooses each row's token.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Batch, Slots
from appliance.protocol.plan import cdiv

_BLOCK_V = 4096


def sample(logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = cdiv(vocab_size, _BLOCK_V)
    block_stats = logits.new_empty(num_rows, 4, num_blocks)
    tokens = torch.empty(num_rows, dtype=torch.int32, device=logits.device)
    # Both kernels begin with these. They are positional, since keywords would slow each step.
    common_arguments = (
        logits,
        block_stats,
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
        block_max = tl.maximum(tl.max(scores), -1e38)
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
        seed_low = tl.load(seed_low_ptr + slot)
        seed_high = tl.load(seed_high_ptr + slot)
        # Each pass counts and weighs the tokens that are likelier than the candidate, which tells
        # whether it is allowed. If it is not, the best of those is the next candidate.
        while needs_check:
            token_logit = _load_scaled_logits(row_ptr, token, temperature, VOCAB_SIZE)
            counts = tl.zeros([BLOCK_V], tl.int32)
            masses = tl.zeros([BLOCK_V], tl.float32)
            next_scores = tl.full([BLOCK_V], -float("inf"), tl.float32)
            next_ids = tl.zeros_like(counts)
            for block in range(NUM_BLOCKS):
                block_max = tl.load(stats_ptr + block)
                if block_max > token_logit:
                    ids = block * BLOCK_V + tl.arange(0, BLOCK_V)
                    logits = _load_scaled_logits(row_ptr, ids, temperature, VOCAB_SIZE)
                    is_likelier = logits > token_logit
                    counts += is_likelier.to(tl.int32)
                    masses += tl.where(is_likelier, tl.exp(logits - row_max), 0)
                    scores = logits + _gumbel_noise(seed_low, seed_high, position, ids)
                    is_better = is_likelier & (scores > next_scores)
                    next_scores = tl.where(is_better, scores, next_scores)
                    next_ids = tl.where(is_better, ids, next_ids)
            num_likelier = tl.sum(counts)
            is_rejected = (top_k > 0) & (num_likelier >= top_k)
            is_rejected |= (top_p < 1) & (tl.sum(masses) >= top_p * total_mass)
            is_rejected |= tl.exp(token_logit - row_max) < min_p
            needs_check = is_rejected & (num_likelier > 0)
            next_token = tl.min(tl.where(next_scores == tl.max(next_scores), next_ids, VOCAB_SIZE))
            token = tl.where(needs_check, next_token, token)

    tl.store(out_ptr + row, tl.where(is_finite, token, -1))
    is_new_position = position >= tl.load(num_filled_ptr + slot)
    token_ptr = slot_tokens_ptr + slot * stride_slot_tokens + position
    tl.store(token_ptr, tl.where(is_finite, token, 0), mask=is_new_position)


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
