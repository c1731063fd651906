"""OLMo 2's decoder layer, which norms each sublayer's output and not its input."""

from torch import Tensor

from appliance.config.model import Activation, LayerSpec
from appliance.kernels.interface import Projected
from appliance.layers.context import ForwardContext
from appliance.layers.decoder_layer import build_mixer, build_mlp, input_scale
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import PlainNorm
from appliance.layers.parameters import Parameters


class PostNormLayer:
    """A layer whose sublayers take the residual stream as it is, and add their output's norm."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        self.mixer = build_mixer(spec, ResidualAdd(env, input_scale(params, env)), params, env)
        self.mlp = build_mlp(spec, ResidualAdd(env, env.model.scales.residual), params, env)
        self._mixer_norm = PlainNorm(params.child("post_attention_layernorm"), env)
        self._mlp_norm = PlainNorm(params.child("post_feedforward_layernorm"), env)

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        hidden, residual, _, context = self.mixer.forward(hidden, residual, context)
        hidden, residual = self.mlp.forward(self._mixer_norm.forward(hidden), residual, context)
        return self._mlp_norm.forward(hidden), residual


class ResidualAdd:
    """The `InputNorm` of a sublayer that has no norm before it."""

    def __init__(self, env: ModelEnv, scale: float) -> None:
        self._scale = scale
        self._kernels = env.kernels

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return residual.add_(hidden, alpha=self._scale)

    def project(
        self,
        hidden: Tensor,
        residual: Tensor,
        linear: Linear,
        context: ForwardContext,
        activation: Activation | None = None,
    ) -> Projected:
        residual = self.forward(hidden, residual)
        out = linear.forward(residual, context)
        if activation:
            out = self._kernels.act_and_mul(out, activation)
        return Projected(out=out, normed=residual, residual=residual)
