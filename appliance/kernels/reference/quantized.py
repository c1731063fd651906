"""Quantized linear layers, which dequantize the weight a slice at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import FP8, MIN_INPUT_RANGE, Norm, Projected, Quantized
from appliance.kernels.reference.activation import act_and_mul
from appliance.kernels.reference.linear import linear
from appliance.kernels.reference.norm import add_norm

_SLICE_ELEMENTS = 1 << 20  # So that a slice is still in the CPU's cache when it is multiplied.
_MIN_SLICE_ROWS = 256
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # Codes 8 to 15 are their negatives.
E8M0_BIAS = 127


def repack(weight: Quantized, num_experts: int) -> Quantized:
    return weight


def quantized_linear(
    x: Tensor, weight: Quantized, bias: Tensor | None, input_activation: Activation | None = None
) -> Tensor:
    if input_activation:
        x = act_and_mul(x, input_activation)
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    x = round_input(x, weight, expert=0)
    rows_per_slice = max(_SLICE_ELEMENTS // x.shape[1], _MIN_SLICE_ROWS)
    outputs = []
    for start in range(0, len(weight.codes), rows_per_slice):
        rows = slice(start, start + rows_per_slice)
        outputs.append(linear(x, dequantize(weight, rows).to(x.dtype), None))
    out = torch.cat(outputs, dim=1)
    return out if bias is None else out + bias


def quantized_norm_linear(
    x: Tensor,
    residual: Tensor,
    norm: Norm,
    scale: float,
    weight: Quantized,
    bias: Tensor | None,
    activation: Activation | None,
) -> Projected:
    normed = add_norm(x, residual, norm, scale)
    out = quantized_linear(normed, weight, bias)
    if activation:
        out = act_and_mul(out, activation)
    return Projected(out, normed, residual)


def round_input(x: Tensor, weight: Quantized, expert: int) -> Tensor:
    """Returns the values that a W8A8 GEMM sees in `x`. For any other weight, that is `x`."""
    if not weight.quantizes_input:
        return x
    is_fp8 = weight.code_type == "fp8"
    limits = torch.finfo(FP8) if is_fp8 else torch.iinfo(torch.int8)
    group = weight.group or weight.inputs
    groups = F.pad(x.float(), (0, -weight.inputs % group)).unflatten(1, (-1, group))
    if weight.input_scales is None:
        scales = groups.abs().amax(2, keepdim=True).clamp(min=MIN_INPUT_RANGE) / limits.max
    else:
        scales = weight.input_scales[expert]
    scaled = (groups / scales).clamp(limits.min, limits.max)
    codes: Tensor = scaled.to(FP8).float() if is_fp8 else scaled.round()
    return codes.mul(scales).flatten(1)[:, : weight.inputs].to(x.dtype)


def dequantize(weight: Quantized, rows: slice) -> Tensor:
    """Returns these rows of the weight in float32, with the columns in their stored order."""

    def per_column(per_group: Tensor) -> Tensor:
        if not weight.group:
            return per_group
        return per_group.repeat_interleave(weight.group, dim=1)[:, : weight.inputs]

    values = _code_values(weight, rows)
    if weight.zeros is not None:
        values -= per_column(weight.zeros[rows])
    return values * per_column(_scale_values(weight, rows))


def _code_values(weight: Quantized, rows: slice) -> Tensor:
    codes = weight.codes[rows]
    if weight.bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if weight.code_type in ("mxfp4", "nvfp4"):
        magnitudes = codes.new_tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
        return torch.cat([magnitudes, -magnitudes])[codes.int()]
    signed_types = {"fp8": FP8, "int8": torch.int8}
    return codes.view(signed_types.get(weight.code_type, torch.uint8)).float()


def _scale_values(weight: Quantized, rows: slice) -> Tensor:
    scales = weight.scales[rows]
    if weight.code_type == "mxfp4":
        return torch.exp2(scales.float() - E8M0_BIAS)
    if weight.row_scales is not None:
        return scales.view(FP8).float() * weight.row_scales[rows]
    return scales.float()
