"""Weights in the model's own dtype."""

from collections.abc import Sequence

from torch import Tensor

from appliance.config.linear import LinearModule
from appliance.config.model import Activation
from appliance.kernels.interface import Kernels, Norm, Projected
from appliance.layers.parameters import Declaration, Parameters
from appliance.layers.quantization.base import LinearMethod


class UnquantizedMethod(LinearMethod[Tensor]):
    """Keeps each module's `weight` as the checkpoint has it, so that updates can replace it."""

    def create_weight(self, modules: Sequence[LinearModule], params: Parameters) -> Tensor:
        return params.add_stacked(
            [
                Declaration(f"{module.name}.weight", module.shape, module.sharding, module.expert)
                for module in modules
            ]
        )

    def apply(self, kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return kernels.linear(x, weight, bias)

    def apply_after_norm(
        self,
        kernels: Kernels,
        hidden: Tensor,
        residual: Tensor,
        norm: Norm,
        scale: float,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None,
    ) -> Projected:
        return kernels.norm_linear(hidden, residual, norm, scale, weight, bias, activation)
