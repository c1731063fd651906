"""The GEMM for quantized weights, with split-K and a fused gated activation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments
from appliance.kernels.cuda.gemm_tile import GemmInput, TileConfig, gemm_tile, store_tile
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait, supports_pdl
from appliance.kernels.cuda.quantized.dequantize import load_block, row_factors
from appliance.kernels.cuda.quantized.repack import Repacked
from appliance.protocol.plan import cdiv

_DEQUANTIZE_BLOCK_N = 32
_DEQUANTIZE_BLOCK_K = 256


def quantized_gemm(
    x: GemmInput,
    weight: Repacked,
    bias: Tensor | None,
    activation: Activation | None,
    out_dtype: torch.dtype,
    config: TileConfig,
    num_splits: int,
) -> Tensor:
    """Returns x @ weight.T + bias. With an activation, `weight` is the gate's rows and the up's."""
    num_rows = len(x.data)
    weight_rows = len(weight.codes)
    out = x.data.new_empty(num_rows, weight_rows // (2 if activation else 1), dtype=out_dtype)
    num_tiles = cdiv(num_rows, config.block_m) * cdiv(weight_rows, config.block_n)
    partials = None
    if num_splits > 1:
        shape = (num_tiles, num_splits, config.block_m, config.block_n)
        partials = out.new_empty(shape, dtype=torch.float32)
    _quantized_gemm_kernel[(num_tiles * num_splits,)](
        x,
        weight.argument,
        bias,
        out,
        partials,
        weight.tile_counters,
        num_rows,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        NUM_SPLITS=num_splits,
        SWAP=config.swap,
        **activation_arguments(activation),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=supports_pdl(),
    )
    return out


def dequantize(weight: Repacked, dtype: torch.dtype) -> Tensor:
    """Returns a dense layer's matrix in a 16-bit dtype."""
    out = weight.codes.new_empty(len(weight.codes), weight.inputs, dtype=dtype)
    grid = (cdiv(weight.inputs, _DEQUANTIZE_BLOCK_K), cdiv(len(out), _DEQUANTIZE_BLOCK_N))
    _dequantize_kernel[grid](
        weight.argument, out, BLOCK_N=_DEQUANTIZE_BLOCK_N, BLOCK_K=_DEQUANTIZE_BLOCK_K
    )
    return out


@triton.jit(do_not_specialize=["M"])
def _quantized_gemm_kernel(
    x,
    weight,
    bias_ptr,
    out_ptr,
    partials_ptr,
    counters_ptr,
    M,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
    SWAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes out = activation(x @ weight.T + bias).

    Grid: (tiles * NUM_SPLITS,)

    x:        a `GemmInput` of M rows.
    weight:   a `WeightArgument`. With an activation, its rows are the gate's, then the up's.
    bias:     [the weight's rows], or None.
    out:      [M, the weight's rows, or with an activation half of them]
    partials: [tiles, NUM_SPLITS, BLOCK_M, BLOCK_N], or None with one split.
    counters: [tiles] of zeros, which the launch leaves as it found them.
    """
    GROUP_M: tl.constexpr = 16  # Tiles of rows that go through the weight together, for the L2.
    IS_GATED: tl.constexpr = ACTIVATION != ""
    OUT_N: tl.constexpr = BLOCK_N // 2 if IS_GATED else BLOCK_N
    SPLIT_K: tl.constexpr = (
        (weight.K + NUM_SPLITS * BLOCK_K - 1) // (NUM_SPLITS * BLOCK_K) * BLOCK_K
    )
    N = weight.N // 2 if IS_GATED else weight.N
    tile = tl.program_id(0) // NUM_SPLITS
    split = tl.program_id(0) % NUM_SPLITS
    num_tiles_m = tl.cdiv(M, BLOCK_M)
    num_tiles_n = tl.cdiv(N, OUT_N)
    tile_m, tile_n = tl.swizzle2d(
        tile // num_tiles_n, tile % num_tiles_n, num_tiles_m, num_tiles_n, GROUP_M
    )
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    mask_m = offs_m < M
    start_n = tile_n * OUT_N
    start_k = split * SPLIT_K
    end_k = tl.minimum(start_k + SPLIT_K, weight.K)

    pdl_wait()
    acc = gemm_tile(
        x, offs_m, mask_m, weight, 0, start_n, start_k, end_k, BLOCK_N, BLOCK_K, IS_GATED, SWAP
    )
    pdl_launch_dependents()  # Any sooner, and the next kernel's programs would only take room.
    if NUM_SPLITS > 1:
        offsets = tl.arange(0, BLOCK_M)[:, None] * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
        partial_ptrs = partials_ptr + tile * NUM_SPLITS * BLOCK_M * BLOCK_N + offsets
        tl.store(partial_ptrs + split * BLOCK_M * BLOCK_N, acc, mask=mask_m[:, None])
        tl.debug_barrier()
        # The last split to finish adds them all, in one order whichever that is.
        if tl.atomic_add(counters_ptr + tile, 1, sem="acq_rel") < NUM_SPLITS - 1:
            return
        tl.store(counters_ptr + tile, 0)
        acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for each in tl.static_range(NUM_SPLITS):
            acc += tl.load(
                partial_ptrs + each * BLOCK_M * BLOCK_N, mask=mask_m[:, None], cache_modifier=".cg"
            )

    store_tile(acc, weight, 0, bias_ptr, out_ptr, offs_m, mask_m, start_n, ACTIVATION, SLOPE, LIMIT)


@triton.jit
def _dequantize_kernel(weight, out_ptr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr):
    """Writes a `WeightArgument`'s values to `out`, of [rows, K].

    Grid: (blocks of BLOCK_K inputs, blocks of BLOCK_N rows)
    """
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    start_k = tl.program_id(0) * BLOCK_K
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(offs_n, weight.N - 1)
    block = load_block(weight, 0, rows, start_k, BLOCK_K, DTYPE)
    values = block * row_factors(weight, 0, rows, DTYPE)[:, None]
    offs_k = start_k + tl.arange(0, BLOCK_K)[None, :]
    mask = (offs_n[:, None] < weight.N) & (offs_k < weight.K)
    tl.store(out_ptr + offs_n.to(tl.int64)[:, None] * weight.K + offs_k, values, mask=mask)
