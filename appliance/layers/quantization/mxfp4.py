"""MXFP4, the format of gpt-oss's experts."""

import math

import torch
from torch import Generator, Tensor

from appliance.kernels.reference.quantized import E8M0_BIAS
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.scaled_codes import ScaledCodesMethod


class MXFP4Method(ScaledCodesMethod):
    """Reads 4-bit floats (E2M1) in blocks of 32, each with a power of two as its scale (E8M0)."""

    scale_dtype = torch.uint8
    max_code = 6
    converts_on_device = False  # The codes are already packed as the kernels read them.

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"blocks", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "weight": tensors["blocks"].flatten(1),  # From [outputs, groups, 16 bytes].
            "scales": tensors["scales"],
        }

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        if suffix == "scales":
            tensor.fill_(E8M0_BIAS + round(math.log2(limit / self.max_code)))
        else:
            super().fill_dummy(suffix, tensor, limit, generator)
