"""Quantized linear layers: the choice among our GEMV, our GEMM and cuBLAS."""

import torch
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.cuda.activation import act_and_mul
from appliance.kernels.cuda.gemm_tile import GemmInput
from appliance.kernels.cuda.gemv import FusedNorm
from appliance.kernels.cuda.linear import gated_linear, linear, suits_gemv
from appliance.kernels.cuda.norm import add_norm
from appliance.kernels.cuda.quantized.gemm import dequantize, quantized_gemm
from appliance.kernels.cuda.quantized.gemv import w8a8_gemv
from appliance.kernels.cuda.quantized.inputs import add_norm_and_quantize, quantize
from appliance.kernels.cuda.quantized.repack import Repacked
from appliance.kernels.cuda.tile_tuning import dense_config
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import Norm, Projected, Quantized


def quantized_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None, input_activation: Activation | None = None
) -> Tensor:
    assert isinstance(weight, Repacked)
    if not weight.quantizes_input:
        if input_activation:
            x = act_and_mul(x, input_activation)
        return _weight_only_gemm(x, weight, bias, None)
    if _suits_gemv(x, weight) and not input_activation:
        return w8a8_gemv(x, weight, bias)
    return _w8a8_gemm(quantize(x, weight, input_activation), weight, bias, None, x.dtype)


def quantized_norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Quantized,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    assert isinstance(weight, Repacked)
    if _suits_gemv(x, weight) and norm.bias is None:
        fused_norm = FusedNorm.create(residual, norm, scale)
        out = w8a8_gemv(x, weight, bias, activation, fused_norm)
        return Projected(out, fused_norm.normed, fused_norm.new_residual)
    if weight.quantizes_input:
        normed, quantized = add_norm_and_quantize(x, residual, norm, scale, weight)
        out = _w8a8_gemm(quantized, weight, bias, activation, x.dtype)
    else:
        normed = add_norm(x, residual, norm, scale)
        out = _weight_only_gemm(normed, weight, bias, activation)
    return Projected(out, normed, residual)


def _suits_gemv(x: Tensor, weight: Repacked) -> bool:
    """From two tokens on, the tensor cores are faster. For 4 bits they always are."""
    has_even_groups = weight.group.bit_count() <= 1 and weight.inputs % 16 == 0
    is_single = len(x) == 1 and suits_gemv(x, device_profile(x.device))
    return weight.quantizes_input and has_even_groups and is_single


def _weight_only_gemm(
    x: Tensor, weight: Repacked, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    if len(x) < device_profile(x.device).dequantize_min_rows:
        tiles = dense_config(len(x), weight)
        return quantized_gemm(GemmInput(x), weight, bias, activation, x.dtype, *tiles)
    matrix = dequantize(weight, x.dtype)
    return gated_linear(x, matrix, bias, activation) if activation else linear(x, matrix, bias)


def _w8a8_gemm(
    x: GemmInput,
    weight: Repacked,
    bias: Tensor | None,
    activation: Activation | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if not _suits_scaled_mm(x.data, weight, out_dtype):
        tiles = dense_config(len(x.data), weight)
        return quantized_gemm(x, weight, bias, activation, out_dtype, *tiles)
    out = _scaled_mm(x, weight, bias)
    return act_and_mul(out, activation) if activation else out


def _suits_scaled_mm(x: Tensor, weight: Repacked, out_dtype: torch.dtype) -> bool:
    """Whether cuBLAS can multiply, and has enough rows to be the faster."""
    return (
        len(x) >= device_profile(x.device).scaled_mm_min_rows
        and x.is_cuda
        and weight.code_type == "fp8"
        and (not weight.group or weight.block_scales is not None)
        and out_dtype == torch.bfloat16
        and all(size % 16 == 0 for size in weight.codes.shape)
    )


def _scaled_mm(x: GemmInput, weight: Repacked, bias: Tensor | None) -> Tensor:
    assert x.scales is not None
    num_rows = len(x.data)
    codes = weight.argument.codes.T
    if weight.block_scales is None:
        scales = x.scales[0, :num_rows, None], weight.scales.view(1, -1)
        return torch._scaled_mm(
            x.data, codes, *scales, bias, out_dtype=torch.bfloat16, use_fast_accum=True
        )
    padded = x.data.as_strided((x.scales_stride, weight.inputs), x.data.stride())
    scales = x.scales.T, weight.block_scales.T
    out = torch._scaled_mm(padded, codes, *scales, out_dtype=torch.bfloat16)[:num_rows]
    return out if bias is None else out.add_(bias)
