"""The Triton kernels of paged attention: FlashAttention over pages, and the merge of split KV.

Lengths and page tables are read on the device, so a CUDA graph can hold the launches.
`triton_attention.py` chooses their tiles and their order.
"""

import triton
import triton.language as tl

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait


@triton.jit(do_not_specialize=["num_parts", "is_concurrent", "is_last", "stride_page_table"])
def paged_attention_kernel(
    q_ptr,
    k_cache_ptr,
    v_cache_ptr,
    sinks_ptr,
    page_table_ptr,
    row_slots_ptr,
    seq_lens_ptr,
    last_token_ptr,
    lookahead_ptr,
    tiles_ptr,
    num_decode_rows_ptr,
    prefix_rows_ptr,
    prefix_lens_ptr,
    out_ptr,
    lse_ptr,
    num_parts,
    is_concurrent,
    is_last,
    stride_page_table,
    sm_scale,
    MODE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    USE_INT64_OFFSETS: tl.constexpr,
):
    """Computes causal attention with an online softmax, over one split of a sequence's KV.

    A program takes BLOCK_T tokens and BLOCK_H of the GROUP_SIZE query heads that share a KV head.
    MODE says what the grid's last axis counts:

    "decode":        rows of one token. A row skips its shared prefix, if it has one.
    "prefill":       tiles of (row, the row's tokens after the tile, tokens).
    "shared_prefix": tiles of (start in `prefix_rows`, prefix length, rows), which attend to the
                     prefix alone, through the page table of their first row.

    With `is_concurrent`, the launch runs at the same time as the one before it. With `is_last`, no
    concurrent launch follows.

    Grid: (NUM_KV_HEADS * blocks of BLOCK_H heads, KV splits, rows or tiles)

    q:                               [tokens, heads, ROPE_DIM + V_DIM]. Only MLA has a ROPE_DIM.
    k_cache:                         [pages, PAGE_SIZE, NUM_KV_HEADS, ROPE_DIM + V_DIM]
    v_cache:                         the same, or for MLA None: a key's last V_DIM are its value.
    sinks:                           [heads], or None.
    page_table:                      [slots, max pages]
    row_slots, seq_lens, last_token: [rows]
    lookahead:                       [tokens], as in `Batch`, or None. Only "prefill" has it.
    tiles:                           [tiles, 3]
    num_decode_rows:                 [1], or None if the grid has no rows beyond those.
    prefix_rows, prefix_lens:        as in `SharedPrefixes`. Read only if parts outnumber splits.
    out:                             [tokens, heads, num_parts, V_DIM]. Shared prefixes come last.
    lse:                             [tokens, heads, num_parts]: the log-sum-exp in base 2, or None.
    """
    LOG2_E: tl.constexpr = 1.4426950408889634
    NUM_HEAD_BLOCKS: tl.constexpr = (GROUP_SIZE + BLOCK_H - 1) // BLOCK_H
    BLOCK_M: tl.constexpr = BLOCK_T * BLOCK_H
    kv_head = tl.program_id(0) // NUM_HEAD_BLOCKS
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    row_or_tile = tl.program_id(2)
    offs_m = tl.arange(0, BLOCK_M)
    head_in_group = tl.program_id(0) % NUM_HEAD_BLOCKS * BLOCK_H + offs_m % BLOCK_H
    offs_t = offs_m // BLOCK_H  # A prefill tile counts its tokens back from its last.
    mask_m = head_in_group < GROUP_SIZE
    if is_last:  # Otherwise a concurrent launch follows, which does not wait, and so starts later.
        pdl_launch_dependents()

    # Find the tokens that this program computes, and the range of the KV that they attend to.
    num_tokens = 1
    kv_start = 0
    part = split
    if MODE == "decode":
        row = row_or_tile
        tokens = row  # Decode rows come first in the batch, with a token each.
        kv_start, kv_end, mask_m = _decode_kv_range(
            row, mask_m, seq_lens_ptr, prefix_lens_ptr, num_decode_rows_ptr, num_parts, num_splits
        )
    elif MODE == "prefill":
        row, num_later_tokens, num_tokens = _load_tile(tiles_ptr, row_or_tile)
        mask_m &= offs_t < num_tokens
        kv_end = (tl.load(seq_lens_ptr + row) - num_later_tokens) * (num_tokens > 0).to(tl.int32)
        tokens = tl.load(last_token_ptr + row) - num_later_tokens - offs_t
    else:
        tile_start, kv_end, num_tokens = _load_tile(tiles_ptr, row_or_tile)
        mask_m &= offs_t < num_tokens
        tokens = tl.load(prefix_rows_ptr + tile_start + offs_t, mask=mask_m, other=0)
        part = num_parts - 1 - split
        row = tl.load(prefix_rows_ptr + tile_start)
    pages_ptr = page_table_ptr + tl.load(row_slots_ptr + row) * stride_page_table
    if WINDOW:  # Blocks begin at the same positions, whatever the tile.
        window_start = kv_end - num_tokens + 1 - WINDOW
        kv_start = tl.maximum(window_start, 0) // BLOCK_N * BLOCK_N
    lookahead = 0
    visible_end = kv_end
    if lookahead_ptr is not None:  # No token of a tile sees further than its last one does.
        lookahead = tl.load(lookahead_ptr + tokens, mask=mask_m, other=0)[:, None]
        visible_end += tl.load(lookahead_ptr + tl.max(tokens), mask=num_tokens > 0, other=0)
    split_len = tl.cdiv(visible_end - kv_start, num_splits * BLOCK_N) * BLOCK_N
    split_end = tl.minimum(visible_end, kv_start + (split + 1) * split_len)
    if is_concurrent == 0:  # Otherwise the launch before this one has waited for both.
        pdl_wait()
    pdl_launch_dependents()

    heads = kv_head * GROUP_SIZE + head_in_group
    offs_d = tl.arange(0, BLOCK_D)[None, :]
    q_rows = tokens * NUM_KV_HEADS * GROUP_SIZE + heads
    if ROPE_DIM:  # MLA's heads are so wide that a large step's offsets pass 32 bits.
        q_rows = q_rows.to(tl.int64)
    q_ptrs = q_ptr + q_rows[:, None] * (ROPE_DIM + V_DIM)
    q = tl.load(q_ptrs + ROPE_DIM + offs_d, mask=_mask_2d(mask_m, offs_d, V_DIM), other=0)
    if ROPE_DIM:
        offs_rope = tl.arange(0, ROPE_DIM)[None, :]
        q_rope = tl.load(q_ptrs + offs_rope, mask=mask_m[:, None], other=0)

    # The online softmax, in base 2: m_i is the largest score so far, and l_i the sum of weights.
    m_i, l_i = _initial_softmax_state(sinks_ptr, heads, mask_m, split, LOG2_E)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    qk_scale = (SOFTCAP if SOFTCAP > 0 else sm_scale) * LOG2_E
    for start_n in range(kv_start + split * split_len, split_end, BLOCK_N):
        positions = start_n + tl.arange(0, BLOCK_N)
        mask_n = positions < split_end
        if WINDOW:
            mask_n &= positions >= window_start
        kv_rows = _kv_locations(pages_ptr, positions, mask_n, PAGE_SIZE, USE_INT64_OFFSETS)
        offs_kv = ((kv_rows * NUM_KV_HEADS + kv_head) * (ROPE_DIM + V_DIM))[:, None]
        k, v = _load_kv(
            k_cache_ptr, v_cache_ptr, offs_kv, offs_d, mask_n, q.dtype, MODE, ROPE_DIM, V_DIM
        )
        qk = tl.dot(q, tl.trans(k))
        if ROPE_DIM:
            k_rope = tl.load(k_cache_ptr + offs_kv + offs_rope, mask=mask_n[:, None], other=0.0)
            qk = tl.dot(q_rope, tl.trans(k_rope.to(q.dtype)), qk)
        qk = _cap_scores(qk, sm_scale, SOFTCAP)
        qk = _mask_scores(qk, mask_n, positions, kv_end, offs_t, lookahead, MODE, WINDOW)
        m_new = tl.maximum(m_i, tl.max(qk, axis=1) * qk_scale)
        p = tl.exp2(qk * qk_scale - m_new[:, None])
        alpha = tl.exp2(m_i - m_new)
        l_i = l_i * alpha + tl.sum(p, axis=1)
        acc = tl.dot(p.to(v.dtype), v, acc * alpha[:, None])
        m_i = m_new

    l_i = tl.maximum(l_i, 0.5)  # This changes only a split with no keys, whose sum is 0.
    _store_part(out_ptr, lse_ptr, q_rows * num_parts + part, offs_d, mask_m, acc, m_i, l_i, V_DIM)
    _wait_in_one_program(split)


