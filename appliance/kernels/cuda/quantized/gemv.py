"""The GEMV for a single token and a W8A8 weight, which also quantizes the token.

Like the 16-bit GEMV it fuses the norm before it and the activation after it, and loads weights
while the kernel before it still runs. Quantizing makes the input costlier to prepare, and there
are half the bytes to hide that behind. So a program prepares it once, for many blocks of rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.gemv import FusedNorm, load_input_row, norm_arguments
from appliance.kernels.cuda.pdl import pdl_wait_then_launch, supports_pdl
from appliance.kernels.cuda.quantized.dequantize import multiply_pairs
from appliance.kernels.cuda.quantized.inputs import quantize_groups
from appliance.kernels.cuda.quantized.repack import Repacked
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.device_profile import device_profile
from appliance.protocol.plan import cdiv

_CHUNK = tl.constexpr(16)  # The neighbouring columns that one thread loads at once.


def w8a8_gemv(
    x: Tensor,
    weight: Repacked,
    bias: Tensor | None,
    activation: Activation | None = None,
    fused_norm: FusedNorm | None = None,
) -> Tensor:
    """Returns x @ weight.T + bias. With an activation, `weight` is the gate's rows and the up's."""
    num_rows = len(weight.codes)
    block_k = max(next_power_of_2(weight.inputs), weight.group)
    block_n, num_warps, programs_per_sm = _program_size(block_k)
    num_programs = min(cdiv(num_rows, block_n), programs_per_sm * device_profile(x.device).num_sms)
    out = x.new_empty(1, num_rows // 2 if activation else num_rows)
    _w8a8_gemv_kernel[(num_programs,)](
        x,
        weight.argument,
        weight.input_scales,
        bias,
        out,
        **norm_arguments(fused_norm),
        **activation_arguments(activation),
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=num_warps,
        launch_pdl=supports_pdl(),
    )
    return out


def _program_size(block_k: int) -> tuple[int, int, int]:
    """Returns the rows in a block, the warps of a program, and the programs for each SM."""
    if block_k <= 4096:
        return min(16384 // block_k, 16), 4, 4
    return 32768 // block_k, 8, 2


@triton.jit
def _w8a8_gemv_kernel(
    x_ptr,
    weight,
    static_scale_ptr,
    bias_ptr,
    out_ptr,
    residual_ptr,
    norm_weight_ptr,
    new_residual_ptr,
    normed_ptr,
    eps,
    SCALE: tl.constexpr,
    NORM_WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes out = activation(quantize(norm(x * SCALE + residual)) @ weight.T + bias).

    Grid: (any,). The programs take blocks of BLOCK_N of the weight's rows in turn.

    x:            [1, K]
    weight:       a `WeightArgument`, whose group size is a power of two, or 0. 16 divides K.
    static_scale: [1], or None for dynamic scales.
    bias:         [the weight's rows], or None.
    out:          [1, the weight's rows, or with an activation half of them]

    The norm's tensors are as in `load_input_row`.
    """
    IS_GATED: tl.constexpr = ACTIVATION != ""
    GROUP_SIZE: tl.constexpr = weight.GROUP_SIZE if weight.GROUP_SIZE else BLOCK_K
    NUM_CHUNKS: tl.constexpr = BLOCK_K // _CHUNK
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    first_start = tl.program_id(0) * BLOCK_N
    stride = tl.num_programs(0) * BLOCK_N
    next_words, next_scales = _load_block(weight, first_start, BLOCK_N, BLOCK_K, IS_GATED)
    norm_weight = None
    if norm_weight_ptr is not None:
        norm_weight = tl.load(norm_weight_ptr + offs_k, mask=offs_k < weight.K, other=0)
    pdl_wait_then_launch()

    x, inv_rms = load_input_row(
        x_ptr, residual_ptr, norm_weight, new_residual_ptr, normed_ptr, eps, 0, offs_k,
        SCALE, NORM_WEIGHT_OFFSET, weight.K,
    )  # fmt: skip
    groups = (x * inv_rms).reshape(BLOCK_K // GROUP_SIZE, GROUP_SIZE)
    x_codes, x_scales = quantize_groups(groups, static_scale_ptr, weight.codes.dtype.element_ty)
    x_words = _to_words(x_codes)
    x_scales = x_scales[:, None]
    if weight.GROUP_SIZE:
        x_scales = x_scales.broadcast_to(BLOCK_K // GROUP_SIZE, GROUP_SIZE // _CHUNK)
        x_scales = x_scales.reshape(1, NUM_CHUNKS)

    for start in range(first_start, weight.N, stride):
        words = next_words
        scales = next_scales * x_scales
        next_words, next_scales = _load_block(weight, start + stride, BLOCK_N, BLOCK_K, IS_GATED)
        if weight.CODE_TYPE == "fp8":
            sums = _dot_fp8_chunks(words, x_words)
        else:
            sums = _dot_int8_chunks(words, x_words)
        out = tl.sum(sums * scales, axis=1)
        index = start + tl.arange(0, BLOCK_N)
        if bias_ptr is not None:
            out += tl.load(bias_ptr + _rows(weight, index, IS_GATED), mask=index < weight.N)
        if IS_GATED:
            gate, up = out.reshape(BLOCK_N // 2, 2).split()
            out = gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT)
            offs_n = start // 2 + tl.arange(0, BLOCK_N // 2)
            tl.store(out_ptr + offs_n, out, mask=offs_n < weight.N // 2)
        else:
            tl.store(out_ptr + index, out, mask=index < weight.N)


@triton.jit
def _rows(weight, index, IS_GATED: tl.constexpr):
    """Returns the rows in the order of the blocks, where the gate's and the up's take turns."""
    if IS_GATED:
        index = index // 2 + index % 2 * (weight.N // 2)
    return index


@triton.jit
def _load_block(
    weight, start, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, IS_GATED: tl.constexpr
):
    """Returns a block's codes, and its scales: one for each row, or for each chunk of a row.

    The codes come as 32-bit words, since a loop would keep each byte in a register of its own.
    """
    index = tl.minimum(start + tl.arange(0, BLOCK_N)[:, None], weight.N - 1)
    rows = _rows(weight, index, IS_GATED)
    offs_k = tl.arange(0, BLOCK_K // 4)[None, :]
    word_ptrs = weight.codes.to(tl.pointer_type(tl.int32)) + rows.to(tl.int64) * (weight.K // 4)
    mask = offs_k < weight.K // 4
    words = tl.load(word_ptrs + offs_k, mask=mask, other=0, eviction_policy="evict_first")
    if weight.GROUP_SIZE:
        columns = tl.arange(0, BLOCK_K // _CHUNK)[None, :] * _CHUNK
        scale_ptrs = weight.scales + columns // weight.GROUP_SIZE * weight.N + rows
        scales = tl.load(scale_ptrs, mask=columns < weight.K, other=0)
    else:
        scales = tl.load(weight.scales + rows)
    return words, scales


@triton.jit
def _to_words(codes):
    """Packs [groups, columns] of 8-bit codes into one row of 32-bit words."""
    by_word = codes.to(tl.uint8, bitcast=True).to(tl.int32).reshape(1, codes.numel // 4, 4)
    return tl.sum(by_word << (8 * tl.arange(0, 4)), axis=2)


@triton.jit
def _dot_int8_chunks(words, x_words):
    """Returns each chunk's sum of products in float32, as [rows, chunks]."""
    sums = tl.zeros(words.shape, tl.int32)
    for shift in tl.static_range(0, 32, 8):
        sums += (words >> shift).to(tl.int8).to(tl.int32) * (x_words >> shift).to(tl.int8)
    return tl.sum(_by_chunk(sums), axis=2).to(tl.float32)


@triton.jit
def _dot_fp8_chunks(words, x_words):
    """As `_dot_int8_chunks`. It multiplies in float16, whose instructions take two at a time."""
    low, high = _to_float16_pairs(words)
    x_low, x_high = _to_float16_pairs(x_words)
    # With inputs a 32nd as large, the sum of a chunk's products cannot overflow.
    ONE_32ND: tl.constexpr = 0x28002800
    x_low = multiply_pairs(x_low, ONE_32ND, tl.float16)
    x_high = multiply_pairs(x_high, ONE_32ND, tl.float16)
    pairs = tl.inline_asm_elementwise(
        "fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r",
        [high, x_high, multiply_pairs(low, x_low, tl.float16)], tl.int32, is_pure=True, pack=1,
    )  # fmt: skip
    pairs = tl.reduce(_by_chunk(pairs), 2, _add_pairs)
    first = pairs.to(tl.int16).to(tl.float16, bitcast=True)
    second = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return (first.to(tl.float32) + second.to(tl.float32)) * 32


@triton.jit
def _by_chunk(by_word):
    return by_word.reshape(by_word.shape[0], by_word.shape[1] * 4 // _CHUNK, _CHUNK // 4)


@triton.jit
def _to_float16_pairs(words):
    """Converts each word's four FP8 into two registers."""
    return tl.inline_asm_elementwise(
        """{ .reg .b16 low, high; mov.b32 {low, high}, $2;
        cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high; }""",
        "=r,=r,r", [words], (tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _add_pairs(a, b):
    return tl.inline_asm_elementwise(
        "add.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1
    )
