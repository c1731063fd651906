"""A GEMM of a few rows for Hopper, in Gluon, which can end in a gated activation.

Like the GEMV, it loads weights while the kernel before it still runs, which a loop that Triton
pipelines cannot do. The weight is the tensor cores' left operand, so 8 rows are not padded to 64.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.pdl import pdl_launch_dependents, pdl_wait
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import num_sms
from appliance.protocol.plan import cdiv

_BLOCK_N = gl.constexpr(64)
_MIN_BLOCK_M = 8


class _Tuning(NamedTuple):
    """How a program streams its weights."""

    block_k: int
    shared_bytes: int  # For its stages.
    programs_per_sm: int
    lead_bytes: int  # The next kernel may start when so much of the weight is still to come.


# Timed on an H100, in whole layers of Llama 3.1 8B. A plain GEMM's tiles often leave SMs free, on
# which the next GEMM starts.
_PLAIN = _Tuning(256, 220 << 10, programs_per_sm=1, lead_bytes=128 << 10)
_FEW_TILES = _PLAIN._replace(lead_bytes=256 << 10)  # For half the SMs, or fewer.
_GATED = _Tuning(128, 110 << 10, programs_per_sm=2, lead_bytes=0)


def small_gemm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns x @ weight.T + bias. With an activation, `weight` is the gate's rows and the up's."""
    num_rows, in_features = x.shape
    num_matrices = 2 if activation else 1
    out_features = len(weight) // num_matrices
    num_tiles = cdiv(out_features, _BLOCK_N.value)
    sms = num_sms(x.device)
    tuning = _GATED if activation else _FEW_TILES if 2 * num_tiles <= sms else _PLAIN
    block_m = max(next_power_of_2(num_rows), _MIN_BLOCK_M)
    weight_bytes = num_matrices * _BLOCK_N.value * tuning.block_k * x.itemsize
    stage_bytes = weight_bytes + block_m * tuning.block_k * x.itemsize
    num_waves = cdiv(num_tiles, tuning.programs_per_sm * sms)
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16)
    out = x.new_empty(num_rows, out_features, dtype=out_dtype)
    _small_gemm_kernel[(cdiv(num_tiles, num_waves),)](
        TensorDescriptor.from_tensor(x, [block_m, tuning.block_k], layout),
        TensorDescriptor.from_tensor(weight, [_BLOCK_N.value, tuning.block_k], layout),
        bias,
        out,
        num_rows,
        out_features,
        cdiv(in_features, tuning.block_k),
        tuning.lead_bytes // weight_bytes,
        STAGES=tuning.shared_bytes // stage_bytes,
        **activation_arguments(activation),
        num_warps=4,
        launch_pdl=True,
    )
    return out


