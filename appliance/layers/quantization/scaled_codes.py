"""The layout in memory that today's quantized formats share, and its kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import ClassVar

import torch
from torch import Generator, Tensor

from appliance.config.linear import LinearModule
from appliance.config.model import Activation
from appliance.config.parallel import ParallelConfig
from appliance.config.quantization import CodeType
from appliance.config.sharding import shard_shape, split
from appliance.kernels.interface import Kernels, Norm, Projected, Quantized
from appliance.kernels.reference.quantized import dequantize
from appliance.layers.parameters import Declaration, Parameters, QuantizedModule
from appliance.layers.quantization.base import QuantizedMethod
from appliance.protocol.plan import cdiv

_MAX_CODES: Mapping[CodeType, int] = MappingProxyType(
    {"fp8": 448, "int8": 128, "uint8": 128, "uint4": 8, "mxfp4": 6, "nvfp4": 6}
)
_DUMMY_INPUT_RANGE = 4  # A dummy norm's outputs, as a multiple of its weights.


class ScaledCodesMethod(QuantizedMethod[Quantized]):
    """A format whose weights are codes times scales, which the usual kernels multiply.

    Each module has its codes in `weight`, as bytes. For each group of inputs, each output has one
    of its `scales`, and with integer codes one of its `zeros`. Static 8-bit activations add
    one number, `input_scale`.
    """

    scale_dtype: ClassVar[torch.dtype | None]  # None is the model's dtype.
    has_zero_points: ClassVar[bool] = False
    has_row_scales: ClassVar[bool] = False

    @property
    def max_code(self) -> int:
        """The largest magnitude that a code stands for, with any zero point in the middle."""
        return _MAX_CODES[self.format.code_type]

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Quantized:
        first = modules[0]
        num_bytes = first.input_size * self.format.bits // 8
        num_groups = cdiv(first.input_size, self.format.group_size or first.input_size)
        codes = params.add_stacked(_declare(modules, "weight", num_bytes), torch.uint8)
        scales = params.add_stacked(_declare(modules, "scales", num_groups), self.scale_dtype)
        zeros = None
        if self.has_zero_points:
            zeros = params.add_stacked(_declare(modules, "zeros", num_groups), torch.uint8)
        row_scales = None
        if self.has_row_scales:
            row_scales = params.add_stacked(_declare(modules, "row_scales", 1), torch.float32)
        input_scales = None
        if self.format.activations == "static":
            parts = [Declaration(f"{m.name}.input_scale", (1,), expert=m.expert) for m in modules]
            input_scales = params.add_stacked(parts, torch.float32)
        block_rows = self.format.block_rows
        _, local_inputs = shard_shape(first.shape, first.sharding, params.parallel)
        return Quantized(
            code_type=self.format.code_type,
            codes=codes,
            scales=scales,
            zeros=zeros,
            row_scales=row_scales,
            inputs=local_inputs,
            group=self.format.group_size,
            block_rows=block_rows if _has_whole_blocks(modules, block_rows, params.parallel) else 1,
            quantizes_input=bool(self.format.activations),
            input_scales=input_scales,
        )

    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        weight = Quantized(
            code_type=self.format.code_type,
            codes=converted["weight"],
            scales=converted["scales"],
            zeros=converted.get("zeros"),
            row_scales=converted.get("row_scales"),
            inputs=module.shape[1],
            group=self.format.group_size,
        )
        return dequantize(weight, slice(None))

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        if suffix == "weight":
            tensor.random_(0, 256, generator=generator)
        elif suffix == "input_scale":
            tensor.fill_(_DUMMY_INPUT_RANGE * limit / self.max_code)
        else:
            tensor.fill_(limit / self.max_code)

    def process_after_loading(
        self, kernels: Kernels, weight: Quantized, num_experts: int
    ) -> Quantized:
        """Gives modules with one input the largest of their static scales, and repacks."""
        if weight.input_scales is not None:
            by_expert = weight.input_scales.view(num_experts, -1)
            by_expert.copy_(by_expert.amax(1, keepdim=True))
            weight = replace(weight, input_scales=by_expert[:, 0])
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
        """One kernel activates and quantizes, but a single token's GEMV quantizes for itself."""
        return weight.quantizes_input and num_tokens > 1

    def apply_after_activation(
        self,
        kernels: Kernels,
        gate_up: Tensor,
        activation: Activation,
        weight: Quantized,
        bias: Tensor | None,
    ) -> Tensor:
        return kernels.quantized_linear(gate_up, weight, bias, activation)


def _has_whole_blocks(
    modules: Sequence[LinearModule], block_rows: int, parallel: ParallelConfig
) -> bool:
    """Says whether this rank's rows of each module start and end where blocks of scales do."""
    for sharding, size in {(module.output_sharding, module.output_size) for module in modules}:
        for rows in sharding.ranges(parallel) if sharding else [range(size)]:
            if rows.start % block_rows or rows.stop % block_rows:
                return False
    return True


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
