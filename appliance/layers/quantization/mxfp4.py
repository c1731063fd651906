"""MXFP4, as gpt-oss's experts and compressed-tensors store it."""

import math
from types import MappingProxyType

import torch
from torch import Generator, Tensor

from appliance.kernels.reference.quantized import E8M0_BIAS
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.scaled_codes import ScaledCodesMethod


class MXFP4Method(ScaledCodesMethod):
    """Reads 4-bit floats (E2M1) in blocks of 32, each with a power of two as its scale (E8M0)."""

    scale_dtype = torch.uint8
    converts_on_device = False  # The codes are already packed as the kernels read them.
    aliases = MappingProxyType({"weight_packed": "blocks", "weight_scale": "scales"})

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"blocks", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, tensor in tensors.items():
            if tensor.dtype != torch.uint8:
                raise ValueError(f"its {name} are {tensor.dtype}")
        return {
            "weight": tensors["blocks"].flatten(1),  # gpt-oss has [outputs, groups, 16 bytes].
            "scales": tensors["scales"],
        }

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        if suffix == "scales":
            tensor.fill_(E8M0_BIAS + round(math.log2(limit / self.max_code)))
        else:
            super().fill_dummy(suffix, tensor, limit, generator)