@triton.jit
def _decode_kv_range(
    row, mask_m, seq_lens_ptr, prefix_lens_ptr, num_decode_rows_ptr, num_parts, num_splits
):
    """Returns the start and end of a decode row's KV, and its queries' mask.

    A row past the decode rows gets an empty range, and stores nothing.
    """
    kv_end = tl.load(seq_lens_ptr + row)
    has_shared_prefixes = num_parts > num_splits
    kv_start = tl.load(prefix_lens_ptr + row, mask=has_shared_prefixes, other=0)
    if num_decode_rows_ptr is not None:
        is_decode = row < tl.load(num_decode_rows_ptr)
        mask_m &= is_decode
        kv_end *= is_decode.to(tl.int32)
        kv_start *= is_decode.to(tl.int32)
    return kv_start, kv_end, mask_m


@triton.jit
def _load_tile(tiles_ptr, tile):
    """Returns a tile's three numbers, whose meaning depends on the mode."""
    tile_ptr = tiles_ptr + 3 * tile
    return tl.load(tile_ptr), tl.load(tile_ptr + 1), tl.load(tile_ptr + 2)


@triton.jit
def _initial_softmax_state(sinks_ptr, heads, mask_m, split, LOG2_E: tl.constexpr):
    """Returns m_i and l_i before any key. The first split counts the attention sink."""
    m_i = tl.full(heads.shape, -1e30, tl.float32)
    l_i = tl.zeros(heads.shape, tl.float32)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + heads, mask=mask_m, other=0).to(tl.float32) * LOG2_E
        m_i = tl.where(split == 0, sinks, m_i)
        l_i = tl.where(split == 0, 1.0, l_i)
    return m_i, l_i


