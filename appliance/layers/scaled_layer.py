"""Gemma 4's decoder layer."""

from torch import Tensor

from appliance.config.model import LayerSpec, MoESpec
from appliance.layers.context import ForwardContext
from appliance.layers.decoder_layer import build_mixer, build_mlp
from appliance.layers.env import ModelEnv
from appliance.layers.moe_beside_mlp import MoEBesideMLP
from appliance.layers.norm import PlainNorm, ResidualNorm
from appliance.layers.parameters import Parameters
from appliance.layers.per_layer_embeddings import PerLayerInput


class ScaledLayer:
    """A sandwich layer, then any per-layer input, and then a learned factor on the whole stream."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        assert params.layer is not None
        mixer_norm = ResidualNorm(params.child("input_layernorm"), env, 1.0)
        mlp_norm = ResidualNorm(params.child("pre_feedforward_layernorm"), env, 1.0)
        self.mixer = build_mixer(spec, mixer_norm, params, env)
        self.mlp = (
            MoEBesideMLP(spec.mlp, mlp_norm, params, env)
            if isinstance(spec.mlp, MoESpec)
            else build_mlp(spec, mlp_norm, params, env)
        )
        self._post_mixer_norm = PlainNorm(params.child("post_attention_layernorm"), env)
        self._post_mlp_norm = ResidualNorm(params.child("post_feedforward_layernorm"), env, 1.0)
        self._per_layer_input = None
        if spec.per_layer_input_size:
            self._per_layer_input = PerLayerInput(spec.per_layer_input_size, params, env)
        self._scale = params.add("layer_scalar", 1)
        self._layer = params.layer
        self._kernels = env.kernels

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        hidden, residual, _, context = self.mixer.forward(hidden, residual, context)
        hidden = self._post_mixer_norm.forward(hidden)
        routed = None
        if isinstance(self.mlp, MoEBesideMLP):
            hidden, routed, residual = self.mlp.forward(hidden, residual, context)
        else:
            hidden, residual = self.mlp.forward(hidden, residual, context)
        hidden = self._post_mlp_norm.forward(hidden, routed)  # The norm of their sum.
        if self._per_layer_input:
            assert context.per_layer_inputs is not None
            inputs = context.of_kept_tokens(context.per_layer_inputs[:, self._layer], len(hidden))
            hidden = self._per_layer_input.forward(residual.add_(hidden), inputs, context)
        self._kernels.scale_both(hidden, residual, self._scale)
        return hidden, residual
