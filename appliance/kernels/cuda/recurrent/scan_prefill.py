"""The scan of prefill rows, on the tensor cores.

The first kernel computes, for all tiles at once, whatever does not depend on the matrix. The second
carries each row's matrix through its tiles in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, pdl_wait_then_launch
from appliance.kernels.cuda.recurrent.rows import (
    load_tile,
    num_until_cut,
    own_state,
    snapshot_after,
)
from appliance.kernels.cuda.recurrent.scan import (
    gate_offsets,
    head_gates,
    inverse_lengths,
    load_head_weights,
)
from appliance.kernels.recurrent import TILE_TOKENS

_TILE = tl.constexpr(TILE_TOKENS)
_TILE_LEVELS = tl.constexpr(TILE_TOKENS.bit_length() - 1)


class TileTerms(NamedTuple):
    """What the first kernel leaves for the second. Each is [tokens, heads, ...]."""

    # [4] in float32: the factors of a token's query and of its key, as they read the matrix from
    # before the tile; that of its update at the tile's end; and the decay over the whole tile.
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
    num_tiles = tl.load(rows.counts + 2)
    # Most programs have one tile, so whatever was hoisted from the loop would only take registers.
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), disable_licm=True):
        _, first_token, num_tokens, _, _ = load_tile(rows, tile)
        tokens = (first_token + offs_t).to(tl.int64)
        mask_t = offs_t < num_tokens
        gates = gate_offsets(scan, tokens, head)
        decays = tl.load(scan.decays + gates, mask=mask_t, other=0)
        strengths = tl.load(scan.strengths + gates, mask=mask_t, other=0)
        log_decays, strengths = head_gates(scan, load_head_weights(scan, head), decays, strengths)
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
            lower = overlaps * (strengths * key_factors)[:, None]
            # Its values are small, and float16 is as precise as the tensor cores' float32.
            solution = _invert_unit_lower(lower if keys.dtype.is_fp32() else lower.to(tl.float16))
            tl.store(terms.solutions + square, solution * strengths, mask=mask_t[:, None])
        else:
            query_factors = tl.full([_TILE], 1, tl.float32)
            key_factors = strengths
        scores = tl.dot(queries, keys.T) * between * query_factors[:, None] * key_factors
        tl.store(terms.scores + square, scores, mask=mask_t[:, None])
        whole_tile = tl.min(tl.where(mask_t, since_start, 0))  # That of its last token.
        factor_ptrs = terms.factors + 4 * by_head
        tl.store(factor_ptrs, query_factors * tl.exp(since_start), mask=mask_t)
        tl.store(factor_ptrs + 1, key_factors * tl.exp(since_start), mask=mask_t)
        tl.store(factor_ptrs + 2, key_factors * tl.exp(whole_tile - since_start), mask=mask_t)
        tl.store(factor_ptrs + 3, tl.exp(whole_tile), mask=mask_t)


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
        joined = lower
        if level > 0:
            blocks = inverse.to(lower.dtype)
            joined = tl.dot(tl.dot(blocks, lower).to(lower.dtype), blocks)
        inverse = tl.where(is_between, -joined, inverse)
    return inverse


@triton.jit
def scan_rows_kernel(scan, rows, terms, BLOCK_V: tl.constexpr, STAGES: tl.constexpr):
    """Writes the outputs of each prefill row, its snapshots, and its matrix at the end.

    The innermost loop runs from cut to cut, so that its loads depend on none and can be pipelined.

    Grid: (any, heads, blocks of BLOCK_V of a head's values)
    """
    offs_v = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    offs_k = tl.arange(0, scan.BLOCK_K)
    columns = tl.program_id(1) * scan.VALUE_DIM + offs_v
    mask_v = offs_v < scan.VALUE_DIM
    matrix_ptrs = scan.matrices + columns[None, :] * scan.KEY_DIM + offs_k[:, None]  # Transposed.
    mask = mask_v[None, :] & (offs_k[:, None] < scan.KEY_DIM)
    num_rows = tl.load(rows.counts + 1)
    pdl_launch_dependents()
    if tl.program_id(0) < tl.maximum(num_rows, 1):  # The others make room for the decode rows.
        pdl_wait()
    for index in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        tile = tl.load(rows.first_tiles + index)
        end_tile = tl.load(rows.first_tiles + index + 1)
        row, token, _, _, _ = load_tile(rows, tile)
        own_ptrs = matrix_ptrs + own_state(rows, row) * scan.STRIDE_STATE
        position = tl.load(rows.positions + token)
        matrix = tl.load(own_ptrs, mask=mask & (position > 0), other=0)
        while tile < end_tile:
            length = num_until_cut(rows, tile)
            page = snapshot_after(rows, row, position + length - 1)
            for first_token in tl.range(token, token + length, _TILE, num_stages=STAGES):
                matrix = _scan_tile(
                    scan, terms, matrix, first_token, token + length, columns, mask_v
                )
            if page > 0:
                tl.store(matrix_ptrs + page * scan.STRIDE_STATE, matrix, mask=mask)
            tile += tl.cdiv(length, _TILE)
            token += length
            position += length
        tl.store(own_ptrs, matrix, mask=mask)


@triton.jit
def _scan_tile(scan, terms, matrix, first_token, end_token, columns, mask_v):
    """Writes a tile's outputs, and returns the matrix after it, as [keys, values]."""
    DTYPE: tl.constexpr = scan.mixed.dtype.element_ty
    offs_t = tl.arange(0, _TILE)
    tokens = (first_token + offs_t).to(tl.int64)
    mask_t = first_token + offs_t < end_token
    mask = mask_t[:, None] & mask_v
    by_head = tokens * scan.NUM_HEADS + tl.program_id(1)
    square = by_head[:, None] * _TILE + offs_t
    query_factors = tl.load(terms.factors + 4 * by_head, mask=mask_t, other=0)
    update_factors = tl.load(terms.factors + 4 * by_head + 2, mask=mask_t, other=0)
    decay = tl.load(terms.factors + 4 * (first_token * scan.NUM_HEADS + tl.program_id(1)) + 3)
    queries = _load_keys(scan, scan.QUERIES, tokens, mask_t)
    keys = _load_keys(scan, scan.KEYS, tokens, mask_t)
    value_ptrs = scan.mixed + tokens[:, None] * scan.INPUT_SIZE + scan.VALUES + columns
    out_ptrs = scan.out + tokens[:, None] * scan.NUM_HEADS * scan.VALUE_DIM + columns
    scores = tl.load(terms.scores + square, mask=mask_t[:, None], other=0)
    updates = tl.load(value_ptrs, mask=mask, other=0)

    rounded = matrix.to(DTYPE)
    out = tl.dot(queries, rounded) * query_factors[:, None]
    if scan.IS_DELTA:
        key_factors = tl.load(terms.factors + 4 * by_head + 1, mask=mask_t, other=0)
        solution = tl.load(terms.solutions + square, mask=mask_t[:, None], other=0)
        errors = updates - tl.dot(keys, rounded) * key_factors[:, None]
        updates = tl.dot(solution, errors.to(DTYPE))
    else:
        out += tl.load(scan.skip + tl.program_id(1)) * updates
    tl.store(out_ptrs, tl.dot(scores, updates.to(DTYPE), out), mask=mask)
    return tl.dot(keys.T, (updates * update_factors[:, None]).to(DTYPE), matrix * decay)


@triton.jit
def _load_keys(scan, OFFSET: tl.constexpr, tokens, mask_t):
    """Returns this program's head of the tokens' keys or queries."""
    offs_k = tl.arange(0, scan.BLOCK_K)[None, :]
    columns = OFFSET + tl.program_id(1) // scan.HEADS_PER_KEY * scan.KEY_DIM + offs_k
    mask = mask_t[:, None] & (offs_k < scan.KEY_DIM)
    return tl.load(scan.mixed + tokens[:, None] * scan.INPUT_SIZE + columns, mask=mask, other=0)
