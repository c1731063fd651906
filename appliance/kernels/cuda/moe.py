"""Fused MoE: the routed experts as two grouped GEMMs.

A pair is a token and one of its experts, numbered token * top_k + choice. A tile is up to BLOCK_M
pairs of one expert. Programs find their tiles on the device, so one graph serves any routing.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import activation_arguments
from appliance.kernels.cuda.gemm_tile import GemmInput, TileConfig, gemm_tile, store_tile
from appliance.kernels.cuda.pdl import (
    pdl_launch_dependents,
    pdl_wait,
    pdl_wait_then_launch,
    supports_pdl,
)
from appliance.kernels.cuda.quantized.inputs import quantize
from appliance.kernels.cuda.quantized.repack import weight_argument
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.tile_tuning import moe_config
from appliance.kernels.interface import ExpertWeights, Quantized, SharedOutput
from appliance.protocol.plan import cdiv

_SUM_BLOCK_N = 1024


class _Routing(NamedTuple):
    """Which pairs each expert has, as one argument of a Triton kernel."""

    expert_pairs: Tensor  # Of `_moe_group_pairs_kernel`, or if they are not grouped, the top-k ids.
    pair_counts: Tensor | None  # Likewise, or None.
    NUM_EXPERTS: tl.constexpr
    BLOCK_E: tl.constexpr
    TOP_K: tl.constexpr
    BLOCK_CHOICES: tl.constexpr


def fused_moe(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    weights: ExpertWeights,
    activation: Activation,
    shared: SharedOutput | None = None,
    config: TileConfig | None = None,
) -> Tensor:
    """Implements `Kernels.fused_moe`. `config` replaces the tiles that would suit the load."""
    num_tokens, hidden_size = x.shape
    num_experts = weights.count
    pairs_per_expert = chosen.numel() / num_experts
    up_config = config or moe_config(num_tokens, pairs_per_expert, weights.up)
    down_config = config or moe_config(num_tokens, pairs_per_expert, weights.down)
    routing = _routing(chosen, num_experts, min(up_config.block_m, down_config.block_m))
    gated = activation if activation.is_gated else None
    intermediate = _grouped_gemm(x, chosen, routing, weights.up, weights.up_bias, gated, up_config)
    if not gated:
        intermediate.relu_().square_()
    pair_outputs = _grouped_gemm(
        intermediate, chosen, routing, weights.down, weights.down_bias, None, down_config
    )
    out = torch.empty_like(x)
    _moe_sum_kernel[(num_tokens, cdiv(hidden_size, _SUM_BLOCK_N))](
        pair_outputs,
        chosen,
        shares,
        shared and shared.hidden,
        shared and shared.gate,
        x,
        out,
        NUM_EXPERTS=num_experts,
        TOP_K=chosen.shape[1],
        N=hidden_size,
        BLOCK_N=_SUM_BLOCK_N,
        BLOCK_X=next_power_of_2(hidden_size),
        launch_pdl=supports_pdl(),
    )
    return out


def _routing(topk_ids: Tensor, num_experts: int, block_m: int) -> _Routing:
    """If one tile holds all tokens, programs read the ids themselves, which saves a launch.

    That takes a program for each pair, so with more pairs than experts, too many would be idle.
    """
    num_tokens, top_k = topk_ids.shape
    is_grouped = num_tokens > min(block_m, max(num_experts // top_k, 1))
    expert_pairs, counts = _group_pairs(topk_ids, num_experts) if is_grouped else (topk_ids, None)
    return _Routing(
        expert_pairs=expert_pairs,
        pair_counts=counts,
        NUM_EXPERTS=tl.constexpr(num_experts),
        BLOCK_E=tl.constexpr(next_power_of_2(num_experts)),
        TOP_K=tl.constexpr(top_k),
        BLOCK_CHOICES=tl.constexpr(next_power_of_2(top_k)),
    )


def _grouped_gemm(
    x: Tensor,
    topk_ids: Tensor,
    routing: _Routing,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    activation: Activation | None,
    config: TileConfig,
) -> Tensor:
    """Returns a row for each pair. `x` has a row for each token, or for each pair."""
    num_tokens = len(topk_ids)
    num_pairs = topk_ids.numel()
    num_experts = routing.NUM_EXPERTS.value
    gemm_input = GemmInput(x)
    if isinstance(weight, Quantized) and weight.quantizes_input:
        has_static_scales = weight.input_scales is not None
        gemm_input = quantize(x, weight, experts=topk_ids if has_static_scales else None)
    argument = weight_argument(weight, num_experts)
    num_rows = argument.N.value
    out = x.new_empty(num_pairs, num_rows // 2 if activation else num_rows)
    max_tiles = min(num_pairs // config.block_m + num_experts, num_pairs)
    if routing.pair_counts is None:
        max_tiles = num_pairs
    _moe_gemm_kernel[(cdiv(num_rows, config.block_n), max_tiles)](
        gemm_input,
        argument,
        bias,
        out,
        routing,
        num_tokens,
        PAIRS_PER_ROW=num_pairs // len(gemm_input.data),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        SWAP=config.swap,
        **activation_arguments(activation),
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        launch_pdl=supports_pdl(),
    )
    return out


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
def _moe_gemm_kernel(
    x,
    weight,
    bias_ptr,
    out_ptr,
    routing,
    num_tokens,
    PAIRS_PER_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SWAP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
):
    """Computes each pair's activation(x @ weight.T + bias), with its expert's weight.

    Grid: (blocks of BLOCK_N of an expert's rows, the most tiles that any routing can make)

    x:      a `GemmInput` of pairs / PAIRS_PER_ROW rows.
    weight: a `WeightArgument`. With an activation, an expert's rows are the gate's, then the up's.
    bias:   [experts, an expert's rows], or None.
    out:    [pairs, an expert's rows, or with an activation half of them]
    """
    IS_GATED: tl.constexpr = ACTIVATION != ""
    OUT_N: tl.constexpr = BLOCK_N // 2 if IS_GATED else BLOCK_N
    expert, pairs, mask_m = _find_tile(routing, num_tokens, BLOCK_M)
    if expert < routing.NUM_EXPERTS:
        start_n = tl.program_id(0) * OUT_N
        acc = gemm_tile(
            x, pairs // PAIRS_PER_ROW, mask_m, weight, expert, start_n, 0, weight.K,
            BLOCK_N, BLOCK_K, IS_GATED, SWAP,
        )  # fmt: skip
        store_tile(
            acc, weight, expert, bias_ptr, out_ptr, pairs, mask_m, start_n, ACTIVATION, SLOPE, LIMIT
        )


@triton.jit
def _find_tile(routing, num_tokens, BLOCK_M: tl.constexpr):
    """Returns this program's expert, and its pairs and their mask as [BLOCK_M].

    The expert is NUM_EXPERTS or more if the program has no tile.
    """
    tile = tl.program_id(1)
    offs_m = tl.arange(0, BLOCK_M)
    pdl_wait_then_launch()
    if routing.pair_counts is None:  # A tile for each pair, of which an expert's first is used.
        choices = tl.arange(0, routing.BLOCK_CHOICES)[None, :]
        all_pairs = offs_m[:, None] * routing.TOP_K + choices
        is_pair = (offs_m[:, None] < num_tokens) & (choices < routing.TOP_K)
        expert = tl.load(routing.expert_pairs + tile).to(tl.int32)
        experts = tl.load(routing.expert_pairs + all_pairs, mask=is_pair, other=-1)
        pairs = tl.max(tl.where(experts == expert, all_pairs, -1), axis=1)
        mask_m = pairs >= 0
        is_first = tl.min(tl.where(mask_m, pairs, tile)) == tile
        expert = tl.where(is_first, expert, routing.NUM_EXPERTS)
    else:
        offs_e = tl.arange(0, routing.BLOCK_E)
        mask_e = offs_e < routing.NUM_EXPERTS
        pair_counts = tl.load(routing.pair_counts + offs_e, mask=mask_e, other=0)
        tile_counts = tl.cdiv(pair_counts, BLOCK_M)
        is_earlier_expert = tl.cumsum(tile_counts, 0) <= tile
        expert = tl.sum(is_earlier_expert.to(tl.int32))
        first_tile = tl.sum(tl.where(is_earlier_expert, tile_counts, 0))
        offs_m += (tile - first_tile) * BLOCK_M
        mask_m = offs_m < tl.sum(tl.where(offs_e == expert, pair_counts, 0))
        pairs = tl.load(routing.expert_pairs + expert * num_tokens + offs_m, mask=mask_m, other=0)
    return expert, pairs, mask_m


@triton.jit
def _moe_sum_kernel(
    pair_outputs_ptr,
    topk_ids_ptr,
    topk_weights_ptr,
    shared_output_ptr,
    shared_gate_ptr,
    x_ptr,
    out_ptr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    N: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_X: tl.constexpr,
):
    """Computes each token's weighted sum of its experts' outputs, plus the shared expert's.

    An id of NUM_EXPERTS is another rank's expert, and adds nothing.

    Grid: (tokens, blocks of BLOCK_N columns)

    pair_outputs:           [tokens, TOP_K, N]
    topk_ids, topk_weights: [tokens, TOP_K]
    shared_output:          [tokens, N], or None.
    shared_gate:            [N], or None. The shared output is scaled by sigmoid(x * shared_gate).
    x, out:                 [tokens, N]
    """
    token = tl.program_id(0).to(tl.int64)
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = offs_n < N
    acc = tl.zeros([BLOCK_N], tl.float32)
    pdl_launch_dependents()
    if shared_gate_ptr is not None:
        offs_x = tl.arange(0, BLOCK_X)
        gate = tl.load(shared_gate_ptr + offs_x, mask=offs_x < N, other=0).to(tl.float32)
    pdl_wait()
    if shared_output_ptr is not None:
        acc += tl.load(shared_output_ptr + token * N + offs_n, mask=mask, other=0)
    if shared_gate_ptr is not None:
        x = tl.load(x_ptr + token * N + offs_x, mask=offs_x < N, other=0)
        acc *= tl.sigmoid(tl.sum(x * gate))
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        pair_output = tl.load(pair_outputs_ptr + pair * N + offs_n, mask=mask, other=0)
        is_local = tl.load(topk_ids_ptr + pair) < NUM_EXPERTS
        acc += tl.where(is_local, pair_output * tl.load(topk_weights_ptr + pair), 0)
    tl.store(out_ptr + token * N + offs_n, acc, mask=mask)
