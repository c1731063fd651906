"""The depthwise causal convolution, with its ring of each sequence's latest inputs."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait
from appliance.kernels.cuda.recurrent.rows import (
    PAGE,
    load_tile,
    num_decode_rows,
    own_state,
    run_length,
)


class Conv(NamedTuple):
    """One layer's convolution in one step, as one argument of a Triton kernel."""

    x: Tensor  # [tokens, CHANNELS or more]
    columns: Tensor | None  # This and `RUN` are as in `Columns`.
    weight: Tensor  # [CHANNELS, WIDTH]
    bias: Tensor | None
    rings: Tensor  # [states, RING, CHANNELS]
    out: Tensor  # [tokens, CHANNELS]
    RUN: tl.constexpr
    STRIDE_X: tl.constexpr
    STRIDE_STATE: tl.constexpr
    CHANNELS: tl.constexpr
    WIDTH: tl.constexpr
    RING: tl.constexpr
    BLOCK_RING: tl.constexpr
    HAS_SILU: tl.constexpr


@triton.jit
def conv_decode_kernel(conv, rows, BLOCK_C: tl.constexpr):
    """Convolves each decode row with its drafts.

    Grid: (any, blocks of BLOCK_C channels)
    """
    pdl_launch_dependents()
    num_rows = num_decode_rows(rows)
    offs_t = tl.arange(0, rows.BLOCK_RUN)[:, None]
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        length = run_length(rows, row, num_rows)
        if length > 0:
            state = own_state(rows, row)
            _convolve(conv, rows, state, row, offs_t, offs_t < length, length > 0, BLOCK_C)
            _save(conv, rows, row, offs_t, offs_t < length, BLOCK_C)
            _remember(conv, rows, state, row, length, BLOCK_C)
    pdl_wait()  # For a program with no row.


@triton.jit
def conv_prefill_kernel(conv, rows, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    """Convolves each tile of the prefill rows.

    A row's first tile takes all tokens that read the ring, even if it is shorter than those. So
    one program reads the ring, and then overwrites it.

    Grid: (any, blocks of BLOCK_C channels)
    """
    pdl_launch_dependents()
    for tile in range(tl.program_id(0), tl.load(rows.counts + 2), tl.num_programs(0)):
        row, first_token, num_tokens, row_offset, row_length = load_tile(rows, tile)
        row_start = first_token - row_offset
        state = own_state(rows, row)
        offs_t = row_offset + tl.arange(0, BLOCK_T)[:, None]
        reads_ring = offs_t < tl.minimum(conv.WIDTH - 1, row_length)
        mask_t = tl.where(reads_ring, row_offset == 0, offs_t < row_offset + num_tokens)
        _convolve(conv, rows, state, row_start, offs_t, mask_t, row_offset == 0, BLOCK_C)
        last_tokens = row_offset + num_tokens - 1 - tl.arange(0, conv.BLOCK_RING)[:, None]
        _save(conv, rows, row_start, last_tokens, last_tokens >= row_offset, BLOCK_C)
        if row_offset == 0:
            _remember(conv, rows, state, row_start, row_length, BLOCK_C)
    pdl_wait()  # For a program with no tile.


@triton.jit
def _convolve(conv, rows, state, row_start, offs_t, mask_t, reads_ring, BLOCK_C: tl.constexpr):
    """Writes the outputs of some of a sequence's tokens."""
    offs_c, mask_c, x_ptrs = _channels(conv, BLOCK_C)
    mask = mask_t & mask_c
    tokens = (row_start + offs_t).to(tl.int64)
    positions = tl.load(rows.positions + row_start) + offs_t
    weight_ptrs = conv.weight + offs_c * conv.WIDTH + conv.WIDTH - 1

    total = tl.zeros(mask.shape, tl.float32)
    if conv.bias is not None:
        total += tl.load(conv.bias + offs_c, mask=mask_c, other=0)
    if reads_ring:
        ring_ptrs = conv.rings + state * conv.STRIDE_STATE + offs_c
        for lag in tl.static_range(1, conv.WIDTH):
            is_remembered = mask & (offs_t < lag) & (positions >= lag)
            entries = tl.maximum(positions - lag, 0) % conv.RING
            remembered = tl.load(ring_ptrs + entries * conv.CHANNELS, mask=is_remembered, other=0)
            total += remembered * tl.load(weight_ptrs - lag, mask=mask_c, other=0)
    pdl_wait()

    x_ptrs += tokens * conv.STRIDE_X
    for lag in tl.static_range(conv.WIDTH):
        x = tl.load(x_ptrs - lag * conv.STRIDE_X, mask=mask & (offs_t >= lag), other=0)
        total += x.to(tl.float32) * tl.load(weight_ptrs - lag, mask=mask_c, other=0)
    if conv.HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(conv.out + tokens * conv.CHANNELS + offs_c, total, mask=mask)


@triton.jit
def _save(conv, rows, row_start, offs_t, mask_t, BLOCK_C: tl.constexpr):
    """Writes the inputs of some of a sequence's tokens to the snapshots that need them."""
    offs_c, mask_c, x_ptrs = _channels(conv, BLOCK_C)
    tokens = (row_start + offs_t).to(tl.int64)
    positions = tl.load(rows.positions + row_start) + offs_t
    pages = tl.load(rows.locations + tokens, mask=mask_t, other=0).to(tl.int64) // PAGE
    is_saved = mask_c & (pages > 0) & (positions % PAGE > PAGE - conv.WIDTH)
    x = tl.load(x_ptrs + tokens * conv.STRIDE_X, mask=is_saved)
    saved_ptrs = conv.rings + pages * conv.STRIDE_STATE + positions % conv.RING * conv.CHANNELS
    tl.store(saved_ptrs + offs_c, x, mask=is_saved)


@triton.jit
def _remember(conv, rows, state, row_start, row_length, BLOCK_C: tl.constexpr):
    """Writes the last inputs of a sequence to its ring."""
    offs_c, mask_c, x_ptrs = _channels(conv, BLOCK_C)
    num_after = tl.arange(0, conv.BLOCK_RING)[:, None]
    offs_t = tl.maximum(row_length - 1 - num_after, 0)
    mask = (num_after < tl.minimum(row_length, conv.RING)) & mask_c
    x = tl.load(x_ptrs + (row_start + offs_t).to(tl.int64) * conv.STRIDE_X, mask=mask)
    entries = (tl.load(rows.positions + row_start) + offs_t) % conv.RING
    tl.debug_barrier()  # Other threads may still be reading the ring.
    tl.store(
        conv.rings + state * conv.STRIDE_STATE + entries * conv.CHANNELS + offs_c, x, mask=mask
    )


@triton.jit
def _channels(conv, BLOCK_C: tl.constexpr):
    """Returns this program's channels, their mask, and their inputs of the batch's first token."""
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)
    mask_c = offs_c < conv.CHANNELS
    columns = offs_c
    if conv.columns is not None:
        columns = tl.load(conv.columns + offs_c, mask=mask_c, other=0)
        columns = tl.max_contiguous(tl.multiple_of(columns, conv.RUN), conv.RUN)
    return offs_c[None, :], mask_c[None, :], conv.x + columns[None, :]
