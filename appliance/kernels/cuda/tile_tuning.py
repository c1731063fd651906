"""Chooses the tiles of the quantized GEMM and of the MoE kernels.

They were timed on an H200, with the matrices of Llama 3.1 8B, Qwen3-30B-A3B, Qwen3.5-35B-A3B and
gpt-oss-20b. Other GPUs get the same tiles, with fewer stages where shared memory is short.
"""

import math

from torch import Tensor

from appliance.kernels.cuda.gemm_tile import TileConfig
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.target import HOPPER, major_capability
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import Quantized
from appliance.protocol.plan import cdiv

_MAX_SPLITS = 8
_MIN_INPUTS_PER_SPLIT = 512
_SMALL_SHARED_BYTES = 80 << 10  # For the stages, of the 99 KiB that the smallest GPUs have.

_Table = tuple[tuple[float, TileConfig], ...]
# Each table is tried in order. An entry gives the most rows, or pairs for each expert, and then
# block_m, block_n, block_k, the warps and the stages. Tiles of fewer than 64 outputs run on the
# older matrix instruction, which takes less work around it.
_WEIGHT_ONLY: _Table = (
    (8, TileConfig(8, 32, 256, 2, 4, programs_per_sm=8)),
    (16, TileConfig(16, 64, 256, 4, 3, programs_per_sm=4)),
    (32, TileConfig(32, 64, 256, 4, 3, programs_per_sm=2)),
    (64, TileConfig(64, 64, 128, 4, 4, programs_per_sm=2)),
    (math.inf, TileConfig(128, 128, 64, 4, 4, programs_per_sm=2)),
)
_W8A8: _Table = (
    (8, TileConfig(8, 32, 256, 2, 4, programs_per_sm=4)),
    (16, TileConfig(16, 64, 256, 4, 4, programs_per_sm=2)),
    (32, TileConfig(32, 64, 256, 4, 4, programs_per_sm=2)),
    (64, TileConfig(64, 64, 128, 4, 6, programs_per_sm=1)),
    (128, TileConfig(128, 64, 128, 4, 4, programs_per_sm=2)),
    (math.inf, TileConfig(128, 128, 128, 8, 4, swap=False, programs_per_sm=1)),
)
_W8A8_BY_GROUP: _Table = (
    (8, TileConfig(8, 32, 128, 2, 6, programs_per_sm=5)),
    (16, TileConfig(16, 64, 128, 4, 6, programs_per_sm=2)),
    (32, TileConfig(32, 64, 128, 4, 6, programs_per_sm=2)),
    (64, TileConfig(64, 32, 128, 4, 6, swap=False, programs_per_sm=2)),
    (math.inf, TileConfig(64, 128, 128, 4, 3, swap=False, programs_per_sm=1)),
)
_EXPERTS: _Table = (
    (0, TileConfig(16, 32, 128, 2, 6, swap=False)),  # A single token.
    (8, TileConfig(16, 64, 128, 4, 3)),
    (96, TileConfig(64, 128, 64, 4, 3, swap=False)),
    (math.inf, TileConfig(128, 256, 64, 8, 4, swap=False)),
)
_WEIGHT_ONLY_EXPERTS: _Table = (
    (0, TileConfig(8, 16, 256, 1, 4)),
    (2, TileConfig(8, 32, 128, 2, 6)),
    (8, TileConfig(16, 64, 128, 4, 4)),
    (16, TileConfig(32, 128, 128, 4, 3)),
    (64, TileConfig(64, 128, 64, 4, 4)),
    (math.inf, TileConfig(128, 128, 64, 4, 4)),
)
_W8A8_EXPERTS: _Table = (
    (0, TileConfig(8, 64, 128, 4, 3)),
    (8, TileConfig(16, 128, 128, 4, 3)),
    (math.inf, TileConfig(64, 128, 128, 4, 3, swap=False)),
)


def dense_config(num_rows: int, weight: Quantized) -> tuple[TileConfig, int]:
    """Returns the tiles of a linear layer's GEMM, and the splits of K that then fill the GPU."""
    table = _WEIGHT_ONLY
    if weight.quantizes_input:
        table = _W8A8_BY_GROUP if weight.group else _W8A8
    config = _look_up(table, num_rows, weight)
    # With the rows rounded up, the warm-up's few sizes compile all the kernels.
    num_tiles_m = cdiv(next_power_of_2(num_rows), config.block_m)
    num_tiles = num_tiles_m * cdiv(len(weight.codes), config.block_n)
    max_programs = config.programs_per_sm * device_profile(weight.codes.device).num_sms
    max_splits = min(max_programs // num_tiles, weight.inputs // _MIN_INPUTS_PER_SPLIT, _MAX_SPLITS)
    return config, next_power_of_2(max(max_splits, 1) + 1) // 2


def moe_config(num_tokens: int, pairs_per_expert: float, weight: Tensor | Quantized) -> TileConfig:
    table = _EXPERTS
    if isinstance(weight, Quantized):
        table = _W8A8_EXPERTS if weight.quantizes_input else _WEIGHT_ONLY_EXPERTS
    return _look_up(table, pairs_per_expert if num_tokens > 1 else 0, weight)


def _look_up(table: _Table, size: float, weight: Tensor | Quantized) -> TileConfig:
    """Returns a table's tiles for a size, changed as the format and the GPU need."""
    config = next(config for max_size, config in table if size <= max_size)
    input_bits = weight_bits = 16
    if isinstance(weight, Quantized):
        weight_bits = weight.bits
        if weight.quantizes_input:
            input_bits = 8
            config = config._replace(block_k=math.gcd(config.block_k, weight.group))
        elif weight.bits == 8:
            config = config._replace(block_k=min(config.block_k, 128))
    if major_capability() == HOPPER:
        return config
    config = config._replace(block_n=min(config.block_n, 128))
    stage_bits = (config.block_m * input_bits + config.block_n * weight_bits) * config.block_k
    return config._replace(num_stages=min(config.num_stages, 8 * _SMALL_SHARED_BYTES // stage_bits))
