"""The interface of a linear method."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

from torch import Tensor

from appliance.config.layout import LinearModule
from appliance.config.model import Activation
from appliance.kernels.interface import ExpertWeights, Kernels, Norm, Projected
from appliance.layers.parameters import Parameters

Weight = TypeVar("Weight")


class LinearMethod(ABC, Generic[Weight]):
    """One format of a linear layer's weights: how they are held, and how they are multiplied.

    The layer keeps the `Weight`, which is whatever the method's kernels take.
    """

    @abstractmethod
    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Weight:
        """Declares the tensors of one matrix, whose rows are those of `modules` in order."""

    @abstractmethod
    def apply(self, kernels: Kernels, x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        """Returns `x` times the transposed matrix, plus the bias."""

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
        """Runs the residual add, the norm, `apply` and any gated activation.

        A method overrides this to fuse some of them.
        """
        normed = kernels.add_norm(hidden, residual, norm, scale)
        out = self.apply(kernels, normed, weight, bias)
        if activation:
            out = kernels.act_and_mul(out, activation)
        return Projected(out, normed, residual)

    def apply_moe(
        self,
        kernels: Kernels,
        x: Tensor,
        topk_slots: Tensor,
        topk_weights: Tensor,
        experts: ExpertWeights,
        activation: Activation,
        shared_output: Tensor | None,
    ) -> Tensor:
        """Returns the weighted sum of each token's experts, plus `shared_output`.

        A method overrides this if the usual MoE kernels cannot read its weights.
        """
        return kernels.fused_moe(x, topk_slots, topk_weights, experts, activation, shared_output)
