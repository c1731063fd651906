"""Batch-invariant kernels: a token gets the same bits, whatever else its step holds.

Each sum runs in one order. There is no split-K and no split KV, and tiles are 64 rows or more, so
that all take the same matrix instruction. Norms, RoPE and sampling work on single tokens anyway.
"""

from functools import partial
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from appliance.config.model import Activation, AttentionSpec
from appliance.kernels import cuda
from appliance.kernels.cuda.gemm import LARGE_TILES, GemmConfig, gemm
from appliance.kernels.cuda.gemm_tile import TileConfig
from appliance.kernels.cuda.lora import SMALL_TILE_SIZE
from appliance.kernels.cuda.triton_attention import TritonAttention
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import AttentionGraphKey, Batch, Kernels, Norm, Projected, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Prefix, cdiv

_MOE_CONFIG = TileConfig(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=3, swap=False)


def batch_invariant_kernels() -> Kernels:
    """Returns the CUDA kernels, with those replaced whose sums depend on the batch."""
    replacements = {
        "linear": linear,
        "norm_linear": norm_linear,
        "logits": partial(linear, bias=None, out_dtype=torch.float32),
        "attention": BatchInvariantAttention,
        "fused_moe": partial(cuda.fused_moe, config=_MOE_CONFIG),
        "lora_tile_size": lambda tokens: SMALL_TILE_SIZE,
    }
    return cast(Kernels, SimpleNamespace(**vars(cuda) | replacements))


class BatchInvariantAttention:
    """Attention that runs every row as a prefill, where a decode row is a tile of one token."""

    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._triton = TritonAttention(slots, batch, spec, window)
        self._device = batch.ends.device
        one_token_rows = [1] * len(batch.ends)
        self._decode_tiles = upload(self._triton.prefill_tiles(0, one_token_rows), self._device)
        self._tiles_by_launch: list[Tensor] = []

    def plan(
        self,
        num_decode_rows: int,
        counts: list[int],
        ends: list[int],
        pages: list[list[int]],
        prefixes: list[Prefix],
        *,
        looks_ahead: bool = False,
    ) -> AttentionGraphKey | None:
        self._tiles_by_launch = [self._decode_tiles[:num_decode_rows]] if num_decode_rows else []
        if not counts:
            return ()
        prefill_tiles = self._triton.prefill_tiles(num_decode_rows, counts)
        self._tiles_by_launch.insert(0, upload(prefill_tiles, self._device))
        return None

    def run(self, kv: Tensor, sinks: Tensor | None, *, last_tokens_only: bool = False) -> None:
        for index, tiles in enumerate(self._tiles_by_launch):
            self._triton.prefill(tiles, kv, sinks, is_concurrent=index > 0)


def norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    normed = cuda.add_norm(x, residual, norm, scale)
    return Projected(linear(normed, weight, bias, activation=activation), normed, residual)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None = None,
    activation: Activation | None = None,
) -> Tensor:
    config = _choose_gemm_config(len(x), len(weight), device_profile(x.device).num_sms)
    return gemm(x, weight, bias, config, activation, out_dtype)


def _choose_gemm_config(num_rows: int, out_features: int, num_sms: int) -> GemmConfig:
    if num_rows <= 64 and out_features <= 8192:
        return GemmConfig(block_m=64, block_n=32, block_k=128, num_warps=4, num_stages=8)
    if num_rows <= 64:
        return GemmConfig(block_m=64, block_n=128, block_k=128, num_warps=4, num_stages=4)
    num_square_tiles = cdiv(num_rows, 128) * out_features / 128
    if num_square_tiles > num_sms:  # Wider tiles still fill the GPU.
        return LARGE_TILES
    return GemmConfig(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6)
