"""FP8 weights (E4M3), from a checkpoint that has them or from one in 16 bits."""

from types import MappingProxyType

import torch
from torch import Tensor

from appliance.kernels.interface import FP8
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.weight_only import WeightOnlyMethod
from appliance.protocol.plan import cdiv


class FP8Method(WeightOnlyMethod):
    """Reads scales by tensor, by row or by block, and holds them by row and group."""

    min_capability = (8, 9)
    scale_dtype = torch.float32
    aliases = MappingProxyType({"weight_scale_inv": "weight_scale"})  # They are the same factor.

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"weight"} if self.format.quantize_on_load else {"weight", "weight_scale"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        weight = tensors["weight"]
        if self.format.quantize_on_load:
            return quantize_by_row(weight)
        if weight.dtype != FP8:
            raise ValueError(f"its weight is {weight.dtype}")
        num_rows, _ = module.shape
        if not tensors["weight_scale"].is_floating_point():
            raise ValueError(f"its scales are {tensors['weight_scale'].dtype}")
        scales = tensors["weight_scale"].float()
        if self.format.group_size:
            if scales.shape[:1] != (cdiv(num_rows, self.format.block_rows),):
                raise ValueError(f"its scales have the shape {list(scales.shape)}")
            scales = scales.repeat_interleave(self.format.block_rows, dim=0)[:num_rows]
        else:
            scales = scales.reshape(-1, 1).expand(num_rows, 1)
        return {"weight": weight.view(torch.uint8), "scales": scales}


def quantize_by_row(weight: Tensor) -> dict[str, Tensor]:
    """Returns the `weight` and `scales` of a matrix in FP8, with a scale for each row."""
    if weight.itemsize == 1:
        raise ValueError("it is quantized already")
    weight = weight.float()
    limit = torch.finfo(FP8).max
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / limit
    codes = (weight / scales).clamp(-limit, limit).to(FP8)
    return {"weight": codes.view(torch.uint8), "scales": scales}
