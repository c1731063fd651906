"""NVFP4 weights, as ModelOpt and compressed-tensors store them. They run weight-only."""

from types import MappingProxyType

import torch
from torch import Generator, Tensor

from appliance.kernels.interface import FP8
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.scaled_codes import ScaledCodesMethod


class NVFP4Method(ScaledCodesMethod):
    """Reads 4-bit floats (E2M1) in groups of 16, each with a scale in FP8.

    A module also has a global scale. Each of its rows holds that in `row_scales`, so that modules
    with different ones can run as one GEMM.
    """

    scale_dtype = torch.uint8
    has_row_scales = True
    converts_on_device = False  # The codes are already packed as the kernels read them.
    aliases = MappingProxyType({"weight_packed": "weight"})

    @property
    def checkpoint_tensors(self) -> set[str]:
        if self.format.inverts_global_scale:
            return {"weight", "weight_scale", "weight_global_scale"}
        return {"weight", "weight_scale", "weight_scale_2"}

    def is_redundant(self, suffix: str, tensor: Tensor) -> bool:
        """Accepts the scale of 4-bit activations, which are not computed."""
        return suffix == "input_global_scale"

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = tensors["weight"]
        scales = tensors["weight_scale"]
        if (codes.dtype, scales.dtype) != (torch.uint8, FP8):
            raise ValueError(f"its weight is {codes.dtype}, and its scales are {scales.dtype}")
        if self.format.inverts_global_scale:
            global_scale = tensors["weight_global_scale"].float().reciprocal()
        else:
            global_scale = tensors["weight_scale_2"].float()
        return {
            "weight": codes,
            "scales": scales.view(torch.uint8),
            "row_scales": global_scale.reshape(1, 1).expand(len(codes), 1),
        }

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        if suffix == "scales":
            tensor.view(FP8).fill_(1)
        else:
            super().fill_dummy(suffix, tensor, limit, generator)
