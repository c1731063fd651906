"""MXFP4, the format of gpt-oss's experts."""

import torch
from torch import Tensor

from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.weight_only import WeightOnlyMethod


class MXFP4Method(WeightOnlyMethod):
    """Reads 4-bit floats (E2M1) in blocks of 32, each with a power of two as its scale (E8M0)."""

    scale_dtype = torch.uint8
    converts_on_device = False  # The codes are already packed as the kernels read them.

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"blocks", "scales"}

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            "weight": tensors["blocks"].flatten(1),  # From [outputs, groups, 16 bytes].
            "scales": tensors["scales"],
        }