@gluon.jit(do_not_specialize=["M", "N", "num_blocks_k", "num_lead_blocks"])
def _small_gemm_kernel(
    x_desc,
    weight_desc,
    bias_ptr,
    out_ptr,
    M,
    N,
    num_blocks_k,
    num_lead_blocks,
    STAGES: gl.constexpr,
    ACTIVATION: gl.constexpr,
    SLOPE: gl.constexpr,
    LIMIT: gl.constexpr,
):
    """Computes out = activation(x @ weight.T + bias).

    The blocks of all of a program's tiles pass through one ring of STAGES buffers.

    Grid: persistent, over the tiles of 64 outputs.

    x:      [M, K]
    weight: [N, K], or with an activation [2 * N, K]: gate, then up.
    bias:   [N] or [2 * N] likewise, or None.
    out:    [M, N]
    """
    BLOCK_M: gl.constexpr = x_desc.block_shape[0]
    BLOCK_K: gl.constexpr = x_desc.block_shape[1]
    NUM_MATRICES: gl.constexpr = 1 if ACTIVATION == "" else 2
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK_M, 16])
    inputs = gl.allocate_shared_memory(x_desc.dtype, [STAGES, BLOCK_M, BLOCK_K], x_desc.layout)
    weights = gl.allocate_shared_memory(
        x_desc.dtype, [STAGES * NUM_MATRICES, _BLOCK_N, BLOCK_K], weight_desc.layout
    )
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(barriers.index(index), 1)
    fence_async_shared()

    num_tiles = gl.cdiv(N, _BLOCK_N)
    num_blocks = gl.cdiv(num_tiles - gl.program_id(0), gl.num_programs(0)) * num_blocks_k
    for block in range(gl.minimum(STAGES, num_blocks)):
        _load_weights(weight_desc, weights, barriers, block, num_blocks_k, N, BLOCK_M)
    pdl_wait()
    for block in range(gl.minimum(STAGES, num_blocks)):
        _load_inputs(x_desc, inputs, barriers, block, num_blocks_k)

    count = 0
    for tile in range(gl.program_id(0), num_tiles, gl.num_programs(0)):
        acc = gl.zeros([_BLOCK_N, BLOCK_M], gl.float32, LAYOUT)
        up = gl.zeros_like(acc)
        for _block in range(num_blocks_k):
            if count == gl.maximum(num_blocks - 1 - num_lead_blocks, 0):
                pdl_launch_dependents()
            stage = count % STAGES
            mbarrier.wait(barriers.index(stage), count // STAGES % 2)
            x = inputs.index(stage).permute((1, 0))
            pending = warpgroup_mma(weights.index(stage * NUM_MATRICES), x, acc, is_async=True)
            if NUM_MATRICES == 2:
                pending_up = warpgroup_mma(weights.index(stage * 2 + 1), x, up, is_async=True)
                acc, up = warpgroup_mma_wait(0, [pending, pending_up])
            else:
                acc = warpgroup_mma_wait(0, [pending])
            ahead = count + STAGES
            if ahead < num_blocks:
                _load_weights(weight_desc, weights, barriers, ahead, num_blocks_k, N, BLOCK_M)
                _load_inputs(x_desc, inputs, barriers, ahead, num_blocks_k)
            count += 1

        offs_n = tile * _BLOCK_N + gl.arange(0, _BLOCK_N, gl.SliceLayout(1, LAYOUT))[:, None]
        offs_m = gl.arange(0, BLOCK_M, gl.SliceLayout(0, LAYOUT))[None, :]
        if bias_ptr is not None:
            acc += gl.load(bias_ptr + offs_n, mask=offs_n < N, other=0.0)
            if NUM_MATRICES == 2:
                up += gl.load(bias_ptr + N + offs_n, mask=offs_n < N, other=0.0)
        if NUM_MATRICES == 2:
            acc = gated_activation(acc, up, ACTIVATION, SLOPE, LIMIT)
        gl.store(out_ptr + offs_m * N + offs_n, acc, mask=(offs_m < M) & (offs_n < N))


@gluon.jit
def _load_weights(weight_desc, weights, barriers, block, num_blocks_k, N, BLOCK_M: gl.constexpr):
    """Starts to load one of the program's blocks. Its barrier also waits for `_load_inputs`."""
    STAGES: gl.constexpr = barriers.shape[0]
    NUM_MATRICES: gl.constexpr = weights.shape[0] // STAGES
    BLOCK_K: gl.constexpr = weights.shape[2]
    stage = block % STAGES
    tile = gl.program_id(0) + block // num_blocks_k * gl.num_programs(0)
    mbarrier.expect(barriers.index(stage), (NUM_MATRICES * _BLOCK_N + BLOCK_M) * BLOCK_K * 2)
    for matrix in gl.static_range(NUM_MATRICES):
        tma.async_copy_global_to_shared(
            weight_desc,
            [matrix * N + tile * _BLOCK_N, block % num_blocks_k * BLOCK_K],
            barriers.index(stage),
            weights.index(stage * NUM_MATRICES + matrix),
        )


@gluon.jit
def _load_inputs(x_desc, inputs, barriers, block, num_blocks_k):
    stage = block % barriers.shape[0]
    start_k = block % num_blocks_k * inputs.shape[2]
    tma.async_copy_global_to_shared(
        x_desc, [0, start_k], barriers.index(stage), inputs.index(stage)
    )
