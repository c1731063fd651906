"""A GEMM on Hopper's TMA, which can end in a gated activation.

There is no split-K, so each output is summed in one order, whatever the number of rows.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.pdl import pdl_wait_then_launch, supports_pdl
from appliance.kernels.cuda.target import num_sms
from appliance.protocol.plan import cdiv


class GemmConfig(NamedTuple):
    """The tile shape and launch options of a GEMM of [M, K] by [N, K]."""

    block_m: int
    block_n: int  # With an activation, half are the gate's and half the up's.
    block_k: int
    num_warps: int
    num_stages: int


LARGE_TILES = GemmConfig(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=4)


def gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    config: GemmConfig,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns x @ weight.T + bias. With an activation, `weight` is the gate's rows and the up's."""
    num_rows, in_features = x.shape
    num_matrices = 2 if activation else 1
    out_features = len(weight) // num_matrices
    block_m = config.block_m
    block_n = config.block_n // num_matrices
    block_k = config.block_k
    x = x.contiguous()
    out = x.new_empty(num_rows, out_features, dtype=out_dtype)
    matrices = weight.view(num_matrices, out_features, in_features)

    num_tiles_m = cdiv(num_rows, block_m)
    num_tiles_n = cdiv(out_features, block_n)
    num_programs = num_tiles_m * num_tiles_n
    half_weight_desc = out_desc = None
    # A persistent program loads for its next tile while TMA stores the last.
    is_persistent = activation is not None and config == LARGE_TILES and out_features % 8 == 0
    if is_persistent:
        num_programs = min(num_programs, num_sms(x.device))
        num_tiles_n = _num_full_tiles_n(num_tiles_m, num_tiles_n, num_programs)
        half_block = [num_matrices, block_n // 2, block_k]
        half_weight_desc = TensorDescriptor.from_tensor(matrices, half_block)
        out_desc = TensorDescriptor.from_tensor(out, [block_m, block_n])

    x_uses_tma = num_rows >= block_m  # TMA is slow to fill in rows that are missing.
    _gemm_kernel[(num_programs,)](
        TensorDescriptor.from_tensor(x, [block_m, block_k]) if x_uses_tma else x,
        TensorDescriptor.from_tensor(matrices, [num_matrices, block_n, block_k]),
        half_weight_desc,
        bias,
        out,
        out_desc,
        M=num_rows,
        num_tiles_n=num_tiles_n,
        N=out_features,
        K=in_features,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        X_IS_POINTER=not x_uses_tma,
        **activation_arguments(activation),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=supports_pdl(),
    )
    return out


def gated_gemm_utilization(x: Tensor, weight: Tensor) -> float:
    """Returns the share of the SMs' time that a gated GEMM with `LARGE_TILES` keeps busy."""
    num_tiles_m = cdiv(len(x), LARGE_TILES.block_m)
    num_tiles_n = cdiv(len(weight), LARGE_TILES.block_n)
    sms = num_sms(x.device)
    num_full_tiles_n = _num_full_tiles_n(num_tiles_m, num_tiles_n, sms)
    num_waves: float = cdiv(num_tiles_m * num_full_tiles_n, sms)
    if num_full_tiles_n < num_tiles_n:
        num_waves += 0.5
    return num_tiles_m * num_tiles_n / sms / num_waves


def _num_full_tiles_n(num_tiles_m: int, num_tiles_n: int, num_programs: int) -> int:
    """Returns how many columns of tiles run at full width.

    If the last wave would leave half the SMs idle, its tiles are cut in two to give those work.
    """
    num_full_waves = num_tiles_m * num_tiles_n // num_programs
    num_full = num_full_waves * num_programs // num_tiles_m
    num_half_tiles = 2 * num_tiles_m * (num_tiles_n - num_full)
    return num_full if num_full and num_half_tiles <= num_programs else num_tiles_n


@triton.jit(do_not_specialize=["M", "num_tiles_n"])
def _gemm_kernel(
    x,
    weight_desc,
    half_weight_desc,
    bias_ptr,
    out_ptr,
    out_desc,
    M,
    num_tiles_n,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_IS_POINTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes out = activation(x @ weight.T + bias).

    Grid: (tiles,), or if there is an `out_desc`, persistent: (at most the SMs,). The outputs past
    `num_tiles_n` full tiles then go in tiles of half the width, at most one for each program.

    x:      [M, K], as a pointer or a TMA descriptor.
    weight: [1, N, K], or with an activation [2, N, K]: gate, then up. Its two descriptors load
            blocks of BLOCK_N and of BLOCK_N // 2 outputs.
    bias:   [N] or [2 * N] likewise, or None.
    out:    [M, N]
    """
    GROUP_M: tl.constexpr = 16  # Tiles of rows that go through the weight together, for the L2.
    IS_PERSISTENT: tl.constexpr = out_desc is not None
    num_tiles_m = tl.cdiv(M, BLOCK_M)
    pdl_wait_then_launch()
    for tile in tl.range(
        tl.program_id(0), num_tiles_m * num_tiles_n, tl.num_programs(0), flatten=IS_PERSISTENT
    ):
        group = tile // (GROUP_M * num_tiles_n)
        tile_in_group = tile % (GROUP_M * num_tiles_n)
        group_size_m = tl.minimum(num_tiles_m - group * GROUP_M, GROUP_M)
        start_m = (group * GROUP_M + tile_in_group % group_size_m) * BLOCK_M
        start_n = tile_in_group // group_size_m * BLOCK_N
        _compute_tile(
            x, weight_desc, bias_ptr, out_ptr, out_desc, M, start_m, start_n,
            N, K, BLOCK_M, BLOCK_N, BLOCK_K, X_IS_POINTER, ACTIVATION, SLOPE, LIMIT,
        )  # fmt: skip
    if IS_PERSISTENT:
        # The last programs have had the fewest full tiles, so they take the first half tiles.
        half_tile = tl.num_programs(0) - 1 - tl.program_id(0)
        half_start_n = num_tiles_n * BLOCK_N + half_tile // num_tiles_m * (BLOCK_N // 2)
        if half_start_n < N:
            half_start_m = half_tile % num_tiles_m * BLOCK_M
            _compute_tile(
                x, half_weight_desc, bias_ptr, out_ptr, None, M, half_start_m, half_start_n,
                N, K, BLOCK_M, BLOCK_N // 2, BLOCK_K, X_IS_POINTER, ACTIVATION, SLOPE, LIMIT,
            )  # fmt: skip


@triton.jit
def _compute_tile(
    x,
    weight_desc,
    bias_ptr,
    out_ptr,
    out_desc,
    M,
    start_m,
    start_n,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    X_IS_POINTER: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes and stores the [BLOCK_M, BLOCK_N] outputs from (start_m, start_n) on."""
    ACC_N: tl.constexpr = BLOCK_N * (1 if ACTIVATION == "" else 2)
    DTYPE: tl.constexpr = weight_desc.dtype
    offs_m = start_m + tl.arange(0, BLOCK_M)[:, None]
    offs_n = start_n + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.zeros([BLOCK_M, ACC_N], tl.float32)
    for start_k in range(0, K, BLOCK_K):
        if X_IS_POINTER:
            offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
            x_block = tl.load(x + offs_m * K + offs_k, mask=(offs_m < M) & (offs_k < K), other=0)
        else:
            x_block = x.load([start_m, start_k])
        weight_block = weight_desc.load([0, start_n, start_k]).reshape(ACC_N, BLOCK_K)
        acc = tl.dot(x_block, weight_block.T, acc)
    if ACTIVATION == "":
        out = _add_bias(acc, bias_ptr, offs_n, 0, N)
    else:
        gate, up = acc.reshape(BLOCK_M, 2, BLOCK_N).permute(0, 2, 1).split()
        # Rounded as in a step with LoRA, where the GEMM and the activation are separate kernels.
        gate = _add_bias(gate, bias_ptr, offs_n, 0, N).to(DTYPE).to(tl.float32)
        up = _add_bias(up, bias_ptr, offs_n, N, N).to(DTYPE).to(tl.float32)
        out = gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT)
    if out_desc is not None:
        out_desc.store([start_m, start_n], out.to(DTYPE))
    else:
        mask = (offs_m < M) & (offs_n < N)
        tl.store(out_ptr + offs_m.to(tl.int64) * N + offs_n, out, mask=mask)


@triton.jit
def _add_bias(acc, bias_ptr, offs_n, BIAS_OFFSET: tl.constexpr, N: tl.constexpr):
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + BIAS_OFFSET + offs_n, mask=offs_n < N, other=0)
    return acc