@triton.jit
def _kv_locations(
    pages_ptr, positions, mask_n, PAGE_SIZE: tl.constexpr, USE_INT64_OFFSETS: tl.constexpr
):
    """Returns where the KV of these positions lies in the cache, in tokens."""
    pages = tl.load(pages_ptr + positions // PAGE_SIZE, mask=mask_n, other=0)
    if USE_INT64_OFFSETS:  # Only where needed, since offsets of 32 bits take fewer registers.
        pages = pages.to(tl.int64)
    return pages * PAGE_SIZE + positions % PAGE_SIZE


@triton.jit
def _load_kv(
    k_cache_ptr,
    v_cache_ptr,
    offs_kv,
    offs_d,
    mask_n,
    DTYPE: tl.constexpr,
    MODE: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    V_DIM: tl.constexpr,
):
    """Returns a block's keys, without MLA's RoPE part, and its values: each [BLOCK_N, BLOCK_D]."""
    if MODE == "shared_prefix":  # A shared prefix is whole blocks.
        mask = _mask_2d(tl.full([1], value=True, dtype=tl.int1), offs_d, V_DIM)
    else:
        mask = _mask_2d(mask_n, offs_d, V_DIM)
    k = tl.load(k_cache_ptr + offs_kv + ROPE_DIM + offs_d, mask=mask, other=0.0).to(DTYPE)
    v = k
    if v_cache_ptr is not None:
        v = tl.load(v_cache_ptr + offs_kv + offs_d, mask=mask, other=0.0).to(DTYPE)
    return k, v


@triton.jit
def _cap_scores(qk, sm_scale, SOFTCAP: tl.constexpr):
    """Returns tanh(qk * sm_scale / SOFTCAP), by way of the sigmoid, or with no cap `qk`."""
    if SOFTCAP > 0:
        qk = 2 * tl.sigmoid(qk * (2 * sm_scale / SOFTCAP)) - 1
    return qk


@triton.jit
def _mask_scores(
    qk, mask_n, positions, kv_end, offs_t, lookahead, MODE: tl.constexpr, WINDOW: tl.constexpr
):
    """Returns the scores with -inf for each key that a query must not see."""
    if MODE == "decode":
        qk = tl.where(mask_n[None, :], qk, -float("inf"))
    elif MODE == "prefill":
        distance = (kv_end - offs_t)[:, None] - positions[None, :]  # 1 for a token's own key.
        is_visible = distance > -lookahead
        if WINDOW:
            is_visible &= distance <= WINDOW
        qk = tl.where(is_visible, qk, -float("inf"))
    return qk


@triton.jit
def _store_part(out_ptr, lse_ptr, out_rows, offs_d, mask_m, acc, m_i, l_i, V_DIM: tl.constexpr):
    """Stores the normalized output, and its log-sum-exp if it is to be merged."""
    out = acc / l_i[:, None]
    mask = _mask_2d(mask_m, offs_d, V_DIM)
    tl.store(out_ptr + out_rows[:, None] * V_DIM + offs_d, out, mask=mask)
    if lse_ptr is not None:
        tl.store(lse_ptr + out_rows, m_i + tl.log2(l_i), mask=mask_m)


@triton.jit
def _wait_in_one_program(split):
    """Makes a concurrent launch end after the one before it, so that the next waits for both."""
    # The sum is 1 only for the first heads and first split of the last row or tile.
    if tl.program_id(0) + split + tl.num_programs(2) - tl.program_id(2) == 1:
        pdl_wait()


@triton.jit
def _mask_2d(row_mask, offs_d, DIM: tl.constexpr):
    """Returns the mask of [rows, BLOCK_D]. A DIM that is a power of two needs none for columns."""
    mask = row_mask[:, None]
    if DIM & (DIM - 1):
        mask &= offs_d < DIM
    return mask


@triton.jit(do_not_specialize=["num_splits", "num_parts"])
def merge_attention_kernel(
    parts_ptr,
    lse_ptr,
    prefix_lens_ptr,
    num_decode_rows_ptr,
    out_ptr,
    num_splits,
    num_parts,
    V_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr,
):
    """Merges the parts of each decode row's attention, weighted by their log-sum-exp.

    A row's first `num_splits` parts cover its own KV. The rest count only if it shares a prefix.

    Grid: (blocks of BLOCK_H heads, rows)

    parts:           [rows, heads, num_parts, V_DIM]
    lse:             [rows, heads, num_parts]
    prefix_lens:     [rows]. Read only if parts outnumber splits.
    num_decode_rows: [1], or None if the grid has no rows beyond those.
    out:             [rows, heads, V_DIM]
    """
    row = tl.program_id(1)
    offs_p = tl.arange(0, BLOCK_P)[None, :]
    offs_d = tl.arange(0, BLOCK_D)
    first_out_row = (row * tl.num_programs(0) + tl.program_id(0)) * BLOCK_H
    out_rows = (first_out_row + tl.arange(0, BLOCK_H))[:, None]
    pdl_launch_dependents()
    shares_prefix = tl.load(prefix_lens_ptr + row, mask=num_parts > num_splits, other=0) > 0
    part_rows = out_rows * num_parts + offs_p
    mask_p = offs_p < tl.where(shares_prefix, num_parts, num_splits)
    mask_d = offs_d < V_DIM
    if num_decode_rows_ptr is not None:
        mask_d &= row < tl.load(num_decode_rows_ptr)
    pdl_wait()
    lse = tl.load(lse_ptr + part_rows, mask=mask_p, other=-float("inf"))
    part_ptrs = parts_ptr + part_rows[:, :, None] * V_DIM + offs_d
    parts = tl.load(part_ptrs, mask=mask_p[:, :, None] & mask_d, other=0)
    weights = tl.exp2(lse - tl.max(lse, axis=1)[:, None])
    merged = tl.sum(parts * weights[:, :, None], axis=1) / tl.sum(weights, axis=1)[:, None]
    tl.store(out_ptr + out_rows * V_DIM + offs_d, merged, mask=mask_d)
