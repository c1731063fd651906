"""Attention to the selected blocks of tokens, and to the block that is not yet whole."""

import triton
import triton.language as tl

from appliance.kernels.cuda.indexed.tokens import find_sequence, locate


@triton.jit(do_not_specialize=["first_token"])
def sparse_attention_kernel(
    tokens,
    queries_ptr,
    keys_ptr,
    values_ptr,
    selected_ptr,
    out_ptr,
    first_token,
    SCALE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Attends for the heads that share one KV head, with an online softmax.

    Grid: (tokens from `first_token` on, KV heads)
    """
    token = first_token + tl.program_id(0).to(tl.int64)
    table, length = find_sequence(tokens, token)
    if length == 0:
        return
    group_size: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    offs_h = tl.arange(0, BLOCK_H)[:, None]
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    head_offsets = (token * NUM_HEADS + tl.program_id(1) * group_size + offs_h) * HEAD_DIM + offs_d
    head_mask = (offs_h < group_size) & (offs_d < HEAD_DIM)
    queries = tl.load(queries_ptr + head_offsets, mask=head_mask, other=0)

    num_whole = length // tokens.BLOCK_SIZE
    num_selected = tl.minimum(num_whole, tokens.NUM_BLOCKS)
    num_seen = num_selected * tokens.BLOCK_SIZE + length % tokens.BLOCK_SIZE
    selected_ptr += tl.program_id(0).to(tl.int64) * tokens.NUM_BLOCKS
    highest = tl.full([BLOCK_H], float("-inf"), tl.float32)
    total = tl.zeros([BLOCK_H], tl.float32)
    out = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
    for start in range(0, num_seen, BLOCK_N):
        offs_n = start + tl.arange(0, BLOCK_N)
        mask_n = offs_n < num_seen
        entries = offs_n // tokens.BLOCK_SIZE
        is_listed = (entries < num_selected) & (num_selected < num_whole)
        listed = tl.load(selected_ptr + entries, mask=is_listed, other=0)
        blocks = tl.where(is_listed, listed, entries + num_whole - num_selected)
        locations = locate(table, blocks * tokens.BLOCK_SIZE + offs_n % tokens.BLOCK_SIZE, mask_n)
        offsets = (locations[:, None] * NUM_KV_HEADS + tl.program_id(1)) * HEAD_DIM + offs_d
        mask = mask_n[:, None] & (offs_d < HEAD_DIM)
        keys = tl.load(keys_ptr + offsets, mask=mask, other=0.0).to(queries.dtype)
        values = tl.load(values_ptr + offsets, mask=mask, other=0.0).to(queries.dtype)
        scores = tl.where(mask_n[None, :], tl.dot(queries, tl.trans(keys)) * SCALE, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        rescale = tl.exp(highest - new_highest)
        probs = tl.exp(scores - new_highest[:, None])
        total = total * rescale + tl.sum(probs, 1)
        out = tl.dot(probs.to(values.dtype), values, out * rescale[:, None])
        highest = new_highest
    tl.store(out_ptr + head_offsets, out / total[:, None], mask=head_mask)
