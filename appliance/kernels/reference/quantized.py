import torch
from torch import Tensor

from appliance.kernels.interface import FP8, Quantized
from appliance.kernels.reference.layers import linear

_ELEMENTS = 1 << 20  # Of the matrix at a time, so that they are still cached when they are used.


def quantized_linear(x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
    x = x if weight.order is None else x.index_select(1, weight.order)
    size = max(_ELEMENTS // x.shape[1], 256)
    slices = (slice(first, first + size) for first in range(0, len(weight.codes), size))
    out = torch.cat([linear(x, dequantize(weight, rows).to(x.dtype), None) for rows in slices], 1)
    return out if bias is None else out + bias


def dequantize(weight: Quantized, rows: slice) -> Tensor:
    """In float32, and with the columns as they are stored."""
    codes = weight.codes[rows]

    def by_column(values: Tensor) -> Tensor:
        if not weight.group:
            return values[rows]
        return values[rows].repeat_interleave(weight.group, dim=1)[:, : weight.inputs]

    if weight.bits == 8:
        return codes.view(FP8).float() * by_column(weight.scales)
    codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
    if weight.zeros is not None:
        return (codes.float() - by_column(weight.zeros)) * by_column(weight.scales)
    sizes = codes.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32)
    return torch.cat([sizes, -sizes])[codes.int()] * by_column(weight.scales)
