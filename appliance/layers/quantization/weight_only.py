"""The layout that today's quantized formats share in memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from appliance.config.layout import LinearModule
from appliance.config.model import QuantSpec
from appliance.config.sharding import shard_shape, split
from appliance.kernels.interface import Kernels, Quantized
from appliance.layers.parameters import Declaration, Parameters
from appliance.layers.quantization.base import LinearMethod
from appliance.protocol.plan import cdiv


class WeightOnlyMethod(LinearMethod[Quantized]):
    """Holds codes with a scale for each group of inputs. Activations stay in the model's dtype."""

    def __init__(self, spec: QuantSpec) -> None:
        self.spec = spec

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Quantized:
        spec = self.spec
        first = modules[0]
        num_bytes = first.input_size * spec.bits // 8
        num_groups = cdiv(first.input_size, spec.group_size or first.input_size)
        float_codes = {"fp8": torch.float32, "mxfp4": torch.bfloat16}
        scale_dtype = float_codes.get(spec.method, torch.float16)
        codes = params.add_stacked(_declare(modules, "weight", num_bytes), torch.uint8)
        scales = params.add_stacked(_declare(modules, "scales", num_groups), scale_dtype)
        zeros = order = None
        if spec.method not in float_codes:
            zeros = params.add_stacked(_declare(modules, "zeros", num_groups), torch.uint8)
        if spec.desc_act:
            order = params.add(f"{first.name}.order", first.input_size, dtype=torch.int32)
            for module in modules[1:]:
                params.register(Declaration(f"{module.name}.order", (first.input_size,)), order)
        _, local_inputs = shard_shape(first.shape, first.sharding, params.parallel)
        return Quantized(codes, scales, zeros, order, local_inputs, spec.group_size)

    def apply(self, kernels: Kernels, x: Tensor, weight: Quantized, bias: Tensor | None) -> Tensor:
        return kernels.quantized_linear(x, weight, bias)


def _declare(modules: Sequence[LinearModule], name: str, num_columns: int) -> list[Declaration]:
    """Declares a tensor of each module, with a row for each output.

    The columns follow the inputs, and are sharded with them. A single column serves all inputs.
    """
    declarations = []
    for module in modules:
        sharding = module.output_sharding
        if module.input_sharding and num_columns > 1:
            sharding = split(module.input_sharding.group, num_columns, dim=1)
        shape = (module.output_size, num_columns)
        declarations.append(Declaration(f"{module.name}.{name}", shape, sharding, module.expert))
    return declarations
