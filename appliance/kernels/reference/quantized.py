"""Quantized linear layers, which dequantize the weight a slice at a time."""

import torch
from torch import Tensor

from appliance.kernels.interface import FP8, Quantized
from appliance.kernels.reference.linear import linear

_SLICE_ELEMENTS = 1 << 20  # So that a slice is still in the CPU's cache when it is multiplied.
_MIN_SLICE_ROWS = 256
_E2M1_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # Codes 8 to 15 are their negatives.


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    if weight.order is not None:
        x = x.index_select(1, weight.order)
    rows_per_slice = max(_SLICE_ELEMENTS // x.shape[1], _MIN_SLICE_ROWS)
    outputs = []
    for start in range(0, len(weight.codes), rows_per_slice):
        rows = slice(start, start + rows_per_slice)
        outputs.append(linear(x, dequantize(weight, rows).to(x.dtype), None))
    out = torch.cat(outputs, dim=1)
    return out if bias is None else out + bias


def dequantize(weight: Quantized, rows: slice) -> Tensor:
    """Returns these rows of the weight in float32, with the columns in their stored order."""
    codes = weight.codes[rows]

    def per_column(per_group: Tensor) -> Tensor:
        if not weight.group:
            return per_group[rows]
        return per_group[rows].repeat_interleave(weight.group, dim=1)[:, : weight.inputs]

    if weight.bits == 8:
        return codes.view(FP8).float() * per_column(weight.scales)
    codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if weight.zeros is not None:
        return (codes.float() - per_column(weight.zeros)) * per_column(weight.scales)
    magnitudes = codes.new_tensor(_E2M1_MAGNITUDES, dtype=torch.float32)
    return torch.cat([magnitudes, -magnitudes])[codes.int()] * per_column(weight.scales)
