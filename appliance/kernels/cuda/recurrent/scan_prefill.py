"""The scan of prefill rows, on the tensor cores.

The first kernel computes, for all tiles at once, whatever does not depend on the matrix. The second
carries each row's matrix through its tiles in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_wait_then_launch
from appliance.kernels.cuda.recurrent.rows import load_tile, own_state, snapshot_after
from appliance.kernels.cuda.recurrent.scan import gate_offsets, head_gates, inverse_lengths
from appliance.kernels.recurrent import TILE_TOKENS

_TILE = tl.constexpr(TILE_TOKENS)
_TILE_LEVELS = tl.constexpr(TILE_TOKENS.bit_length() - 1)


class TileTerms(NamedTuple):
    """What the first kernel leaves for the second. Each is [tokens, heads, ...]."""

    # [3] in float32: the log of the decay since the tile's start, the query's factor, the key's.
    factors: Tensor
    scores: Tensor  # [TILE_TOKENS]: the share of each of the tile's updates in a token's output.
    # [TILE_TOKENS], for the delta rule: the same for the share of each error in a token's update.
    solutions: Tensor | None


@triton.jit
def scan_tiles_kernel(scan, rows, terms):
    """Computes the `TileTerms`.

    Grid: (any, heads)
    """
    head = tl.program_id(1)
    offs_t = tl.arange(0, _TILE)
    is_causal = offs_t[:, None] >= offs_t[None, :]
    pdl_wait_then_launch()
    for tile in range(tl.program_id(0), tl.load(rows.counts + 2), tl.num_programs(0)):
        _, first_token, num_tokens, _, _ = load_tile(rows, tile)
        tokens = (first_token + offs_t).to(tl.int64)
        mask_t = offs_t < num_tokens
        gates = gate_offsets(scan, tokens, head)
        decays = tl.load(scan.decays + gates, mask=mask_t, other=0)
        strengths = tl.load(scan.strengths + gates, mask=mask_t, other=0)
        log_decays, strengths = head_gates(scan, head, decays, strengths)
        since_start = tl.cumsum(log_decays, 0)
        between = tl.exp(tl.where(is_causal, since_start[:, None] - since_start, -float("inf")))

        queries = _load_keys(scan, scan.QUERIES, tokens, mask_t)
        keys = _load_keys(scan, scan.KEYS, tokens, mask_t)
        by_head = tokens * scan.NUM_HEADS + head
        square = by_head[:, None] * _TILE + offs_t
        if scan.IS_DELTA:
            query_factors = inverse_lengths(queries) * scan.QUERY_SCALE
            key_factors = inverse_lengths(keys)
            overlaps = tl.dot(keys, keys.T) * between * key_factors
            solution = _invert_unit_lower(overlaps * (strengths * key_factors)[:, None])
            tl.store(terms.solutions + square, solution * strengths, mask=mask_t[:, None])
        else:
            query_factors = tl.full([_TILE], 1, tl.float32)
            key_factors = strengths
        scores = tl.dot(queries, keys.T) * between * query_factors[:, None] * key_factors
        tl.store(terms.scores + square, scores, mask=mask_t[:, None])
        tl.store(terms.factors + 3 * by_head, since_start, mask=mask_t)
        tl.store(terms.factors + 3 * by_head + 1, query_factors, mask=mask_t)
        tl.store(terms.factors + 3 * by_head + 2, key_factors, mask=mask_t)


@triton.jit
def _invert_unit_lower(lower):
    """Returns the inverse of the identity plus the part of `lower` below its diagonal.

    Each level joins the inverses of two neighbouring blocks on the diagonal. A series of powers
    would take as many GEMMs, but overflows where keys are alike.
    """
    row = tl.arange(0, _TILE)[:, None]
    column = tl.arange(0, _TILE)[None, :]
    inverse = tl.where(row == column, 1.0, 0.0)
    for level in tl.static_range(_TILE_LEVELS):
        is_between = (row > column) & ((row ^ column) >> level == 1)
        between = tl.where(is_between, lower, 0)
        if level == 0:
            inverse -= between
        else:
            inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit
def scan_rows_kernel(scan, rows, terms, BLOCK_V: tl.constexpr):
    """Writes the outputs of each prefill row, its snapshots, and its matrix at the end.

    Grid: (any, heads, blocks of BLOCK_V of a head's values)
    """
    offs_v = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    offs_k = tl.arange(0, scan.BLOCK_K)[:, None]
    columns = tl.program_id(1) * scan.VALUE_DIM + offs_v
    mask_v = offs_v < scan.VALUE_DIM
    matrix_ptrs = scan.matrices + columns * scan.KEY_DIM + offs_k  # Transposed.
    mask = mask_v & (offs_k < scan.KEY_DIM)
    pdl_wait_then_launch()
    for index in range(tl.program_id(0), tl.load(rows.counts + 1), tl.num_programs(0)):
        first_tile = tl.load(rows.first_tiles + index)
        row, row_start, _, _, _ = load_tile(rows, first_tile)
        own_ptrs = matrix_ptrs + own_state(rows, row) * scan.STRIDE_STATE
        start = tl.load(rows.positions + row_start)
        matrix = tl.load(own_ptrs, mask=mask & (start > 0), other=0)
        for tile in range(first_tile, tl.load(rows.first_tiles + index + 1)):
            _, first_token, num_tokens, row_offset, _ = load_tile(rows, tile)
            matrix = _scan_tile(scan, terms, matrix, first_token, num_tokens, columns, mask_v)
            page = snapshot_after(rows, row, start + row_offset + num_tokens - 1)
            if page > 0:
                tl.store(matrix_ptrs + page * scan.STRIDE_STATE, matrix, mask=mask)
        tl.store(own_ptrs, matrix, mask=mask)


@triton.jit
def _scan_tile(scan, terms, matrix, first_token, num_tokens, columns, mask_v):
    """Writes a tile's outputs, and returns the matrix after it, as [keys, values]."""
    DTYPE: tl.constexpr = scan.mixed.dtype.element_ty
    offs_t = tl.arange(0, _TILE)
    tokens = (first_token + offs_t).to(tl.int64)
    mask_t = offs_t < num_tokens
    mask = mask_t[:, None] & mask_v
    by_head = tokens * scan.NUM_HEADS + tl.program_id(1)
    square = by_head[:, None] * _TILE + offs_t
    since_start = tl.load(terms.factors + 3 * by_head, mask=mask_t, other=0)
    query_factors = tl.load(terms.factors + 3 * by_head + 1, mask=mask_t, other=0)
    key_factors = tl.load(terms.factors + 3 * by_head + 2, mask=mask_t, other=0)
    whole_tile = tl.min(since_start)  # That of its last token.
    queries = _load_keys(scan, scan.QUERIES, tokens, mask_t)
    keys = _load_keys(scan, scan.KEYS, tokens, mask_t)
    value_ptrs = scan.mixed + tokens[:, None] * scan.INPUT_SIZE + scan.VALUES + columns
    updates = tl.load(value_ptrs, mask=mask, other=0)

    rounded = matrix.to(DTYPE)
    out = tl.dot(queries, rounded) * (query_factors * tl.exp(since_start))[:, None]
    if scan.IS_DELTA:
        errors = updates - tl.dot(keys, rounded) * (key_factors * tl.exp(since_start))[:, None]
        solution = tl.load(terms.solutions + square, mask=mask_t[:, None], other=0)
        updates = tl.dot(solution, errors.to(DTYPE))
    else:
        out += tl.load(scan.skip + tl.program_id(1)) * updates
    scores = tl.load(terms.scores + square, mask=mask_t[:, None], other=0)
    out = tl.dot(scores, updates.to(DTYPE), out)
    tl.store(scan.out + tokens[:, None] * scan.NUM_HEADS * scan.VALUE_DIM + columns, out, mask=mask)

    at_end = updates * (key_factors * tl.exp(whole_tile - since_start))[:, None]
    return tl.dot(keys.T, at_end.to(DTYPE), matrix * tl.exp(whole_tile))


@triton.jit
def _load_keys(scan, OFFSET: tl.constexpr, tokens, mask_t):
    """Returns this program's head of the tokens' keys or queries."""
    offs_k = tl.arange(0, scan.BLOCK_K)[None, :]
    columns = OFFSET + tl.program_id(1) // scan.HEADS_PER_KEY * scan.KEY_DIM + offs_k
    mask = mask_t[:, None] & (offs_k < scan.KEY_DIM)
    return tl.load(scan.mixed + tokens[:, None] * scan.INPUT_SIZE + columns, mask=mask, other=0)
