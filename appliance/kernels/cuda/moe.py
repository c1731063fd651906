"""Fused MoE: the routed experts as two grouped GEMMs.

A pair is a token and one of its experts, numbered token * top_k + choice. A tile is up to BLOCK_M
pairs of one expert. Programs find their tiles on the device, so one graph serves any routing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments, gated_activation
from appliance.kernels.cuda.gemm import GemmConfig
from appliance.kernels.cuda.pdl import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_then_launch,
    supports_pdl,
)
from appliance.kernels.cuda.quantized import gemm_tile, weight_arguments
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.interface import ExpertWeights
from appliance.protocol.plan import cdiv

_SUM_BLOCK_N = 1024


def fused_moe(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    weights: ExpertWeights,
    activation: Activation,
    dense: Tensor | None = None,
    config: GemmConfig | None = None,
) -> Tensor:
    """Implements `Kernels.fused_moe`. `config` replaces the tiles that would suit the load."""
    num_tokens, hidden_size = x.shape
    top_k = chosen.shape[1]
    num_pairs = chosen.numel()
    num_experts = weights.count
    config = config or _choose_config(num_tokens, num_pairs / num_experts, weights)

    if num_tokens > 1:
        expert_pairs, pair_counts = _group_pairs(chosen, num_experts)
        max_tiles = min(num_pairs // config.block_m + num_experts, num_pairs)
    else:  # Each pair of a single token is a tile, so there is nothing to group.
        expert_pairs = chosen
        pair_counts = None
        max_tiles = num_pairs
    gemm_arguments = {
        "expert_pairs_ptr": expert_pairs,
        "pair_counts_ptr": pair_counts,
        "num_tokens": num_tokens,
        "NUM_EXPERTS": num_experts,
        "BLOCK_E": next_power_of_2(num_experts),
        "BLOCK_M": config.block_m,
        "BLOCK_N": config.block_n,
        "num_warps": config.num_warps,
        "num_stages": config.num_stages,
        "launch_pdl": supports_pdl(),
    }

    intermediate = x.new_empty(num_pairs, weights.width)
    pair_outputs = x.new_empty(num_pairs, hidden_size)
    out = torch.empty_like(x)
    _moe_gate_up_kernel[(cdiv(2 * weights.width, config.block_n), max_tiles)](
        x,
        weights.up_bias,
        intermediate,
        TOP_K=top_k,
        N=weights.width,
        **gemm_arguments,
        **weight_arguments(weights.up, config.block_k),
        **activation_arguments(activation),
    )
    _moe_down_kernel[(cdiv(hidden_size, config.block_n), max_tiles)](
        intermediate,
        weights.down_bias,
        pair_outputs,
        N=hidden_size,
        **gemm_arguments,
        **weight_arguments(weights.down, config.block_k),
    )
    _moe_sum_kernel[(num_tokens, cdiv(hidden_size, _SUM_BLOCK_N))](
        pair_outputs,
        chosen,
        shares,
        dense,
        out,
        NUM_EXPERTS=num_experts,
        TOP_K=top_k,
        N=hidden_size,
        BLOCK_N=_SUM_BLOCK_N,
        launch_pdl=supports_pdl(),
    )
    return out


def _choose_config(num_tokens: int, pairs_per_expert: float, weights: ExpertWeights) -> GemmConfig:
    if not isinstance(weights.up, Tensor):
        block_m = 16 if pairs_per_expert <= 16 else 64
        return GemmConfig(block_m=block_m, block_n=64, block_k=64, num_warps=4, num_stages=3)
    if num_tokens == 1:
        return GemmConfig(block_m=16, block_n=32, block_k=128, num_warps=2, num_stages=6)
    if pairs_per_expert <= 8:
        return GemmConfig(block_m=16, block_n=64, block_k=128, num_warps=4, num_stages=3)
    if pairs_per_expert <= 96:
        return GemmConfig(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=3)
    return GemmConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3)


def _group_pairs(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """Returns the pairs of each expert, and how many each has."""
    num_tokens = topk_ids.shape[0]
    num_pairs = topk_ids.numel()
    expert_pairs = topk_ids.new_empty(num_experts * num_tokens, dtype=torch.int32)
    pair_counts = topk_ids.new_empty(num_experts, dtype=torch.int32)
    _moe_group_pairs_kernel[(num_experts,)](
        topk_ids,
        expert_pairs,
        pair_counts,
        num_pairs,
        num_tokens,
        BLOCK_P=512 if num_pairs <= 512 else 4096,
        launch_pdl=supports_pdl(),
    )
    return expert_pairs, pair_counts


@triton.jit(do_not_specialize=["num_pairs", "num_tokens"])
def _moe_group_pairs_kernel(
    topk_ids_ptr, expert_pairs_ptr, pair_counts_ptr, num_pairs, num_tokens, BLOCK_P: tl.constexpr
):
    """Lists the pairs of each expert, in order.

    Grid: (experts,)

    topk_ids:     [num_pairs]
    expert_pairs: [experts, num_tokens], written. An expert has at most one pair of each token.
    pair_counts:  [experts], written.
    """
    expert = tl.program_id(0)
    num_found = 0
    pdl_wait_then_launch()
    for start in range(0, num_pairs, BLOCK_P):
        pairs = start + tl.arange(0, BLOCK_P)
        experts = tl.load(topk_ids_ptr + pairs, mask=pairs < num_pairs, other=-1)
        matches = (experts == expert).to(tl.int32)
        mask = matches > 0
        next_free_ptr = expert_pairs_ptr + expert * num_tokens + num_found
        tl.store(next_free_ptr + tl.cumsum(matches, 0) - 1, pairs, mask=mask)
        num_found += tl.sum(matches)
    tl.store(pair_counts_ptr + expert, num_found)


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_gate_up_kernel(
    x_ptr,
    bias_ptr,
    out_ptr,
    expert_pairs_ptr,
    pair_counts_ptr,
    num_tokens,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    TOP_K: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes each pair's activation(x @ gate.T) * (x @ up.T), with its expert's weights.

    Grid: (blocks of BLOCK_N // 2 outputs, the most tiles that any routing can make)

    x:      [num_tokens, K]
    weight: [NUM_EXPERTS, 2, N, K]: gate, then up. It may be quantized, as `gemm_tile` reads it.
    bias:   [NUM_EXPERTS, 2, N], or None.
    out:    [pairs, N]
    """
    expert, pairs, mask_m = _find_tile(
        expert_pairs_ptr, pair_counts_ptr, num_tokens, NUM_EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert < NUM_EXPERTS:
        HALF_N: tl.constexpr = BLOCK_N // 2
        start_n = tl.program_id(0) * HALF_N
        columns = tl.arange(0, BLOCK_N)  # Even ones are the gate's, and odd ones the up's.
        weight_rows = (expert * 2 + columns % 2) * N + tl.minimum(start_n + columns // 2, N - 1)
        x_row_ptrs = x_ptr + pairs // TOP_K * K
        offs_n = start_n + tl.arange(0, HALF_N)[None, :]
        acc = gemm_tile(
            x_row_ptrs, mask_m, weight_rows, bias_ptr,
            weight_ptr, scales_ptr, zeros_ptr, K, BITS, GROUP_SIZE, BLOCK_K,
        )  # fmt: skip
        gate, up = tl.split(tl.reshape(acc, BLOCK_M, HALF_N, 2))
        out = gated_activation(gate, up, ACTIVATION, SLOPE, LIMIT)
        tl.store(out_ptr + pairs * N + offs_n, out, mask=mask_m & (offs_n < N))


@triton.jit(do_not_specialize=["num_tokens"])
def _moe_down_kernel(
    x_ptr,
    bias_ptr,
    out_ptr,
    expert_pairs_ptr,
    pair_counts_ptr,
    num_tokens,
    weight_ptr,
    scales_ptr,
    zeros_ptr,
    NUM_EXPERTS: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Computes each pair's x @ down.T, with its expert's weights.

    Grid: (blocks of BLOCK_N outputs, the most tiles that any routing can make)

    x:      [pairs, K]
    weight: [NUM_EXPERTS, N, K]. It may be quantized, as `gemm_tile` reads it.
    bias:   [NUM_EXPERTS, N], or None.
    out:    [pairs, N]
    """
    expert, pairs, mask_m = _find_tile(
        expert_pairs_ptr, pair_counts_ptr, num_tokens, NUM_EXPERTS, BLOCK_E, BLOCK_M
    )
    if expert < NUM_EXPERTS:
        offs_n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
        x_row_ptrs = x_ptr + pairs * K
        weight_rows = expert * N + tl.minimum(offs_n, N - 1)
        acc = gemm_tile(
            x_row_ptrs, mask_m, weight_rows, bias_ptr,
            weight_ptr, scales_ptr, zeros_ptr, K, BITS, GROUP_SIZE, BLOCK_K,
        )  # fmt: skip
        tl.store(out_ptr + pairs * N + offs_n[None, :], acc, mask=mask_m & (offs_n[None, :] < N))


@triton.jit
def _find_tile(
    expert_pairs_ptr,
    pair_counts_ptr,
    num_tokens,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    """Returns this program's expert, and its pairs and their mask as [BLOCK_M, 1].

    The expert is NUM_EXPERTS or more if the program has no tile. `expert_pairs` and `pair_counts`
    are those of `_moe_group_pairs_kernel`. For a single token they are its top-k ids and None.
    """
    tile = tl.program_id(1)
    offs_m = tl.arange(0, BLOCK_M)[:, None]
    pdl_wait_then_launch()
    if pair_counts_ptr is None:
        expert = tl.load(expert_pairs_ptr + tile)
        pairs = tile + tl.zeros_like(offs_m)
        mask_m = offs_m == 0
    else:
        offs_e = tl.arange(0, BLOCK_E)
        pair_counts = tl.load(pair_counts_ptr + offs_e, mask=offs_e < NUM_EXPERTS, other=0)
        tile_counts = tl.cdiv(pair_counts, BLOCK_M)
        is_earlier_expert = tl.cumsum(tile_counts, 0) <= tile
        expert = tl.sum(is_earlier_expert.to(tl.int32))
        first_tile = tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
        offs_m += (tile - first_tile) * BLOCK_M
        mask_m = offs_m < tl.sum(tl.where(offs_e == expert, pair_counts, 0))
        pairs = tl.load(expert_pairs_ptr + expert * num_tokens + offs_m, mask=mask_m, other=0)
    return expert.to(tl.int64), pairs.to(tl.int64), mask_m


@triton.jit
def _moe_sum_kernel(
    pair_outputs_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    shared_output_ptr,
    out_ptr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Computes each token's weighted sum of its experts' outputs, plus the shared expert's.

    An id of NUM_EXPERTS is another rank's expert, and adds nothing.

    Grid: (tokens, blocks of BLOCK_N columns)

    pair_outputs:           [tokens, TOP_K, N]
    topk_ids, topk_weights: [tokens, TOP_K]
    shared_output:          [tokens, N], or None.
    out:                    [tokens, N]
    """
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    acc = tl.zeros([BLOCK_N], tl.float32)
    pdl_launch_dependents()
    pdl_wait()
    if shared_output_ptr is not None:
        acc += tl.load(shared_output_ptr + token * N + offs_n, mask=mask, other=0)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        pair_output = tl.load(pair_outputs_ptr + pair * N + offs_n, mask=mask, other=0)
        is_local = tl.load(topk_ids_ptr + pair) < NUM_EXPERTS
        acc += tl.where(is_local, pair_output * tl.load(topk_weights_ptr + pair), 0)
    tl.store(out_ptr + token * N + offs_n, acc, mask=mask)
