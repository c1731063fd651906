"""The layout in which the CUDA kernels read a quantized weight, and how they are handed one."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from appliance.kernels.cuda.target import HOPPER, major_capability
from appliance.kernels.interface import FP8, Quantized
from appliance.protocol.plan import cdiv

_SHUFFLE_COLUMNS = 32  # 4-bit codes change places only within runs of this many.
_MAX_SPLIT_TILES = 1024  # A GEMM with more tiles fills any GPU without split-K.
_CUBLAS_BLOCK = 128
_REPACKED_BYTES = 1 << 24  # At a time, which bounds the memory that repacking takes.


class WeightArgument(NamedTuple):
    """A weight as one argument of a Triton kernel. A dense layer's has one expert."""

    codes: Tensor  # [experts, N, K]. Two 4-bit codes share a byte.
    scales: Tensor | None  # [experts, groups, N]
    zeros: Tensor | None  # Likewise.
    row_scales: Tensor | None  # [experts, N]
    N: tl.constexpr
    K: tl.constexpr
    CODE_TYPE: tl.constexpr  # A `CodeType`, or "" for a weight that is not quantized.
    BITS: tl.constexpr
    GROUP_SIZE: tl.constexpr  # 0 is all.
    BLOCK_ROWS: tl.constexpr  # Rows that have equal scales.
    IS_SHUFFLED: tl.constexpr  # The codes are in the order that `_shuffle` gives.


@dataclass(frozen=True, kw_only=True)
class Repacked(Quantized):
    """A quantized weight whose tensors hold the layout of `argument`, whatever their shapes."""

    argument: WeightArgument
    # For each tile of a split-K GEMM, the splits that have finished. All are 0 between launches.
    tile_counters: Tensor
    # [outputs / 128, inputs / 128]: a copy of scales by block for cuBLAS, if it can take them.
    block_scales: Tensor | None


def repack(weight: Quantized, num_experts: int) -> Repacked:
    num_rows = len(weight.codes) // num_experts
    block_scales = _block_scales(weight) if num_experts == 1 else None
    for per_group in weight.scales, weight.zeros:
        if per_group is not None and per_group.shape[1] > 1:
            by_expert = per_group.view(num_experts, num_rows, -1)
            per_group.copy_(by_expert.transpose(1, 2).contiguous().view_as(per_group))
    is_shuffled = weight.bits == 4 and weight.inputs % _SHUFFLE_COLUMNS == 0
    if is_shuffled:
        for rows in weight.codes.split(cdiv(_REPACKED_BYTES, weight.codes.shape[1])):
            rows.copy_(_shuffle(rows))
    codes = weight.codes
    if weight.quantizes_input or weight.code_type == "int8":
        codes = codes.view(input_dtype(weight))
    argument = WeightArgument(
        codes=codes,
        scales=weight.scales,
        zeros=weight.zeros,
        row_scales=weight.row_scales,
        N=tl.constexpr(num_rows),
        K=tl.constexpr(weight.inputs),
        CODE_TYPE=tl.constexpr(weight.code_type),
        BITS=tl.constexpr(weight.bits),
        GROUP_SIZE=tl.constexpr(weight.group),
        BLOCK_ROWS=tl.constexpr(weight.block_rows),
        IS_SHUFFLED=tl.constexpr(is_shuffled),
    )
    counters = codes.new_zeros(_MAX_SPLIT_TILES, dtype=torch.int32)
    return Repacked(
        **vars(weight), argument=argument, tile_counters=counters, block_scales=block_scales
    )


def weight_argument(weight: Tensor | Quantized, num_experts: int) -> WeightArgument:
    """Returns the kernel's argument for a repacked weight, or for one that is not quantized."""
    if isinstance(weight, Repacked):
        return weight.argument
    assert isinstance(weight, Tensor)
    return WeightArgument(
        codes=weight,
        scales=None,
        zeros=None,
        row_scales=None,
        N=tl.constexpr(len(weight) // num_experts),
        K=tl.constexpr(weight.shape[1]),
        CODE_TYPE=tl.constexpr(""),
        BITS=tl.constexpr(16),
        GROUP_SIZE=tl.constexpr(0),
        BLOCK_ROWS=tl.constexpr(1),
        IS_SHUFFLED=tl.constexpr(value=False),
    )


def input_dtype(weight: Quantized) -> torch.dtype:
    """Returns the type of a W8A8 GEMM's two operands."""
    return FP8 if weight.code_type == "fp8" else torch.int8


def _block_scales(weight: Quantized) -> Tensor | None:
    is_square = weight.group == _CUBLAS_BLOCK and weight.block_rows % _CUBLAS_BLOCK == 0
    is_aligned = weight.inputs % (4 * _CUBLAS_BLOCK) == 0  # A row of scales is whole 16 bytes.
    if weight.quantizes_input and is_square and is_aligned and major_capability() == HOPPER:
        return weight.scales[::_CUBLAS_BLOCK].clone(memory_format=torch.contiguous_format)
    return None


def _shuffle(codes: Tensor) -> Tensor:
    """Reorders 4-bit codes, so that each 32-bit word holds those of one thread of a tensor core.

    Four threads take turns along a row, with two neighbouring columns each. A thread converts
    those at once, so they lie at the same place in the word's two halves.
    """
    columns = torch.stack([codes & 15, codes >> 4], dim=2)
    columns = columns.view(-1, 4, 4, 2)  # By run, turn, thread, and half of the pair.
    nibbles = columns.permute(0, 2, 3, 1).reshape(-1, 2)
    return (nibbles[:, 0] | (nibbles[:, 1] << 4)).view_as(codes)
