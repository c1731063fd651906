"""The table from a checkpoint's names to a model's parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

from torch import Tensor

from appliance.config.quantization import QuantSpec
from appliance.layers.parameters import Parameters

NamedTensors = Iterator[tuple[str, Tensor]]


class WeightTable(ABC):
    """The parameters that a model has declared, as loading and weight updates see them.

    Stored weight versions depend on the names, the shapes and the dtype of the first tensor.
    """

    def __init__(self, params: Parameters, quantization: QuantSpec | None = None) -> None:
        self.params = params
        self.dtype = params.dtype
        self.device = params.device
        self.quantization = quantization
        self.tensors = params.tensors  # This rank's.
        # The whole model's declarations, names and shapes. With several ranks, these have no data.
        self.global_params = params
        self.global_tensors = self.tensors
        self.tied_names: dict[str, str] = {}  # From a second name to the one in the table.
        self.update_refusal: str | None = None  # Why its weights cannot be changed, if so.
        if quantization and not all(each.quantize_on_load for each in quantization.formats):
            self.update_refusal = (
                "the checkpoint is quantized, and its weights cannot be changed: "
                "serve a 16-bit one, with --quantization fp8 if it is to run in FP8"
            )

    @property
    def num_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @cached_property
    def scales_names(self) -> dict[str, str]:
        """For each matrix that is quantized as it loads, the name of its scales."""
        return {
            f"{name}.weight": f"{name}.scales"
            for name, module in self.global_params.quantized_modules.items()
            if module.format.quantize_on_load
        }

    @cached_property
    def quantized_names(self) -> frozenset[str]:
        """The names of those matrices, and of their scales."""
        return frozenset([*self.scales_names, *self.scales_names.values()])

    @abstractmethod
    def table_name(self, name: str) -> str | None:
        """Returns the table's spelling of a checkpoint's name, or None if the tensor is unused."""

    def table_names(self, name: str) -> list[str]:
        """Returns the names that `table_tensors` yields."""
        table_name = self.table_name(name)
        return [table_name] if table_name else []

    def table_tensors(self, name: str, tensor: Tensor) -> NamedTensors:
        """Yields a checkpoint's tensor in the table's names and layout, maybe as several."""
        if table_name := self.table_name(name):
            yield table_name, tensor

    def should_load(self, name: str) -> bool:
        """Says whether this rank must read a checkpoint's tensor."""
        return bool(self.table_name(name))

    def local_shard(self, name: str, tensor: Tensor) -> Tensor | None:
        """Returns what this rank holds of one of the model's tensors, if anything."""
        return tensor

    def on_loaded(self, name: str, tensor: Tensor) -> None:
        """A hook for each tensor loaded at startup, called once this rank's shard is in place."""
        return

    def finish_loading(self) -> None:
        """Lets the layers derive what they need from the loaded weights."""
        for callback in self.params.after_loading:
            callback()

    def reread(self) -> NamedTensors | None:
        """Returns the first weights, if `table_tensors` cannot make them from the files."""
        return None
