"""GPTQ's 4-bit weights, with act-order (`desc_act`) or without."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.layout import LinearModule
from appliance.config.model import QuantSpec
from appliance.kernels.interface import Quantized
from appliance.layers.parameters import Declaration, Parameters, QuantizedModule
from appliance.layers.quantization.weight_only import WeightOnlyMethod, pack_int4, unpack_int4


class GPTQMethod(WeightOnlyMethod):
    """Reads matrices of [inputs, outputs], with eight inputs packed into each int32.

    With act-order, `g_idx` gives each input's group. The columns are then sorted by group, and the
    kernel gathers its input in that `order`.
    """

    scale_dtype = torch.float16
    has_zero_points = True

    def __init__(self, spec: QuantSpec) -> None:
        super().__init__(spec)
        self._orders: dict[str, Tensor] = {}  # Of the GEMMs read so far, by their first module.

    @property
    def checkpoint_tensors(self) -> set[str]:
        packed = {"qweight", "qzeros", "scales"}
        return packed | {"g_idx"} if self.spec.desc_act else packed

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Quantized:
        weight = super().create_weight(modules, params)
        if not self.spec.desc_act:
            return weight
        first, *others = modules
        order = params.add(f"{first.name}.order", first.input_size, dtype=torch.int32)
        for module in others:  # They have one input, and so one order.
            params.register(Declaration(f"{module.name}.order", (module.input_size,)), order)
        return replace(weight, order=order)

    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        codes = unpack_int4(tensors["qweight"].T)
        zeros = (unpack_int4(tensors["qzeros"]).T + self.spec.zero_point_offset) & 15
        converted = {"scales": tensors["scales"].T, "zeros": zeros}
        if self.spec.desc_act:
            converted["order"] = self._read_order(module, tensors["g_idx"])
            codes = codes[:, converted["order"]]
        return converted | {"weight": pack_int4(codes)}

    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        weight = super().dequantize(module, converted)
        return weight[:, converted["order"].argsort()] if self.spec.desc_act else weight

    def process_after_loading(self, weight: Quantized) -> Quantized:
        """Drops an order that moves no input, as with one group, so that no call gathers."""
        if weight.order is None:
            return weight
        identity = torch.arange(weight.inputs, dtype=torch.int32, device=weight.order.device)
        return replace(weight, order=None) if torch.equal(weight.order, identity) else weight

    def _read_order(self, module: QuantizedModule, g_idx: Tensor) -> Tensor:
        """Returns the inputs sorted by group, so that a group's columns are neighbours."""
        groups, order = g_idx.sort(stable=True)
        group_size = self.spec.group_size or len(groups)
        expected = torch.arange(len(groups), device=groups.device) // group_size
        if not torch.equal(groups.long(), expected):
            raise ValueError("its groups differ in size")
        if not torch.equal(self._orders.setdefault(module.fused_with, order), order):
            raise StartError(f"{module.name} has another g_idx than the layers beside it")
        return order
