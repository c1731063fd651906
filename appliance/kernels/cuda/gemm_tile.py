"""One tile of a GEMM with a weight in any format, for the quantized GEMM and the MoE kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.activation import gated_activation
from appliance.kernels.cuda.quantized.dequantize import (
    load_block,
    load_columns,
    row_factors,
)


class TileConfig(NamedTuple):
    """The tile shape and launch options of a kernel that calls `gemm_tile`."""

    block_m: int
    block_n: int  # With an activation, half are the gate's and half the up's.
    block_k: int
    num_warps: int
    num_stages: int
    swap: bool = True  # See `gemm_tile`.
    programs_per_sm: int = 0  # A dense GEMM splits K, while it has no more than these.


class GemmInput(NamedTuple):
    """A GEMM's input, as one argument of a Triton kernel."""

    data: Tensor  # [rows, K], in 8 bits for W8A8.
    scales: Tensor | None = None  # [groups, scales_stride], for W8A8.
    scales_stride: int = 0


@triton.jit
def tile_rows(weight, start_n, BLOCK_N: tl.constexpr, IS_GATED: tl.constexpr):
    """Returns the weight's rows for the tile whose outputs begin at `start_n`.

    In a gated GEMM, eight rows of the gate and eight of the up take turns. A tensor core then
    leaves both factors of an output with one thread.
    """
    index = tl.arange(0, BLOCK_N)
    if IS_GATED:
        num_outputs = weight.N // 2
        outputs = tl.minimum(start_n + index // 16 * 8 + index % 8, num_outputs - 1)
        rows = index // 8 % 2 * num_outputs + outputs
    else:
        rows = tl.minimum(start_n + index, weight.N - 1)
    return rows


@triton.jit
def gemm_tile(
    x, x_rows, mask_m, weight, expert, start_n, start_k, end_k,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, IS_GATED: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """Returns x[x_rows] @ weight[tile_rows].T over some columns, as [rows, BLOCK_N] in float32.

    With SWAP, the tensor cores take the weight as their left operand. Hopper's need 64 rows on the
    left but only 8 on the right, so this suits few tokens. A weight-only GEMM always does so, as
    only the left operand can come from registers, where it was dequantized.
    """
    rows = tile_rows(weight, start_n, BLOCK_N, IS_GATED)
    x_ptrs = x.data + x_rows.to(tl.int64)[:, None] * weight.K
    if weight.scales is not None and x.scales is None:
        acc = _weight_only_tile(x_ptrs, mask_m, weight, expert, rows, start_k, end_k, BLOCK_K)
    elif weight.GROUP_SIZE:
        acc = _block_scaled_tile(
            x, x_ptrs, x_rows, mask_m, weight, expert, rows, start_n, start_k, end_k,
            BLOCK_K, IS_GATED, SWAP,
        )  # fmt: skip
    else:
        weight_ptrs = _row_pointers(weight, expert, rows)
        ACC_DTYPE: tl.constexpr = tl.int32 if weight.CODE_TYPE == "int8" else tl.float32
        acc = _zeros(x_rows.shape[0], BLOCK_N, ACC_DTYPE, SWAP)
        for k in range(start_k, end_k, BLOCK_K):
            acc = _dot_blocks(x_ptrs, mask_m, weight_ptrs, k, acc, weight.K, BLOCK_K, SWAP)
        acc = _transpose_if(acc, SWAP).to(tl.float32)
        if weight.scales is not None:
            acc *= tl.load(x.scales + x_rows, mask=mask_m, other=0)[:, None]
            acc *= row_factors(weight, expert, rows, tl.float32)[None, :]
    return acc


@triton.jit
def store_tile(
    acc, weight, expert, bias_ptr, out_ptr, out_rows, mask_m, start_n,
    ACTIVATION: tl.constexpr, SLOPE: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """Adds the bias to a result of `gemm_tile`, applies any gated activation, and stores it."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    IS_GATED: tl.constexpr = ACTIVATION != ""
    N: tl.constexpr = weight.N // 2 if IS_GATED else weight.N
    if bias_ptr is not None:
        rows = tile_rows(weight, start_n, BLOCK_N, IS_GATED)
        acc += tl.load(bias_ptr + expert * weight.N + rows)[None, :]
    if IS_GATED:
        by_matrix = acc.reshape(BLOCK_M, BLOCK_N // 16, 2, 8).permute(0, 1, 3, 2)
        gate, up = by_matrix.reshape(BLOCK_M, BLOCK_N // 2, 2).split()
        acc = gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT)
    offs_n = start_n + tl.arange(0, acc.shape[1])[None, :]
    out_ptrs = out_ptr + out_rows.to(tl.int64)[:, None] * N + offs_n
    tl.store(out_ptrs, acc, mask=mask_m[:, None] & (offs_n < N))


@triton.jit
def _weight_only_tile(x_ptrs, mask_m, weight, expert, rows, start_k, end_k, BLOCK_K: tl.constexpr):
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    acc = tl.zeros([rows.shape[0], x_ptrs.shape[0]], tl.float32)
    for k in range(start_k, end_k, BLOCK_K):
        x_block = _load_input(x_ptrs, mask_m, k, weight.K, BLOCK_K)
        block = load_block(weight, expert, rows, k, BLOCK_K, DTYPE)
        if weight.IS_SHUFFLED and not _uses_wgmma(rows.shape[0]):
            x_block = _in_mma_order(x_block)
            block = _in_mma_order(block)
        acc = tl.dot(block, x_block.T, acc)
        if _uses_wgmma(rows.shape[0]):
            _wait_for_wgmma()
    return (acc * row_factors(weight, expert, rows, DTYPE)[:, None]).T


@triton.constexpr_function
def _uses_wgmma(num_left_rows):
    """Whether a dot takes Hopper's asynchronous instruction, given tiles of four warps or more."""
    has_capability = tl.target_info.cuda_capability_geq
    return num_left_rows >= 64 and has_capability(9) and not has_capability(10)


@triton.jit
def _wait_for_wgmma():
    """Waits until the tensor cores have read their operands.

    Triton lets them run on into the loop's next turn, where the assembler may already reuse the
    registers that hold the weights. Results were then wrong now and then.
    """
    tl.inline_asm_elementwise(
        "wgmma.wait_group.sync.aligned 0; mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1
    )


@triton.jit
def _in_mma_order(block):
    """Reorders columns so that two pairs of one thread are neighbours, as Triton's MMA wants them.

    With both operands in this order, the product is the same, and no value changes its thread.
    """
    pairs = block.reshape(block.shape[0], block.shape[1] // 16, 2, 4, 2)
    return pairs.permute(0, 1, 3, 2, 4).reshape(block.shape)


@triton.jit
def _block_scaled_tile(
    x, x_ptrs, x_rows, mask_m, weight, expert, rows, start_n, start_k, end_k,
    BLOCK_K: tl.constexpr, IS_GATED: tl.constexpr, SWAP: tl.constexpr,
):  # fmt: skip
    """W8A8 with a scale for each group of inputs, which BLOCK_K must divide."""
    BLOCK_M: tl.constexpr = x_rows.shape[0]
    BLOCK_N: tl.constexpr = rows.shape[0]
    NUM_GROUPS: tl.constexpr = (weight.K + weight.GROUP_SIZE - 1) // weight.GROUP_SIZE
    # With one scale for all the rows, or the gate's and the up's, scaling takes half the work.
    IS_UNIFORM: tl.constexpr = weight.BLOCK_ROWS % (BLOCK_N // 2 if IS_GATED else BLOCK_N) == 0
    DOT_DTYPE: tl.constexpr = tl.int32 if weight.CODE_TYPE == "int8" else tl.float32
    weight_ptrs = _row_pointers(weight, expert, rows)
    scale_ptrs = weight.scales + expert * NUM_GROUPS * weight.N
    scale_ptrs += start_n if IS_UNIFORM else rows
    up_offset = weight.N // 2 if IS_GATED and IS_UNIFORM else 0
    is_up = tl.arange(0, BLOCK_N) // 8 % 2 == 1

    acc = _zeros(BLOCK_M, BLOCK_N, tl.float32, SWAP)
    group = start_k // weight.GROUP_SIZE
    next_scales = tl.load(scale_ptrs + group * weight.N)
    next_up_scales = tl.load(scale_ptrs + group * weight.N + up_offset)
    next_x_scales = tl.load(x.scales + group * x.scales_stride + x_rows, mask=mask_m, other=0)
    for k in range(start_k, end_k, BLOCK_K):
        weight_scales = tl.where(is_up, next_up_scales, next_scales).to(tl.float32)
        x_scales = next_x_scales
        group = tl.minimum((k + BLOCK_K) // weight.GROUP_SIZE, NUM_GROUPS - 1)
        next_scales = tl.load(scale_ptrs + group * weight.N)
        next_up_scales = tl.load(scale_ptrs + group * weight.N + up_offset)
        next_x_scales = tl.load(x.scales + group * x.scales_stride + x_rows, mask=mask_m, other=0)
        zeros = _zeros(BLOCK_M, BLOCK_N, DOT_DTYPE, SWAP)
        products = _dot_blocks(x_ptrs, mask_m, weight_ptrs, k, zeros, weight.K, BLOCK_K, SWAP)
        if SWAP:
            acc += products * (weight_scales[:, None] * x_scales[None, :])
        else:
            acc += products * (x_scales[:, None] * weight_scales[None, :])
    return _transpose_if(acc, SWAP)


@triton.jit
def _dot_blocks(
    x_ptrs, mask_m, weight_ptrs, k, acc, K: tl.constexpr, BLOCK_K: tl.constexpr, SWAP: tl.constexpr
):
    x_block = _load_input(x_ptrs, mask_m, k, K, BLOCK_K)
    block = load_columns(weight_ptrs, k, K, BLOCK_K)
    if SWAP:
        acc = tl.dot(block, x_block.T, acc, out_dtype=acc.dtype)
    else:
        acc = tl.dot(x_block, block.T, acc, out_dtype=acc.dtype)
    return acc


@triton.jit
def _load_input(x_ptrs, mask_m, start_k, K: tl.constexpr, BLOCK_K: tl.constexpr):
    columns = tl.multiple_of(start_k, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
    mask = mask_m[:, None]
    if K % BLOCK_K:
        mask &= columns < K
    return tl.load(x_ptrs + columns, mask=mask, other=0.0)


@triton.jit
def _row_pointers(weight, expert, rows):
    return weight.codes + (rows + expert * weight.N).to(tl.int64)[:, None] * weight.K


@triton.jit
def _zeros(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DTYPE: tl.constexpr, SWAP: tl.constexpr):
    return _transpose_if(tl.zeros([BLOCK_M, BLOCK_N], DTYPE), SWAP)


@triton.jit
def _transpose_if(tile, CONDITION: tl.constexpr):
    if CONDITION:
        tile = tile.T
    return tile
