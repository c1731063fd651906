"""The layout in memory that today's quantized formats share, and its kernels."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from appliance.config.layout import LinearModule
from appliance.config.model import Activation
from appliance.config.sharding import shard_shape, split
from appliance.kernels.device_profile import device_profile
from appliance.kernels.interface import Kernels, Norm, Projected, Quantized
from appliance.kernels.reference.quantized import dequantize
from appliance.layers.parameters import Declaration, Parameters, QuantizedModule
from appliance.layers.quantization.base import QuantizedMethod
from appliance.protocol.plan import cdiv


class WeightOnlyMethod(QuantizedMethod[Quantized]):
    """A format whose activations stay in the model's dtype.

    Each module has its codes in `weight`, as bytes. For each group of inputs, each output has one
    of its `scales`, and with integer codes one of its `zeros`.
    """

    scale_dtype: ClassVar[torch.dtype | None]  # None is the model's dtype.
    has_zero_points: ClassVar[bool] = False

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Quantized:
        first = modules[0]
        num_bytes = first.input_size * self.format.bits // 8
        num_groups = cdiv(first.input_size, self.format.group_size or first.input_size)
        codes = params.add_stacked(_declare(modules, "weight", num_bytes), torch.uint8)
        scales = params.add_stacked(_declare(modules, "scales", num_groups), self.scale_dtype)
        zeros = None
        if self.has_zero_points:
            zeros = params.add_stacked(_declare(modules, "zeros", num_groups), torch.uint8)
        _, local_inputs = shard_shape(first.shape, first.sharding, params.parallel)
        return Quantized(
            code_type=self.format.code_type,
            codes=codes,
            scales=scales,
            zeros=zeros,
            inputs=local_inputs,
            group=self.format.group_size,
        )

    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        weight = Quantized(
            code_type=self.format.code_type,
            codes=converted["weight"],
            scales=converted["scales"],
            zeros=converted.get("zeros"),
            inputs=module.shape[1],
            group=self.format.group_size,
        )
        return dequantize(weight, slice(None))

    def process_after_loading(
        self, kernels: Kernels, weight: Quantized, num_experts: int
    ) -> Quantized:
        return kernels.repack(weight, num_experts)

    def apply(self, kernels: Kernels, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        return kernels.quantized_linear(x, weight, bias)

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
        return kernels.quantized_norm_linear(
            hidden, residual, norm, scale, weight, bias, activation
        )

    def fuses_input_activation(self, weight: Quantized, num_tokens: int) -> bool:
        """One kernel activates and quantizes, unless a GEMV quantizes its input for itself."""
        gemv_max_rows = device_profile(weight.codes.device).gemv_max_rows
        return weight.quantizes_input and num_tokens > gemv_max_rows

    def apply_after_activation(
        self,
        kernels: Kernels,
        gate_up: Tensor,
        activation: Activation,
        weight: Quantized,
        bias: Tensor | None,
    ) -> Tensor:
        return kernels.quantized_linear(gate_up, weight, bias, activation)


def _declare(modules: Sequence[LinearModule], suffix: str, num_columns: int) -> list[Declaration]:
    """Declares a tensor of each module, with a row for each output.

    The columns follow the inputs, and are sharded with them. A single column serves all inputs.
    """
    declarations = []
    for module in modules:
        sharding = module.output_sharding
        if module.input_sharding and num_columns > 1:
            sharding = split(module.input_sharding.group, num_columns, dim=1)
        shape = (module.output_size, num_columns)
        declarations.append(Declaration(f"{module.name}.{suffix}", shape, sharding, module.expert))
    return declarations
