"""Selects the blocks that each token attends to. A token that may see all of them is skipped."""

import triton
import triton.language as tl

from appliance.kernels.cuda.indexed.tokens import find_sequence, locate

_SCORE_BITS = tl.constexpr(31)
_TOP_BIT = tl.constexpr(1 << 30)


@triton.jit(do_not_specialize=["first_token", "stride_scores"])
def score_blocks_kernel(
    tokens,
    queries_ptr,
    keys_ptr,
    scores_ptr,
    first_token,
    stride_scores,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Scores a token's whole blocks: the sum over the heads of relu(query * key).

    Grid: (tokens from `first_token` on, any)
    """
    token = first_token + tl.program_id(0).to(tl.int64)
    table, length = find_sequence(tokens, token)
    num_whole = length // tokens.BLOCK_SIZE
    if num_whole <= tokens.NUM_BLOCKS:
        return
    offs_h = tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    query_ptrs = queries_ptr + (token * NUM_HEADS + offs_h) * HEAD_DIM + offs_d
    queries = tl.load(query_ptrs, mask=(offs_h < NUM_HEADS) & (offs_d < HEAD_DIM), other=0)
    scores_ptr += tl.program_id(0).to(tl.int64) * stride_scores
    for start in range(tl.program_id(1) * BLOCK_N, num_whole, tl.num_programs(1) * BLOCK_N):
        blocks = start + tl.arange(0, BLOCK_N)
        mask = blocks < num_whole
        locations = locate(table, (blocks + 1) * tokens.BLOCK_SIZE - 1, mask)
        key_ptrs = keys_ptr + locations[:, None] * HEAD_DIM + offs_d
        keys = tl.load(key_ptrs, mask=mask[:, None] & (offs_d < HEAD_DIM), other=0)
        products = tl.dot(queries, tl.trans(keys))
        tl.store(scores_ptr + blocks, tl.sum(tl.where(products > 0, products, 0), 0), mask=mask)


@triton.jit(do_not_specialize=["first_token", "stride_scores"])
def select_blocks_kernel(
    tokens, scores_ptr, selected_ptr, first_token, stride_scores, BLOCK_N: tl.constexpr
):
    """Lists a token's best blocks in their order. Of equal ones, the first are taken.

    No score is negative, so they compare as their bits do, and the lowest that is taken can be
    found bit by bit.

    Grid: (tokens from `first_token` on)
    """
    _table, length = find_sequence(tokens, first_token + tl.program_id(0))
    num_whole = length // tokens.BLOCK_SIZE
    if num_whole <= tokens.NUM_BLOCKS:
        return
    scores_ptr += tl.program_id(0).to(tl.int64) * stride_scores
    lowest = 0
    bit = tl.full([], _TOP_BIT, tl.int32)
    for _ in range(_SCORE_BITS):
        trial = lowest | bit
        bit >>= 1
        is_enough = _count_above(scores_ptr, num_whole, trial - 1, BLOCK_N) >= tokens.NUM_BLOCKS
        lowest = tl.where(is_enough, trial, lowest)

    num_ties_left = tokens.NUM_BLOCKS - _count_above(scores_ptr, num_whole, lowest, BLOCK_N)
    selected_ptr += tl.program_id(0).to(tl.int64) * tokens.NUM_BLOCKS
    num_taken = 0
    for start in range(0, num_whole, BLOCK_N):
        blocks = start + tl.arange(0, BLOCK_N)
        bits = _load_bits(scores_ptr, blocks, num_whole)
        ties = (bits == lowest).to(tl.int32)
        is_taken = (bits > lowest) | ((ties > 0) & (tl.cumsum(ties, 0) <= num_ties_left))
        taken = is_taken.to(tl.int32)
        tl.store(selected_ptr + num_taken + tl.cumsum(taken, 0) - 1, blocks, mask=is_taken)
        num_ties_left -= tl.sum(ties)
        num_taken += tl.sum(taken)


@triton.jit
def _count_above(scores_ptr, num_scores, bound, BLOCK_N: tl.constexpr):
    counts = tl.zeros([BLOCK_N], tl.int32)
    for start in range(0, num_scores, BLOCK_N):
        bits = _load_bits(scores_ptr, start + tl.arange(0, BLOCK_N), num_scores)
        counts += (bits > bound).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _load_bits(scores_ptr, blocks, num_scores):
    scores = tl.load(scores_ptr + blocks, mask=blocks < num_scores, other=-1.0)
    return scores.to(tl.int32, bitcast=True)
