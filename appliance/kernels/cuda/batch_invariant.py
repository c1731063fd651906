"""Kernels that give a token the same bits, whatever else its step holds.

Each sum runs in one order: no product or attention is split, and tiles are 64 rows or more, so that
all take the same instruction. Norms, rotation and sampling work on single tokens anyway.
"""

from functools import partial
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from appliance.config.model import Activation, AttentionSpec
from appliance.kernels import cuda
from appliance.kernels.cuda.attention import long_tiles
from appliance.kernels.cuda.gemm import WIDE, Tiling, tiled_linear
from appliance.kernels.cuda.lora import SMALL_TILE
from appliance.kernels.cuda.paged_attention import TritonAttention
from appliance.kernels.interface import AttentionGraphKey, Batch, Kernels, Norm, Projected, Slots
from appliance.kernels.upload import upload
from appliance.protocol.plan import Prefix


def batch_invariant_kernels() -> Kernels:
    changed = {
        "linear": linear,
        "norm_linear": norm_linear,
        "logits": partial(linear, bias=None, dtype=torch.float32),
        "attention": TiledAttention,
        "fused_moe": partial(cuda.fused_moe, tiling=Tiling(64, 128, 64, 4, 3)),
        "lora_tile_size": lambda tokens: SMALL_TILE,
    }
    return cast(Kernels, SimpleNamespace(**vars(cuda) | changed))


class TiledAttention:
    """A short row is a tile of one token."""

    def __init__(
        self, slots: Slots, batch: Batch, spec: AttentionSpec, window: int, dtype: torch.dtype
    ) -> None:
        self._ours = TritonAttention(slots, batch, spec, window)
        self._short = upload(long_tiles(self._ours, 0, [1] * len(batch.ends)), batch.ends.device)
        self._launches: list[Tensor] = []

    def plan(
        self, num_decode_rows: int, counts: list[int], ends: list[int], pages: list[list[int]],
        prefixes: list[Prefix],
    ) -> AttentionGraphKey | None:  # fmt: skip
        self._launches = [self._short[:num_decode_rows]] if num_decode_rows else []
        if counts:
            self._launches.insert(
                0, upload(long_tiles(self._ours, num_decode_rows, counts), self._short.device)
            )
        return None if counts else ()

    def run(self, kv: Tensor, sinks: Tensor | None) -> None:
        for index, tiles in enumerate(self._launches):
            self._ours.long(tiles, kv, sinks, is_beside=index > 0)


def norm_linear(
    x: Tensor, residual: Tensor, norm: Norm, scale: float, weight: Tensor, bias: Tensor | None,
    activation: Activation | None,
) -> Projected:  # fmt: skip
    normed = cuda.add_norm(x, residual, norm, scale)
    return Projected(linear(normed, weight, bias, activation=activation), normed, residual)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None = None,
    activation: Activation | None = None,
) -> Tensor:  # fmt: skip
    return tiled_linear(x, weight, bias, _tiling(len(x), len(weight)), activation, dtype)


def _tiling(rows: int, outputs: int) -> Tiling:
    if rows <= 64:
        return Tiling(64, 32 if outputs <= 8192 else 128, 128, 4, 8 if outputs <= 8192 else 4)
    is_many = -(-rows // 128) * outputs > 128 * 132  # Wider tiles would still fill the chip.
    return WIDE if is_many else Tiling(128, 128, 64, 8, 6)
