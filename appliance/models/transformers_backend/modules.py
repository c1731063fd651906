"""Our layers, in the form of the torch modules that they replace."""

from copy import copy
from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from appliance.config.linear import LinearSpec
from appliance.config.model import Activation, MoESpec
from appliance.kernels import reference
from appliance.kernels.interface import ExpertWeights, Kernels, Norm
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.parameters import Parameters
from appliance.layers.routed_experts import RoutedExperts


@dataclass
class CurrentPass:
    """Brings a pass's context to our modules, past the code of `transformers` between them."""

    context: ForwardContext | None = None


class FusedLinear:
    """Linear modules that run as one GEMM, as long as they are called with the same tensor."""

    def __init__(
        self, spec: LinearSpec, params: Parameters, env: ModelEnv, current: CurrentPass
    ) -> None:
        self._linear = Linear(spec, params, env)
        self._output_sizes = [module.output_size for module in spec.modules]
        self._current = current
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}  # Those that no module has taken yet.

    def all_outputs(self, x: Tensor) -> Tensor:
        """Returns the modules' outputs side by side, with a row for each token."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        context = self._current.context
        return self._linear.forward(rows, context) if context else self._linear.apply(rows)

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            parts = self.all_outputs(x).view(*x.shape[:-1], -1).split(self._output_sizes, -1)
            self._outputs = dict(enumerate(parts))
        output = self._outputs.pop(index)
        self._input = x if self._outputs else None
        return output


class LinearPart(nn.Module):
    """One of the modules of a `FusedLinear`. Some models read a layer's dtype from its `weight`."""

    def __init__(
        self, fused: FusedLinear, index: int, weight: Tensor | None, bias: Tensor | None
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.fused = fused
        self._index = index

    def forward(self, x: Tensor) -> Tensor:
        return self.fused.output(self._index, x)


class GatedMLP(nn.Module):
    """The usual MLP, with one kernel for its activation and its product."""

    def __init__(self, original: Any, activation: Activation, kernels: Kernels) -> None:
        super().__init__()
        self._modules = original._modules
        self._gate_up: FusedLinear = original.gate_proj.fused
        self._activation = activation
        self._kernels = kernels

    @classmethod
    def replacing(cls, module: Any, kernels: Kernels) -> "GatedMLP | None":
        """Returns our MLP if a trial shows that `module` does no more between its GEMMs."""
        parts = dict(module.named_children())
        gate, up = parts.get("gate_proj"), parts.get("up_proj")
        is_usual = (
            isinstance(gate, LinearPart)
            and isinstance(up, LinearPart)
            and gate.fused is up.fused
            and parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"}
            and len(signature(module.forward).parameters) == 1
            and all("_proj." in name for name in module.state_dict())
        )
        if not is_usual:
            return None
        trial = copy(module)
        trial._modules = parts | {
            "gate_proj": nn.Identity(),
            "up_proj": nn.LeakyReLU(0.5),
            "down_proj": nn.Softshrink(),
        }
        x = torch.linspace(-9, 9, 64, device="cpu").sinh()[None]  # Past any limit that it has.
        try:
            expected = trial.forward(x)
        except (TypeError, ValueError, RuntimeError, IndexError):  # It needs the true sizes.
            return None
        for activation in Activation("silu"), Activation("gelu"):
            ours = F.softshrink(
                reference.act_and_mul(torch.cat([x, F.leaky_relu(x, 0.5)], 1), activation)
            )
            if isinstance(expected, Tensor) and torch.allclose(ours, expected, atol=1e-6):
                return cls(module, activation, kernels)
        return None

    def forward(self, x: Tensor, /) -> Tensor:
        intermediate = self._kernels.act_and_mul(self._gate_up.all_outputs(x), self._activation)
        out: Tensor = self.get_submodule("down_proj")(intermediate.view(*x.shape[:-1], -1))
        return out


class StackedExperts(nn.Module):
    """Experts that keep the stacked parameters of `transformers`, and run on our MoE kernels."""

    def __init__(self, original: Any, spec: MoESpec, kernels: Kernels) -> None:
        super().__init__()
        self.gate_up_proj = original.gate_up_proj
        self.down_proj = original.down_proj
        self._spec = spec
        self._kernels = kernels

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        weights = ExpertWeights(
            count=self._spec.num_experts,
            width=self._spec.intermediate_size,
            up=self.gate_up_proj.flatten(0, 1),
            up_bias=None,
            down=self.down_proj.flatten(0, 1),
            down_bias=None,
        )
        inputs = _moe_inputs(hidden_states, top_k_index, top_k_weights)
        return self._kernels.fused_moe(*inputs, weights, self._spec.activation)


class QuantizedExperts(nn.Module):
    """Experts with tensors of their own, as quantized checkpoints have them."""

    def __init__(self, spec: MoESpec, params: Parameters, env: ModelEnv) -> None:
        super().__init__()
        self._experts = RoutedExperts(spec, params, env)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self._experts.forward(*_moe_inputs(hidden_states, top_k_index, top_k_weights), None)


def _moe_inputs(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return x.contiguous(), ids.long().contiguous(), weights.float().contiguous()


class RMSNorm(nn.Module):
    """One kernel in place of the handful that `transformers` launches."""

    def __init__(self, weight: nn.Parameter, eps: float, offset: float, kernels: Kernels) -> None:
        super().__init__()
        self.weight = weight
        self._eps = eps
        self._offset = offset
        self._kernels = kernels

    @classmethod
    def replacing(cls, module: nn.Module, kernels: Kernels) -> "RMSNorm | None":
        """Returns our norm if a trial with random values shows that it equals `module`."""
        shapes = {name: tensor.shape for name, tensor in module.state_dict().items()}
        eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
        is_plain = list(shapes) == ["weight"] and len(shapes["weight"]) == 1
        if not (type(module).__name__.endswith("RMSNorm") and is_plain and eps):
            return None
        generator = torch.Generator().manual_seed(0)
        values = torch.randn(3, *shapes["weight"], generator=generator, device="cpu")
        weight, x = values[0], values[1:] * eps**0.5  # So small that the epsilon matters.
        try:
            expected = torch.func.functional_call(module, {"weight": weight}, x)
        except (TypeError, ValueError, RuntimeError, IndexError):  # It takes other inputs.
            return None
        for offset in 0.0, 1.0:
            ours = reference.add_norm(x, None, Norm(weight, eps, offset=offset), 1.0)
            if isinstance(expected, Tensor) and torch.allclose(ours, expected, atol=1e-4):
                return cls(module.get_parameter("weight"), eps, offset, kernels)
        return None

    def forward(self, x: Tensor) -> Tensor:
        norm = Norm(self.weight, self._eps, offset=self._offset)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return self._kernels.add_norm(rows, None, norm, 1.0).view(x.shape)
