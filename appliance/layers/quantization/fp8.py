"""FP8 weights (E4M3), from a checkpoint that has them or from one in 16 bits."""

import torch
from torch import Generator, Tensor

from appliance.config.model import Activation
from appliance.kernels.interface import FP8, Kernels, Norm, Projected, Quantized
from appliance.layers.parameters import QuantizedModule
from appliance.layers.quantization.w8a8 import W8A8Method

_NEVER_NAN = 0b1111_0111  # NaN has all bits of the exponent set, and this mask clears one.


class FP8Method(W8A8Method):
    """Reads a checkpoint in FP8, or quantizes one in 16 bits as it loads."""

    code_dtype = FP8

    @property
    def checkpoint_tensors(self) -> set[str]:
        return {"weight"} if self.format.quantize_on_load else super().checkpoint_tensors

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.format.quantize_on_load:
            return quantize_by_row(tensors["weight"])
        return super().convert(module, tensors)

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        super().fill_dummy(suffix, tensor, limit, generator)
        if suffix == "weight":
            tensor &= _NEVER_NAN


class BoundedFP8Method(FP8Method):
    """FBGEMM's W8A8, which clips a token's outliers so that its other values keep their bits.

    The clipping comes between the GEMM and what precedes it, so neither is fused with it.
    """

    def apply(self, kernels: Kernels, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        bound = self.format.activation_bound
        return super().apply(kernels, x.clamp(-bound, bound), weight, bias)

    def apply_after_norm(
        self,
        kernels: Kernels,
        hidden: Tensor,
        residual: Tensor,
        norm: Norm,
        scale: float,
        weight: Quantized,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Projected:
        normed = kernels.add_norm(hidden, residual, norm, scale)
        out = self.apply(kernels, normed, weight, bias)
        if activation:
            out = kernels.act_and_mul(out, activation)
        return Projected(out, normed, residual)

    def fuses_input_activation(self, weight: Quantized, num_tokens: int) -> bool:
        return False


def quantize_by_row(weight: Tensor) -> dict[str, Tensor]:
    """Returns the `weight` and `scales` of a matrix in FP8, with a scale for each row."""
    if weight.itemsize == 1:
        raise ValueError("it is quantized already")
    weight = weight.float()
    limit = torch.finfo(FP8).max
    scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / limit
    codes = (weight / scales).clamp(-limit, limit).to(FP8)
    return {"weight": codes.view(torch.uint8), "scales": scales}
