"""What the formats of signed 8-bit codes share: their scales, and their activations'."""

from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.scaled_codes import ScaledCodesMethod
from appliance.protocol.plan import cdiv


class W8A8Method(ScaledCodesMethod):
    """Reads scales by tensor, by row or by block, and holds them by row and group.

    The format says whether activations are rounded to 8 bits too.
    """

    code_dtype: ClassVar[torch.dtype]
    scale_dtype = torch.float32
    # `weight_scale_inv` is the same factor as `weight_scale`, despite its name.
    aliases = MappingProxyType(
        {"weight_scale_inv": "weight_scale", "activation_scale": "input_scale"}
    )

    @property
    def checkpoint_tensors(self) -> set[str]:
        names = {"weight", "weight_scale"}
        return names | {"input_scale"} if self.format.activations == "static" else names

    def is_redundant(self, suffix: str, tensor: Tensor) -> bool:
        """Accepts zero points of 0, which early releases of compressed-tensors saved."""
        return suffix in ("weight_zero_point", "input_zero_point") and not tensor.float().any()

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        weight = tensors["weight"]
        if weight.dtype != self.code_dtype:
            raise ValueError(f"its weight is {weight.dtype}")
        converted = {
            "weight": weight.view(torch.uint8),
            "scales": self._scales_by_row(tensors["weight_scale"], module.shape[0]),
        }
        if "input_scale" in tensors:
            converted["input_scale"] = _read_input_scale(module, tensors["input_scale"])
        return converted

    def _scales_by_row(self, scales: Tensor, num_rows: int) -> Tensor:
        if not scales.is_floating_point():
            raise ValueError(f"its scales are {scales.dtype}")
        if not self.format.group_size:
            return scales.float().reshape(-1, 1).expand(num_rows, 1)
        if scales.shape[:1] != (cdiv(num_rows, self.format.block_rows),):
            raise ValueError(f"its scales have the shape {list(scales.shape)}")
        return scales.float().repeat_interleave(self.format.block_rows, dim=0)[:num_rows]


def _read_input_scale(module: QuantizedModule, scale: Tensor) -> Tensor:
    scale = scale.float().reshape(1)
    if not 0 < scale.item() < torch.inf:
        raise StartError(
            f"{module.name} has an input scale of {scale.item()}, so it was never calibrated: "
            "choose another checkpoint, or for FP8 pass --quantization w8a16_fp8"
        )
    return scale
