"""Multi-LoRA, as in Punica: a shrink kernel computes x @ A.T, and an expand kernel adds that @ B.

A tile is up to BLOCK_M tokens that share an adapter. Ranks and offsets are read on the device, so
one graph serves any mix of adapters. Most tiles that a graph allows for are empty, so a program
goes through several, until it meets an empty one. It reads the next tile's entry a tile ahead.

All three kernels take these tensors, of which `Lora` describes the last four:

shrunk:      [tokens, NUM_PARTS, SPLIT_K, MAX_RANK] in float32. A part is one module of a fused
             projection, such as q, k or v, and x @ A.T is the sum over the splits.
arena:       the adapters' A and B matrices.
table:       [adapter slots, NUM_MODULES, 2]
token_order: [tokens]
tiles:       [num_tiles, 3]
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.pdl import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_then_launch,
    supports_pdl,
)
from appliance.kernels.interface import Lora
from appliance.protocol.plan import cdiv

SMALL_TILE_SIZE = 16
_LARGE_TILE_SIZE = 64
_SMALL_TILE_MAX_TOKENS = 512
_BLOCK_R = 16
_MAX_SPLIT_K = 8


class _LoraConfig(NamedTuple):
    """The block sizes and launch options of a shrink and the expand after it."""

    inputs_per_split: int  # Few tokens make few tiles, so their shrink uses split-K.
    shrink_block_k: int
    expand_block_n: int
    expand_num_warps: int
    max_programs: int


_SMALL_CONFIG = _LoraConfig(
    inputs_per_split=1024,
    shrink_block_k=256,
    expand_block_n=128,
    expand_num_warps=1,
    max_programs=2048,
)
_LARGE_CONFIG = _LoraConfig(
    inputs_per_split=1 << 30,
    shrink_block_k=128,
    expand_block_n=128,
    expand_num_warps=4,
    max_programs=4096,
)
_SMALL_GATED_CONFIG = _SMALL_CONFIG._replace(
    expand_block_n=256, expand_num_warps=4, max_programs=1024
)
_LARGE_GATED_CONFIG = _LARGE_CONFIG._replace(expand_block_n=64)


def lora_tile_size(tokens: int) -> int:
    return SMALL_TILE_SIZE if tokens <= _SMALL_TILE_MAX_TOKENS else _LARGE_TILE_SIZE


def add_lora(
    out: Tensor, x: Tensor, lora: Lora, module: int, widths: tuple[int, ...], inputs: int
) -> None:
    config = _SMALL_CONFIG if lora.tile_size == SMALL_TILE_SIZE else _LARGE_CONFIG
    common_arguments = _shrink(x, lora, module, config, num_parts=len(widths), in_features=inputs)
    num_blocks_n = sum(cdiv(width, config.expand_block_n) for width in widths)
    padded_widths = (*widths, 0, 0, 0)
    _lora_expand_kernel[(num_blocks_n, _num_parallel_tiles(num_blocks_n, lora, config))](
        out,
        *common_arguments,
        N0=padded_widths[0],
        N1=padded_widths[1],
        N2=padded_widths[2],
        N3=padded_widths[3],
        BLOCK_N=config.expand_block_n,
        num_warps=config.expand_num_warps,
        launch_pdl=supports_pdl(),
    )


def gated_lora(
    gate_up: Tensor, x: Tensor, lora: Lora, module: int, activation: Activation
) -> Tensor:
    config = _SMALL_GATED_CONFIG if lora.tile_size == SMALL_TILE_SIZE else _LARGE_GATED_CONFIG
    num_tokens, in_features = x.shape
    common_arguments = _shrink(x, lora, module, config, num_parts=2, in_features=in_features)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    num_blocks_n = cdiv(width, config.expand_block_n)
    _lora_expand_gated_kernel[(num_blocks_n, _num_parallel_tiles(num_blocks_n, lora, config))](
        out,
        gate_up,
        *common_arguments,
        N=width,
        BLOCK_N=config.expand_block_n,
        **activation_arguments(activation),
        num_warps=config.expand_num_warps,
        launch_pdl=supports_pdl(),
    )
    return out


def _shrink(
    x: Tensor,
    lora: Lora,
    first_module: int,
    config: _LoraConfig,
    *,
    num_parts: int,
    in_features: int,
) -> tuple[Any, ...]:
    """Launches the shrink, and returns the run of arguments that all three kernels take.

    They are positional, since keywords would slow the eight launches of each layer.
    """
    x_is_token_ids = x.ndim == 1
    split_k = 1 if x_is_token_ids else min(cdiv(in_features, config.inputs_per_split), _MAX_SPLIT_K)
    max_rank = cdiv(lora.max_rank, _BLOCK_R) * _BLOCK_R
    num_tiles = lora.tiles.shape[0]
    num_modules = lora.table.shape[1]
    shrunk = x.new_empty((x.shape[0], num_parts, split_k, max_rank), dtype=torch.float32)
    common_arguments = (
        shrunk,
        lora.arena,
        lora.table,
        lora.order,
        lora.tiles,
        num_tiles,
        first_module,
        num_modules,
        in_features,
        num_parts,
        split_k,
        max_rank,
        lora.tile_size,
        _BLOCK_R,
    )
    grid = (split_k, num_parts, _num_parallel_tiles(split_k * num_parts, lora, config))
    _lora_shrink_kernel[grid](
        x,
        *common_arguments,
        X_IS_TOKEN_IDS=x_is_token_ids,
        BLOCK_K=config.shrink_block_k,
        launch_pdl=supports_pdl(),
    )
    return common_arguments


def _num_parallel_tiles(programs_per_tile: int, lora: Lora, config: _LoraConfig) -> int:
    return min(max(config.max_programs // programs_per_tile, 1), lora.tiles.shape[0])


@triton.jit(do_not_specialize=["num_tiles", "first_module"])
def _lora_shrink_kernel(
    x_ptr,
    shrunk_ptr,
    arena_ptr,
    table_ptr,
    token_order_ptr,
    tiles_ptr,
    num_tiles,
    first_module,
    NUM_MODULES: tl.constexpr,
    K: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    X_IS_TOKEN_IDS: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes shrunk = x @ A.T, over one split of the inputs, for the tokens that have an adapter.

    Grid: (SPLIT_K, NUM_PARTS, tiles in parallel)

    x: [tokens, K], or [tokens] of ids that stand for one-hot rows.
    """
    K_PER_SPLIT: tl.constexpr = (K + SPLIT_K * BLOCK_K - 1) // (SPLIT_K * BLOCK_K) * BLOCK_K
    split = tl.program_id(0)
    part = tl.program_id(1)
    tile = tl.program_id(2)
    adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
    if (tile_len == 0) | (adapter < 0):
        pdl_wait_then_launch()
    while (tile_len > 0) & (adapter >= 0):
        tokens, mask_m = _load_tile_tokens(token_order_ptr, tile_start, tile_len, BLOCK_M)
        offset, rank = _load_module(table_ptr, adapter * NUM_MODULES + first_module + part)
        tile += tl.num_programs(2)
        adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
        pdl_wait_then_launch()
        for start_r in range(0, rank, BLOCK_R):
            offs_r = start_r + tl.arange(0, BLOCK_R)[None, :]
            a_ptrs = arena_ptr + offset + offs_r * K
            if X_IS_TOKEN_IDS:
                ids = tl.load(x_ptr + tokens, mask=mask_m, other=0)
                acc = tl.load(a_ptrs + ids, mask=mask_m & (offs_r < rank), other=0).to(tl.float32)
            else:
                acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
                for start_k in range(0, K_PER_SPLIT, BLOCK_K):
                    offs_k = split * K_PER_SPLIT + start_k + tl.arange(0, BLOCK_K)
                    mask_k = offs_k < K
                    x = tl.load(x_ptr + tokens * K + offs_k, mask=mask_m & mask_k, other=0)
                    a = tl.load(
                        a_ptrs + offs_k[:, None], mask=mask_k[:, None] & (offs_r < rank), other=0
                    )
                    acc = tl.dot(x, a, acc)
            shrunk_rows = (tokens * NUM_PARTS + part) * SPLIT_K + split
            tl.store(shrunk_ptr + shrunk_rows * MAX_RANK + offs_r, acc, mask=mask_m)


