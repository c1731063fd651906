"""The layout in memory that today's quantized formats share, and its kernels."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from appliance.config.layout import LinearModule
from appliance.config.sharding import shard_shape, split
from appliance.kernels.interface import Kernels, Quantized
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
            codes=codes,
            scales=scales,
            zeros=zeros,
            order=None,
            inputs=local_inputs,
            group=self.format.group_size,
        )

    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        weight = Quantized(
            codes=converted["weight"],
            scales=converted["scales"],
            zeros=converted.get("zeros"),
            order=None,
            inputs=module.shape[1],
            group=self.format.group_size,
        )
        return dequantize(weight, slice(None))

    def apply(self, kernels: Kernels, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        return kernels.quantized_linear(x, weight, bias)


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
