"""Linear layers: the choice among our GEMV, our two GEMMs and cuBLAS.

Ours start sooner than cuBLAS's kernels, and fuse the norm before them or the activation after them.
cuBLAS fits its tiles better to the row counts in between, and takes those.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import act_and_mul
from appliance.kernels.cuda.gemm import LARGE_TILES, GemmConfig, gated_gemm_utilization, gemm
from appliance.kernels.cuda.gemv import FusedNorm, gemv
from appliance.kernels.cuda.norm import add_norm
from appliance.kernels.cuda.rounding import next_power_of_2
from appliance.kernels.cuda.small_gemm import small_gemm
from appliance.kernels.cuda.target import HOPPER, major_capability
from appliance.kernels.device_profile import DeviceProfile, device_profile
from appliance.kernels.interface import Norm, Projected
from appliance.protocol.plan import cdiv

_MAX_STAGES = 8
_MIN_OUT_FEATURES = 64
_MIN_WIDE_TILE_UTILIZATION = 0.8  # Of the SMs. Below it, three narrow tiles share each SM.


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    profile = device_profile(x.device)
    if _suits_small_gemm(x, weight, profile):
        return small_gemm(x, weight, bias)
    if suits_gemv(x, profile) or _is_narrow(x, weight, profile):
        return gemv(x, weight, bias, x.dtype)
    config = choose_gemm_config(x, weight, profile, is_gated=False)
    if config:
        return gemm(x, weight, bias, config)
    return F.linear(x, weight, bias)


def logits(hidden: Tensor, head: Tensor) -> Tensor:
    profile = device_profile(hidden.device)
    if _suits_small_gemm(hidden, head, profile):
        return small_gemm(hidden, head, None, out_dtype=torch.float32)
    if suits_gemv(hidden, profile) or _is_narrow(hidden, head, profile):
        return gemv(hidden, head, None, torch.float32)
    is_router = len(head) < profile.gemm_min_out_features  # For a vocabulary, cuBLAS is as fast.
    if is_router and (config := choose_gemm_config(hidden, head, profile, is_gated=False)):
        return gemm(hidden, head, None, config, out_dtype=torch.float32)
    return torch.mm(hidden, head.t(), out_dtype=torch.float32)


def norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Tensor,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    profile = device_profile(x.device)
    if suits_gemv(x, profile) and norm.bias is None and not _suits_small_gemm(x, weight, profile):
        fused_norm = FusedNorm.create(residual, norm, scale)
        out = gemv(x, weight, bias, x.dtype, activation, fused_norm)
        return Projected(out, fused_norm.normed, fused_norm.new_residual)
    normed = add_norm(x, residual, norm, scale)
    if activation:
        return Projected(gated_linear(normed, weight, bias, activation), normed, residual)
    return Projected(linear(normed, weight, bias), normed, residual)


def gated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Computes `linear`, and then `act_and_mul`."""
    profile = device_profile(x.device)
    if _suits_small_gemm(x, weight, profile):
        return small_gemm(x, weight, bias, activation)
    config = choose_gemm_config(x, weight, profile, is_gated=True)
    if config:
        return gemm(x, weight, bias, config, activation)
    return act_and_mul(linear(x, weight, bias), activation)


def choose_gemm_config(
    x: Tensor, weight: Tensor, profile: DeviceProfile, *, is_gated: bool
) -> GemmConfig | None:
    """Returns the tiles with which our GEMM beats cuBLAS, or None where cuBLAS is the choice."""
    num_rows, in_features = x.shape
    if num_rows > profile.gemm_max_rows and not is_gated:
        return None
    out_features = weight.shape[0]
    is_short = num_rows <= profile.gemm_max_rows and in_features <= profile.gemm_short_in_features
    min_out_features = _MIN_OUT_FEATURES if is_short else profile.gemm_min_out_features
    if not num_rows or out_features < min_out_features:
        return None
    if not (_is_tma_aligned(weight, in_features) and _is_gemm_tuned(x)):
        return None
    if num_rows <= profile.gemm_max_rows:
        return _one_row_tile_config(num_rows, in_features, out_features, profile, is_gated=is_gated)
    if num_rows >= profile.gated_gemm_min_rows:
        return LARGE_TILES
    fills_gpu = gated_gemm_utilization(x, weight) >= profile.gated_gemm_min_utilization
    return LARGE_TILES if fills_gpu else None


def _one_row_tile_config(
    num_rows: int, in_features: int, out_features: int, profile: DeviceProfile, *, is_gated: bool
) -> GemmConfig:
    """Returns tiles that hold all the rows, and are narrow enough to give each SM about one."""
    block_m = 64 if num_rows <= 64 else 128
    block_n = next_power_of_2(cdiv(out_features, profile.num_sms))
    if block_n >= 128:
        num_waves = cdiv(out_features, 128) / profile.num_sms
        if block_m == 64 and num_waves < _MIN_WIDE_TILE_UTILIZATION * math.ceil(num_waves):
            return GemmConfig(block_m=block_m, block_n=64, block_k=64, num_warps=4, num_stages=4)
        return GemmConfig(block_m=block_m, block_n=128, block_k=128, num_warps=4, num_stages=3)
    block_n = max(block_n, 32 if is_gated else 16)
    is_short = in_features <= profile.gemm_short_in_features
    block_k = 256 if block_n <= 32 and block_m == 64 and is_short else 128
    elements_per_stage = (block_m + block_n) * block_k
    num_stages = min(profile.gemm_shared_memory_elements // elements_per_stage, _MAX_STAGES)
    return GemmConfig(
        block_m=block_m, block_n=block_n, block_k=block_k, num_warps=4, num_stages=num_stages
    )


def suits_gemv(x: Tensor, profile: DeviceProfile) -> bool:
    num_rows, in_features = x.shape
    return (
        0 < num_rows <= profile.gemv_max_rows
        and in_features <= profile.gemv_max_in_features
        and x.is_contiguous()
    )


def _is_narrow(x: Tensor, weight: Tensor, profile: DeviceProfile) -> bool:
    """Whether the weight is so small, as a router's is, that the GEMV can read it for each row."""
    num_rows = next_power_of_2(len(x))  # So that the warm-up's sizes compile all the kernels.
    return (
        len(weight) < profile.small_gemm_min_out_features
        and num_rows <= profile.gemm_max_rows
        and num_rows * weight.numel() <= profile.gemv_max_products
        and suits_gemv(x[:1], profile)
        and x.is_contiguous()
    )


def _suits_small_gemm(x: Tensor, weight: Tensor, profile: DeviceProfile) -> bool:
    num_rows, in_features = x.shape
    is_for_gemv = suits_gemv(x, profile) and weight.numel() < profile.gemv_max_elements_of_two_rows
    return (
        not is_for_gemv
        and 1 < num_rows <= profile.small_gemm_max_rows
        and len(weight) >= profile.small_gemm_min_out_features
        and major_capability() == HOPPER
        and x.itemsize == 2
        and _is_tma_aligned(x, in_features)
        and _is_tma_aligned(weight, in_features)
    )


def _is_tma_aligned(matrix: Tensor, in_features: int) -> bool:
    """Whether each row of a 16-bit matrix begins at a multiple of 16 bytes, as TMA needs."""
    return matrix.is_contiguous() and in_features % 8 == 0 and matrix.data_ptr() % 16 == 0


def _is_gemm_tuned(x: Tensor) -> bool:
    """Whether our GEMM was tuned for this GPU and dtype. With no GPU, as in tests, it is used."""
    major = major_capability()
    return major is None or (major == HOPPER and x.itemsize == 2)
