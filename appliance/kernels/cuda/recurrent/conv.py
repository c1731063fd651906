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

    x: Tensor  # [tokens, CHANNELS]
    weight: Tensor  # [CHANNELS, WIDTH]
    bias: Tensor | None
    rings: Tensor  # [states, RING, CHANNELS]
    out: Tensor  # [tokens, CHANNELS]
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
    pdl_wait()
    num_rows = num_decode_rows(rows)
    offs_t = tl.arange(0, rows.BLOCK_RUN)[:, None]
    for row in range(tl.program_id(0), num_rows, tl.num_programs(0)):
        length = run_length(rows, row, num_rows)
        if length > 0:
            state = own_state(rows, row)
            _convolve(conv, rows, state, row, offs_t, offs_t < length, BLOCK_C)
            _remember(conv, rows, state, row, length, BLOCK_C)


@triton.jit
def conv_prefill_kernel(conv, rows, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr):
    """Convolves each tile of the prefill rows.

    A row's first tile takes all tokens that read the ring, even if it is shorter than those. So
    one program reads the ring, and then overwrites it.

    Grid: (any, blocks of BLOCK_C channels)
    """
    pdl_launch_dependents()
    pdl_wait()
    for tile in range(tl.program_id(0), tl.load(rows.counts + 2), tl.num_programs(0)):
        row, first_token, num_tokens, row_offset, row_length = load_tile(rows, tile)
        row_start = first_token - row_offset
        state = own_state(rows, row)
        offs_t = row_offset + tl.arange(0, BLOCK_T)[:, None]
        reads_ring = offs_t < tl.minimum(conv.WIDTH - 1, row_length)
        mask_t = tl.where(reads_ring, row_offset == 0, offs_t < row_offset + num_tokens)
        _convolve(conv, rows, state, row_start, offs_t, mask_t, BLOCK_C)
        if row_offset == 0:
            _remember(conv, rows, state, row_start, row_length, BLOCK_C)


@triton.jit
def _convolve(conv, rows, state, row_start, offs_t, mask_t, BLOCK_C: tl.constexpr):
    """Writes the outputs of some of a sequence's tokens, and their inputs to any snapshot."""
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    mask_c = offs_c < conv.CHANNELS
    mask = mask_t & mask_c
    tokens = (row_start + offs_t).to(tl.int64)
    positions = tl.load(rows.positions + row_start) + offs_t
    weight_ptrs = conv.weight + offs_c * conv.WIDTH + conv.WIDTH - 1
    ring_ptrs = conv.rings + state * conv.STRIDE_STATE + offs_c

    x = tl.load(conv.x + tokens * conv.STRIDE_X + offs_c, mask=mask, other=0).to(tl.float32)
    total = x * tl.load(weight_ptrs, mask=mask_c, other=0)
    for lag in tl.static_range(1, conv.WIDTH):
        x_ptrs = conv.x + (tokens - lag) * conv.STRIDE_X + offs_c
        earlier = tl.load(x_ptrs, mask=mask & (offs_t >= lag), other=0).to(tl.float32)
        is_remembered = mask & (offs_t < lag) & (positions >= lag)
        entries = tl.maximum(positions - lag, 0) % conv.RING
        earlier += tl.load(ring_ptrs + entries * conv.CHANNELS, mask=is_remembered, other=0)
        total += earlier * tl.load(weight_ptrs - lag, mask=mask_c, other=0)
    if conv.bias is not None:
        total += tl.load(conv.bias + offs_c, mask=mask_c, other=0)
    if conv.HAS_SILU:
        total *= tl.sigmoid(total)
    tl.store(conv.out + tokens * conv.CHANNELS + offs_c, total, mask=mask)

    pages = tl.load(rows.locations + tokens, mask=mask_t, other=0).to(tl.int64) // PAGE
    is_saved = mask & (pages > 0) & (positions % PAGE > PAGE - conv.WIDTH)
    saved_ptrs = conv.rings + pages * conv.STRIDE_STATE + positions % conv.RING * conv.CHANNELS
    tl.store(saved_ptrs + offs_c, x, mask=is_saved)


@triton.jit
def _remember(conv, rows, state, row_start, row_length, BLOCK_C: tl.constexpr):
    """Writes the last inputs of a sequence to its ring."""
    offs_c = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    num_after = tl.arange(0, conv.BLOCK_RING)[:, None]
    offs_t = tl.maximum(row_length - 1 - num_after, 0)
    mask = (num_after < tl.minimum(row_length, conv.RING)) & (offs_c < conv.CHANNELS)
    x = tl.load(conv.x + (row_start + offs_t).to(tl.int64) * conv.STRIDE_X + offs_c, mask=mask)
    entries = (tl.load(rows.positions + row_start) + offs_t) % conv.RING
    tl.debug_barrier()  # Other threads may still be reading the ring.
    tl.store(
        conv.rings + state * conv.STRIDE_STATE + entries * conv.CHANNELS + offs_c, x, mask=mask
    )
