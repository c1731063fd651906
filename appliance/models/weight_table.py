"""The table from names to parameters, which loading and every update go through."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.model import QuantSpec
from appliance.kernels.interface import Kernels, Quantized

Named = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True, slots=True)
class Linear:
    weight: Tensor | Quantized  # [out, in]
    bias: Tensor | None
    name: str  # Of the first of the checkpoint's modules that it joins.
    widths: tuple[int, ...]  # Of each of them.

    def apply(self, x: Tensor, kernels: Kernels) -> Tensor:
        if isinstance(self.weight, Quantized):
            return kernels.quantized_linear(x, self.weight, self.bias)
        return kernels.linear(x, self.weight, self.bias)


class WeightTable(ABC):
    """Allocated once and never moved: loading copies into the views of `table`."""

    def __init__(
        self, dtype: torch.dtype, device: torch.device, quantization: QuantSpec | None = None
    ) -> None:
        self.dtype = dtype
        self.device = device
        self.quantization = quantization
        self.tensors: dict[str, Tensor] = {}
        self.global_tensors = (
            self.tensors
        )  # The model's names and shapes, of which a rank may hold parts.
        self.tied_names: dict[str, str] = {}  # From a second name to the one in the table.
        self.new: Callable[..., Tensor] = torch.empty(0, dtype=dtype, device=device).new_empty

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @abstractmethod
    def table_name(self, name: str) -> str | None:
        """What the table calls a checkpoint's tensor. None if the model has no use for it."""

    def should_load(self, name: str) -> bool:
        """Whether this rank must read a checkpoint's tensor."""
        return bool(self.table_name(name))

    def table_names(self, name: str) -> list[str]:
        """Those that `own_tensors` gives."""
        return [own] if (own := self.table_name(name)) else []

    def table_tensors(self, name: str, tensor: Tensor) -> Named:
        """A checkpoint's tensor, in the table's names and layout."""
        if own := self.table_name(name):
            yield own, tensor

    def local_shard(self, name: str, whole: Tensor) -> Tensor | None:
        """What this rank holds of one of the model's tensors."""
        return whole

    def on_loaded(self, name: str, whole: Tensor) -> None:
        """Hears of each of the first weights' tensors that it holds a part of."""
        return

    def reread(self) -> Named | None:
        """The tensors that it was loaded with, if `own_tensors` cannot make them from the files."""
        return None

    def named(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        tensor = self.tensors[name] = self.new(shape, dtype=dtype)
        return tensor

    def weight(self, module: str, *shape: int) -> Tensor:
        return self.named(f"{module}.weight", *shape)

    def linear(self, prefix: str, inputs: int, parts: dict[str, int], biased: bool) -> Linear:
        """One matrix for several of the checkpoint's, each a slice of its rows."""
        modules, rows = [prefix + name for name in parts], [*parts.values()]
        weight = self._quantized(modules, sum(rows), inputs) or self.new(sum(rows), inputs)
        bias = self.new(sum(rows)) if biased else None
        stacked: dict[str, Tensor | None]
        if isinstance(weight, Quantized):
            stacked = {"weight": weight.codes, "scales": weight.scales, "zeros": weight.zeros}
            if weight.order is not None:
                self.tensors |= {f"{module}.order": weight.order for module in modules}
        else:
            stacked = {"weight": weight}
        for name, whole in (stacked | {"bias": bias}).items():
            if whole is not None:
                names = (f"{module}.{name}" for module in modules)
                self.tensors.update(zip(names, whole.split_with_sizes(rows), strict=True))
        return Linear(weight, bias, modules[0], tuple(rows))

    def _quantized(self, modules: list[str], outputs: int, inputs: int) -> Quantized | None:
        if not (spec := self.quantization) or not any(map(spec.covers, modules)):
            return None
        if not all(map(spec.covers, modules)):
            raise StartError(f"{' and '.join(modules[:3])} must all be quantized, or none of them")
        groups = outputs, -(-inputs // (spec.group_size or inputs))
        kinds = {"fp8": torch.float32, "mxfp4": torch.bfloat16}
        return Quantized(
            self.new(outputs, inputs * spec.bits // 8, dtype=torch.uint8),
            self.new(groups, dtype=kinds.get(spec.method, torch.float16)),
            None if spec.method in kinds else self.new(groups, dtype=torch.uint8),
            self.new(inputs, dtype=torch.int32) if spec.desc_act else None,
            inputs,
            spec.group_size,
        )
