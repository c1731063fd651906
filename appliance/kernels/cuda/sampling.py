"""Sampling with no sort: `_scan` reads the logits in parallel, and `_pick` decides."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.interface import Batch, Slots

_BLOCK = 4096


def sample(logits: Tensor, slots: Slots, batch: Batch) -> Tensor:
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, _BLOCK)
    summaries = logits.new_empty(rows, 4, blocks)  # Peak, sum of weights, best draw, its index.
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    shared = (
        logits, summaries, batch.slots, batch.ends, slots.temperature, slots.seed_low,
        slots.seed_high, logits.stride(0), vocab, blocks, _BLOCK,
    )  # fmt: skip
    _scan[(blocks, rows)](*shared, num_warps=8)
    _pick[(rows,)](
        *shared, slots.top_k, slots.top_p, slots.min_p, slots.filled, slots.tokens, tokens,
        slots.tokens.stride(0), triton.next_power_of_2(blocks), num_warps=16,
    )  # fmt: skip
    return tokens


@triton.jit
def _scan(
    logits, summaries, slots, ends, temperatures, seed_low, seed_high, stride,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    block, row = tl.program_id(0), tl.program_id(1)
    slot = tl.load(slots + row)
    temperature = tl.load(temperatures + slot)
    ids = block * BLOCK + tl.arange(0, BLOCK)
    noisy = _scaled(logits + row.to(tl.int64) * stride, ids, temperature, VOCAB)
    summary = summaries + row * 4 * BLOCKS + block
    if temperature > 0:
        peak = tl.maximum(tl.max(noisy), -1e38)
        tl.store(summary, peak)
        tl.store(summary + BLOCKS, tl.sum(tl.exp(noisy - peak)))
        noisy += _gumbel(
            tl.load(seed_low + slot), tl.load(seed_high + slot), tl.load(ends + row), ids
        )
    best, index = tl.max(noisy, axis=0, return_indices=True)
    tl.store(summary + 2 * BLOCKS, best)
    tl.store(summary + 3 * BLOCKS, (block * BLOCK + index).to(tl.float32))


@triton.jit(do_not_specialize=["token_stride"])
def _pick(
    logits, summaries, slots, ends, temperatures, seed_low, seed_high, stride,
    VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr,
    top_ks, top_ps, min_ps, filled, history, out, token_stride, PADDED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0)
    slot, end = tl.load(slots + row), tl.load(ends + row)
    logits += row.to(tl.int64) * stride
    summary, block = summaries + row * 4 * BLOCKS, tl.arange(0, PADDED)
    draws = tl.load(summary + 2 * BLOCKS + block, mask=block < BLOCKS, other=-float("inf"))
    best, winner = tl.max(draws, axis=0, return_indices=True)
    token = tl.load(summary + 3 * BLOCKS + winner).to(tl.int32)
    finite = tl.abs(best) < float("inf")

    temperature = tl.load(temperatures + slot)
    top_k, top_p, min_p = tl.load(top_ks + slot), tl.load(top_ps + slot), tl.load(min_ps + slot)
    undecided = finite & (temperature > 0) & ((top_k > 0) | (top_p < 1) | (min_p > 0))
    if undecided:
        peaks = tl.load(summary + block, mask=block < BLOCKS, other=-1e38)
        sums = tl.load(summary + BLOCKS + block, mask=block < BLOCKS, other=0)
        peak = tl.max(peaks)
        total = tl.sum(sums * tl.exp(peaks - peak))
        low, high = tl.load(seed_low + slot), tl.load(seed_high + slot)
        # While the draw is not allowed, take the best draw among the likelier tokens.
        while undecided:
            level = _scaled(logits, token, temperature, VOCAB)
            counts, masses = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
            rivals, rival_ids = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros_like(counts)
            for index in range(BLOCKS):
                if tl.load(summary + index) > level:
                    ids = index * BLOCK + tl.arange(0, BLOCK)
                    scaled = _scaled(logits, ids, temperature, VOCAB)
                    likelier = scaled > level
                    counts += likelier.to(tl.int32)
                    masses += tl.where(likelier, tl.exp(scaled - peak), 0)
                    noisy = scaled + _gumbel(low, high, end, ids)
                    better = likelier & (noisy > rivals)
                    rivals = tl.where(better, noisy, rivals)
                    rival_ids = tl.where(better, ids, rival_ids)
            count = tl.sum(counts)
            outside = (top_k > 0) & (count >= top_k)
            outside |= (top_p < 1) & (tl.sum(masses) >= top_p * total)
            outside |= tl.exp(level - peak) < min_p
            undecided = outside & (count > 0)
            rival = tl.min(tl.where(rivals == tl.max(rivals), rival_ids, VOCAB))
            token = tl.where(undecided, rival, token)

    tl.store(out + row, tl.where(finite, token, -1))
    stored = end >= tl.load(filled + slot)
    tl.store(history + slot * token_stride + end, tl.where(finite, token, 0), mask=stored)


@triton.jit
def _scaled(logits, ids, temperature, VOCAB: tl.constexpr):
    value = tl.load(logits + ids, mask=ids < VOCAB, other=-float("inf"))
    return tl.where(value == value, value, -float("inf")) / tl.where(
        temperature > 0, temperature, 1.0
    )


@triton.jit
def _gumbel(seed_low, seed_high, position, ids):
    inner = _mix(_mix((position + 1).to(tl.uint32)) ^ seed_low.to(tl.uint32))
    outer = _mix(inner ^ seed_high.to(tl.uint32))
    bits = _mix(_mix(ids.to(tl.uint32) ^ inner) ^ outer)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))  # -log1p(-u)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)
