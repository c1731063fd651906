"""Merges the parts of a prefill's attention whose KV was split."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import Batch

MAX_SPLITS = 16


class PrefillParts(NamedTuple):
    """Each split's attention. A tile's queries go by token, then head, and end at its last."""

    tiles: Tensor  # [tiles, 3], as in `paged_attention_kernel`.
    values: Tensor  # [tiles, kv_heads, splits, queries, head_dim] in float32
    lse: Tensor  # [tiles, kv_heads, splits, queries]: in base 2, and -inf where a split is empty.


def merge_prefill_parts(parts: PrefillParts, batch: Batch) -> None:
    num_tiles, num_kv_heads, num_splits, num_queries, head_dim = parts.values.shape
    group_size = batch.attended.shape[1] // num_kv_heads
    block_q = 8
    _merge_prefill_kernel[(num_queries // block_q, num_kv_heads, num_tiles)](
        parts.values,
        parts.lse,
        parts.tiles,
        batch.last,
        batch.attended,
        num_splits,
        GROUP_SIZE=group_size,
        HEAD_DIM=head_dim,
        NUM_QUERIES=num_queries,
        BLOCK_H=next_power_of_2(group_size),
        BLOCK_Q=block_q,
        launch_pdl=supports_pdl(),
    )


@triton.jit(do_not_specialize=["num_splits"])
def _merge_prefill_kernel(
    values_ptr,
    lse_ptr,
    tiles_ptr,
    last_token_ptr,
    out_ptr,
    num_splits,
    GROUP_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_QUERIES: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_Q: tl.constexpr,
):
    """Sums the splits of some queries, weighted by their log-sum-exp.

    Grid: (blocks of BLOCK_Q queries, KV heads, tiles)

    last_token: [rows]
    out:        [tokens, heads, HEAD_DIM]
    """
    kv_head = tl.program_id(1)
    tile = tl.program_id(2)
    offs_q = tl.program_id(0) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    offs_d = tl.arange(0, HEAD_DIM)[None, :]
    pdl_launch_dependents()
    last_token = tl.load(last_token_ptr + tl.load(tiles_ptr + 3 * tile))
    last_token -= tl.load(tiles_ptr + 3 * tile + 1)
    tokens_before_last = (NUM_QUERIES - 1 - offs_q) // BLOCK_H
    head_in_group = offs_q % BLOCK_H
    mask = (tokens_before_last < tl.load(tiles_ptr + 3 * tile + 2)) & (head_in_group < GROUP_SIZE)
    first_rows = (tile * tl.num_programs(1) + kv_head) * num_splits * NUM_QUERIES + offs_q
    max_lse = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    acc = tl.zeros([BLOCK_Q, HEAD_DIM], tl.float32)
    pdl_wait()
    for split in range(num_splits):
        rows = first_rows + split * NUM_QUERIES
        lse = tl.load(lse_ptr + rows, mask=mask, other=-float("inf"))
        is_written = (lse != -float("inf"))[:, None]
        values = tl.load(values_ptr + rows[:, None] * HEAD_DIM + offs_d, mask=is_written, other=0)
        new_max = tl.maximum(max_lse, lse)
        alpha = tl.exp2(max_lse - new_max)
        weights = tl.exp2(lse - new_max)
        acc = acc * alpha[:, None] + values * weights[:, None]
        total = total * alpha + weights
        max_lse = new_max
    out_rows = ((last_token - tokens_before_last) * tl.num_programs(1) + kv_head) * GROUP_SIZE
    out_ptrs = out_ptr + (out_rows + head_in_group)[:, None] * HEAD_DIM + offs_d
    tl.store(out_ptrs, acc / tl.where(mask, total, 1)[:, None], mask=mask[:, None])
