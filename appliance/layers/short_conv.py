"""LFM's short convolution."""

from torch import Tensor

from appliance.config import recurrent_layout as layout
from appliance.config.recurrent import ShortConvSpec
from appliance.layers.causal_conv import CausalConv
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mixer import Mixer
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters


class ShortConv(Mixer):
    """A causal convolution with a gate before it and another after it."""

    def __init__(
        self, spec: ShortConvSpec, norm: InputNorm, params: Parameters, env: ModelEnv
    ) -> None:
        super().__init__(norm, params, env)
        self.in_proj = Linear(layout.in_proj(spec, env.model.hidden_size), params, env)
        self.out_proj = Linear(layout.out_proj(spec, env.model.hidden_size), params, env)
        self._conv = CausalConv(spec, params.child("conv"), has_bias=spec.bias)

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        input_gate, output_gate, x = projected.chunk(3, dim=1)
        return output_gate * self._conv.forward(input_gate * x, context)
