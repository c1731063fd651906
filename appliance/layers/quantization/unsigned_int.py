"""What the formats of unsigned integers share: zero points, and any order of the columns."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Generator, Tensor

from appliance.config.errors import StartError
from appliance.config.linear import LinearModule
from appliance.config.quantization import WeightFormat
from appliance.kernels.interface import Kernels, Quantized
from appliance.layers.parameters import Declaration, Parameters, QuantizedModule
from appliance.layers.quantization.scaled_codes import ScaledCodesMethod


class UnsignedIntMethod(ScaledCodesMethod):
    """A format of 4-bit or 8-bit integers, with a scale and a zero point for each group of inputs.

    With act-order, `g_idx` gives each input's group. The columns are then sorted by group, and the
    kernel gathers its input in that `order`.
    """

    has_zero_points = True

    def __init__(self, format_: WeightFormat) -> None:
        super().__init__(format_)
        self._orders: dict[str, Tensor] = {}  # Of the GEMMs read so far, by their first module.

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Quantized:
        weight = super().create_weight(modules, params)
        if not self.format.desc_act:
            return weight
        first, *others = modules
        order = params.add(f"{first.name}.order", first.input_size, dtype=torch.int32)
        for module in others:  # They have one input, and so one order.
            params.register(Declaration(f"{module.name}.order", (module.input_size,)), order)
        return replace(weight, order=order)

    def is_redundant(self, suffix: str, tensor: Tensor) -> bool:
        """Accepts a `g_idx` without act-order, which GPTQ saves, if it moves no input."""
        if suffix != "g_idx":
            return False
        if not self._is_in_order(tensor):
            raise ValueError("its g_idx has another group size, or act-order")
        return True

    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        weight = super().dequantize(module, converted)
        return weight[:, converted["order"].argsort()] if self.format.desc_act else weight

    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        if suffix == "zeros":
            tensor.fill_(self.max_code)
        elif suffix == "order":
            tensor.copy_(torch.randperm(len(tensor), generator=generator, device=tensor.device))
        else:
            super().fill_dummy(suffix, tensor, limit, generator)

    def process_after_loading(
        self, kernels: Kernels, weight: Quantized, num_experts: int
    ) -> Quantized:
        """Drops an order that moves no input, as with one group, so that no call gathers."""
        identity = torch.arange(weight.inputs, dtype=torch.int32, device=weight.codes.device)
        if weight.order is not None and torch.equal(weight.order, identity):
            weight = replace(weight, order=None)
        return super().process_after_loading(kernels, weight, num_experts)

    def unpack(self, words: Tensor, places: Sequence[int] = ()) -> Tensor:
        """Unpacks each int32 of a matrix into columns. `places` says where in it each one lies."""
        if words.dtype != torch.int32:
            raise ValueError(f"it is packed in {words.dtype}")
        bits = self.format.bits
        mask = 2**bits - 1
        shifts = [bits * place for place in places or range(32 // bits)]
        columns = [((words >> shift) & mask).to(torch.uint8) for shift in shifts]
        return torch.stack(columns, dim=-1).flatten(1)

    def pack_codes(
        self, module: QuantizedModule, codes: Tensor, g_idx: Tensor | None
    ) -> dict[str, Tensor]:
        """Returns the `weight` and any `order`, for unpacked `codes` of [outputs, inputs]."""
        if g_idx is None:
            return {"weight": self._pack_bytes(codes)}
        order = self._read_order(module, g_idx)
        return {"order": order, "weight": self._pack_bytes(codes[:, order])}

    def _pack_bytes(self, codes: Tensor) -> Tensor:
        """Packs each two columns of 4 bits into a byte, with the first in its low half."""
        return codes if self.format.bits == 8 else codes[:, ::2] | (codes[:, 1::2] << 4)

    def _read_order(self, module: QuantizedModule, g_idx: Tensor) -> Tensor:
        """Returns the inputs sorted by group, so that a group's columns are neighbours."""
        groups, order = g_idx.sort(stable=True)
        if not self._is_in_order(groups):
            raise ValueError("its groups differ in size")
        if not torch.equal(self._orders.setdefault(module.fused_with, order), order):
            raise StartError(f"{module.name} has another g_idx than the layers beside it")
        return order

    def _is_in_order(self, groups: Tensor) -> bool:
        """Says whether each group is a run of neighbouring inputs, of the format's size."""
        group_size = self.format.group_size or len(groups)
        expected = torch.arange(len(groups), device=groups.device) // group_size
        return torch.equal(groups.long(), expected)
