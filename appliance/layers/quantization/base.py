"""The interface of a linear method."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import ClassVar, Generic, TypeVar

from torch import Generator, Tensor

from appliance.config.linear import LinearModule
from appliance.config.model import Activation
from appliance.config.quantization import WeightFormat
from appliance.kernels.interface import ExpertWeights, Kernels, Norm, Projected, SharedOutput
from appliance.layers.parameters import Parameters, QuantizedModule

Weight = TypeVar("Weight")


class LinearMethod(ABC, Generic[Weight]):
    """One format of a linear layer's weights: how they are held, and how they are multiplied.

    The layer keeps the `Weight`, which is whatever the method's kernels take.
    """

    @abstractmethod
    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Weight:
        """Declares the tensors of one matrix, whose rows are those of `modules` in order."""

    def process_after_loading(self, kernels: Kernels, weight: Weight, num_experts: int) -> Weight:
        """Returns the weight to apply, once this rank's shards are loaded: the moment to repack.

        Repacked values must lie in declared tensors, since only those are counted, and are freed
        while the engine sleeps. A dense layer has one expert.
        """
        return weight

    @abstractmethod
    def apply(self, kernels: Kernels, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """Returns `x` times the transposed matrix, plus the bias."""

    @abstractmethod
    def apply_after_norm(
        self,
        kernels: Kernels,
        hidden: Tensor,
        residual: Tensor,
        norm: Norm,
        scale: float,
        weight: Weight,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Projected:
        """Runs the residual add, the norm, `apply` and any gated activation, fused if it can."""

    def fuses_input_activation(self, weight: Weight, num_tokens: int) -> bool:
        """Says whether a gated activation is better left to `apply_after_activation`.

        Otherwise the GEMM before the activation fuses it.
        """
        return False

    def apply_after_activation(
        self,
        kernels: Kernels,
        gate_up: Tensor,
        activation: Activation,
        weight: Weight,
        bias: Tensor | None,
    ) -> Tensor:
        """Runs a gated activation, and then `apply`."""
        return self.apply(kernels, kernels.act_and_mul(gate_up, activation), weight, bias)

    def apply_moe(
        self,
        kernels: Kernels,
        x: Tensor,
        topk_slots: Tensor,
        topk_weights: Tensor,
        experts: ExpertWeights,
        activation: Activation,
        shared: SharedOutput | None,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts, plus the shared expert's output.

        A method overrides this if the usual MoE kernels cannot read its weights.
        """
        return kernels.fused_moe(x, topk_slots, topk_weights, experts, activation, shared)


class QuantizedMethod(LinearMethod[Weight]):
    """A linear method whose checkpoints need converting.

    A checkpoint's tensors are named here without their module, as in "qweight".
    """

    aliases: ClassVar[Mapping[str, str]] = MappingProxyType({})  # From a name to the usual one.
    converts_on_device: ClassVar[bool] = True

    def __init__(self, format_: WeightFormat) -> None:
        self.format = format_

    @property
    @abstractmethod
    def checkpoint_tensors(self) -> set[str]:
        """The tensors that the checkpoint has for each quantized module."""

    def is_redundant(self, suffix: str, tensor: Tensor) -> bool:
        """Says whether a module's tensor that is not among `checkpoint_tensors` can be skipped.

        Raises `ValueError` if the tensor contradicts the format.
        """
        return False

    @abstractmethod
    def convert(self, module: QuantizedModule, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns a whole module's `checkpoint_tensors` into those that `create_weight` declared.

        Raises `ValueError`, or whatever torch does, if they are not in the method's format.
        """

    @abstractmethod
    def dequantize(self, module: QuantizedModule, converted: dict[str, Tensor]) -> Tensor:
        """Returns the matrix that the result of `convert` stands for."""

    @abstractmethod
    def fill_dummy(self, suffix: str, tensor: Tensor, limit: float, generator: Generator) -> None:
        """Fills a declared tensor, so that the matrix has random values up to about `limit`."""