@triton.jit(do_not_specialize=["num_tiles", "first_module"])
def _lora_expand_kernel(
    out_ptr,
    shrunk_ptr,
    arena_ptr,
    table_ptr,
    token_order_ptr,
    tiles_ptr,
    num_tiles,
    first_module,
    NUM_MODULES: tl.constexpr,
    K: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    N0: tl.constexpr,
    N1: tl.constexpr,
    N2: tl.constexpr,
    N3: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Computes out += shrunk @ B, for the tokens that have an adapter.

    Grid: (blocks of BLOCK_N columns of each part in turn, tiles in parallel)

    out: [tokens, N0 + N1 + N2 + N3], the widths of up to four parts.
    """
    NUM_BLOCKS_0: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    NUM_BLOCKS_1: tl.constexpr = (N1 + BLOCK_N - 1) // BLOCK_N
    NUM_BLOCKS_2: tl.constexpr = (N2 + BLOCK_N - 1) // BLOCK_N
    block = tl.program_id(0)
    tile = tl.program_id(1)
    # Each of these is 0 or 1, which selects the part's width and columns without a branch.
    past_part_0 = (block >= NUM_BLOCKS_0).to(tl.int32)
    past_part_1 = (block >= NUM_BLOCKS_0 + NUM_BLOCKS_1).to(tl.int32)
    past_part_2 = (block >= NUM_BLOCKS_0 + NUM_BLOCKS_1 + NUM_BLOCKS_2).to(tl.int32)
    part = past_part_0 + past_part_1 + past_part_2
    block -= past_part_0 * NUM_BLOCKS_0 + past_part_1 * NUM_BLOCKS_1 + past_part_2 * NUM_BLOCKS_2
    width = N0 + past_part_0 * (N1 - N0) + past_part_1 * (N2 - N1) + past_part_2 * (N3 - N2)
    offs_n = block * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask_n = offs_n < width
    part_ptr = out_ptr + past_part_0 * N0 + past_part_1 * N1 + past_part_2 * N2
    pdl_launch_dependents()
    adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
    while (tile_len > 0) & (adapter >= 0):
        tokens, mask_m = _load_tile_tokens(token_order_ptr, tile_start, tile_len, BLOCK_M)
        offset, rank = _load_module(table_ptr, adapter * NUM_MODULES + first_module + part)
        tile += tl.num_programs(1)
        adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
        if rank > 0:
            out_ptrs = part_ptr + tokens * (N0 + N1 + N2 + N3) + offs_n
            b_ptrs, b = _prefetch_b(arena_ptr + offset + offs_n, rank, width, mask_n, K, BLOCK_R)
            # This is safe before the wait: the shrink has waited for the kernel that wrote it.
            out = tl.load(out_ptrs, mask=mask_m & mask_n, other=0)
            pdl_wait()
            shrunk_ptrs = shrunk_ptr + (tokens * NUM_PARTS + part) * SPLIT_K * MAX_RANK
            out = _add_expanded(
                out, shrunk_ptrs, b_ptrs, b, rank, width, mask_m, mask_n, SPLIT_K, MAX_RANK
            )
            tl.store(out_ptrs, out, mask=mask_m & mask_n)
    is_first_program = tl.program_id(0) + tl.program_id(1) == 0
    if is_first_program:
        pdl_wait()  # Even with no tokens, so that this launch ends after the one before it.


@triton.jit(do_not_specialize=["num_tiles", "first_module"])
def _lora_expand_gated_kernel(
    out_ptr,
    gate_up_ptr,
    shrunk_ptr,
    arena_ptr,
    table_ptr,
    token_order_ptr,
    tiles_ptr,
    num_tiles,
    first_module,
    NUM_MODULES: tl.constexpr,
    K: tl.constexpr,
    NUM_PARTS: tl.constexpr,
    SPLIT_K: tl.constexpr,
    MAX_RANK: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes out = activation(gate + its LoRA) * (up + its LoRA), for all tokens.

    Grid: (blocks of BLOCK_N columns, tiles in parallel)

    out:     [tokens, N]
    gate_up: [tokens, 2 * N]
    """
    tile = tl.program_id(1)
    offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    mask_n = offs_n < N
    arena_ptrs = arena_ptr + offs_n
    pdl_launch_dependents()
    adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
    while tile_len > 0:
        tokens, mask_m = _load_tile_tokens(token_order_ptr, tile_start, tile_len, BLOCK_M)
        gate_entry = adapter * NUM_MODULES + first_module
        has_adapter = adapter >= 0
        gate_offset, gate_rank = _load_module(table_ptr, gate_entry, has_adapter)
        up_offset, up_rank = _load_module(table_ptr, gate_entry + 1, has_adapter)
        tile += tl.num_programs(1)
        adapter, tile_start, tile_len = _load_tile(tile, num_tiles, tiles_ptr)
        gate_b_ptrs, gate_b = _prefetch_b(
            arena_ptrs + gate_offset, gate_rank, N, mask_n, K, BLOCK_R
        )
        up_b_ptrs, up_b = _prefetch_b(arena_ptrs + up_offset, up_rank, N, mask_n, K, BLOCK_R)
        gate_ptrs = gate_up_ptr + tokens * 2 * N + offs_n
        shrunk_ptrs = shrunk_ptr + tokens * 2 * SPLIT_K * MAX_RANK
        # These are safe before the wait: the shrink has waited for the kernel that wrote them.
        gate = tl.load(gate_ptrs, mask=mask_m & mask_n, other=0)
        up = tl.load(gate_ptrs + N, mask=mask_m & mask_n, other=0)
        pdl_wait()
        # The shrink wrote nothing for a rank of 0, so the masks make that count as zeros.
        gate_mask = mask_m & (gate_rank > 0)
        gate = _add_expanded(
            gate, shrunk_ptrs, gate_b_ptrs, gate_b, gate_rank, N, gate_mask, mask_n,
            SPLIT_K, MAX_RANK,
        )  # fmt: skip
        shrunk_ptrs += SPLIT_K * MAX_RANK
        up_mask = mask_m & (up_rank > 0)
        up = _add_expanded(
            up, shrunk_ptrs, up_b_ptrs, up_b, up_rank, N, up_mask, mask_n, SPLIT_K, MAX_RANK
        )
        out = gated_activation(gate.to(tl.float32), up.to(tl.float32), ACTIVATION, SLOPE, LIMIT)
        tl.store(out_ptr + tokens * N + offs_n, out, mask=mask_m & mask_n)


@triton.jit
def _prefetch_b(module_ptrs, rank, width, mask_n, K: tl.constexpr, BLOCK_R: tl.constexpr):
    """Returns the pointers to the first BLOCK_R rows of a module's B, and their values."""
    offs_r = tl.arange(0, BLOCK_R)[:, None]
    b_ptrs = module_ptrs + rank * K + offs_r * width
    return b_ptrs, tl.load(b_ptrs, mask=(offs_r < rank) & mask_n, other=0)


@triton.jit
def _add_expanded(
    base,
    shrunk_ptrs,
    b_ptrs,
    first_b,
    rank,
    width,
    mask_m,
    mask_n,
    SPLIT_K: tl.constexpr,
    MAX_RANK: tl.constexpr,
):
    """Returns base + shrunk @ B, given what `_prefetch_b` returned."""
    BLOCK_R: tl.constexpr = first_b.shape[0]
    offs_r = tl.arange(0, BLOCK_R)
    shrunk_ptrs += offs_r[None, :]
    first_shrunk = _sum_splits(shrunk_ptrs, mask_m, SPLIT_K, MAX_RANK)
    acc = tl.dot(first_shrunk.to(first_b.dtype), first_b)
    for start_r in tl.range(BLOCK_R, rank, BLOCK_R, num_stages=1):
        mask = (start_r + offs_r[:, None] < rank) & mask_n
        b = tl.load(b_ptrs + start_r * width, mask=mask, other=0)
        shrunk = _sum_splits(shrunk_ptrs + start_r, mask_m, SPLIT_K, MAX_RANK)
        acc = tl.dot(shrunk.to(b.dtype), b, acc)
    return base + acc.to(base.dtype)


@triton.jit
def _sum_splits(shrunk_ptrs, mask_m, SPLIT_K: tl.constexpr, MAX_RANK: tl.constexpr):
    acc = tl.load(shrunk_ptrs, mask=mask_m, other=0)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(shrunk_ptrs + split * MAX_RANK, mask=mask_m, other=0)
    return acc


@triton.jit
def _load_tile(tile, num_tiles, tiles_ptr):
    """Returns a tile's adapter slot, its start in `token_order`, and its length: 0 past the end."""
    tile_ptr = tiles_ptr + 3 * tl.minimum(tile, num_tiles - 1)
    adapter = tl.load(tile_ptr)
    tile_start = tl.load(tile_ptr + 1)
    tile_len = tl.where(tile < num_tiles, tl.load(tile_ptr + 2), 0)
    return adapter, tile_start, tile_len


@triton.jit
def _load_tile_tokens(token_order_ptr, tile_start, tile_len, BLOCK_M: tl.constexpr):
    """Returns the indices of a tile's tokens and their mask, both as [BLOCK_M, 1]."""
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    tokens = tl.load(token_order_ptr + tile_start + offs_m, mask=offs_m < tile_len, other=0)
    return tokens.to(tl.int64), offs_m < tile_len


@triton.jit
def _load_module(table_ptr, entry, has_adapter=True):
    """Returns a module's offset in the arena and its rank, which are 0 with no adapter."""
    offset = tl.multiple_of(tl.load(table_ptr + 2 * entry, mask=has_adapter, other=0), 16)
    rank = tl.load(table_ptr + 2 * entry + 1, mask=has_adapter, other=0).to(tl.int32)
    return offset, rank
