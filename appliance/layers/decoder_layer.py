"""Decoder layers, each a mixer and an MLP. They differ in where their norms are.

A sublayer's output is added to the residual stream by the next sublayer, whose norm kernel does
both. So the stream between sublayers is the pair `hidden` and `residual`.
"""

from typing import Protocol

from torch import Tensor

from appliance.config.layout import ATTENTION, MLP
from appliance.config.model import AttentionSpec, LayerSpec, MlpSpec, MoESpec
from appliance.config.recurrent import GatedDeltaSpec, Mamba2Spec, ShortConvSpec
from appliance.layers.attention import Attention
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.gated_delta import GatedDeltaNet
from appliance.layers.mamba import Mamba2
from appliance.layers.mixer import Mixer
from appliance.layers.mla import MLA
from appliance.layers.mlp import DenseMLP
from appliance.layers.moe import MoE
from appliance.layers.moe_beside_mlp import MoEBesideMLP
from appliance.layers.norm import InputNorm, PlainNorm, ResidualNorm
from appliance.layers.parameters import Parameters
from appliance.layers.short_conv import ShortConv


class DecoderLayer(Protocol):
    """One layer of a decoder."""

    @property
    def mixer(self) -> Mixer | None: ...

    @property
    def mlp(self) -> DenseMLP | MoE | MoEBesideMLP | None: ...

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """Returns the MLP's output and the residual stream, to which it is not yet added."""


class PreNormLayer:
    """The usual layer, with a norm before each sublayer."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        scale = env.model.scales.residual
        mixer_norm = ResidualNorm(params.child("input_layernorm"), env, input_scale(params, env))
        mlp_norm = ResidualNorm(params.child("post_attention_layernorm"), env, scale)
        self.mixer = build_mixer(spec, mixer_norm, params, env)
        self.mlp = build_mlp(spec, mlp_norm, params, env)

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        hidden, residual, _, context = self.mixer.forward(hidden, residual, context)
        return self.mlp.forward(hidden, residual, context)


class SandwichLayer:
    """Gemma's layer, with a norm before each sublayer and another after it."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        scale = env.model.scales.residual
        mixer_norm = ResidualNorm(params.child("input_layernorm"), env, input_scale(params, env))
        mlp_norm = ResidualNorm(params.child("pre_feedforward_layernorm"), env, scale)
        self.mixer = build_mixer(spec, mixer_norm, params, env)
        self.mlp = build_mlp(spec, mlp_norm, params, env)
        eps = env.model.post_norm_eps
        self._post_mixer_norm = PlainNorm(params.child("post_attention_layernorm"), env, eps=eps)
        self._post_mlp_norm = PlainNorm(params.child("post_feedforward_layernorm"), env, eps=eps)

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        hidden, residual, _, context = self.mixer.forward(hidden, residual, context)
        hidden = self._post_mixer_norm.forward(hidden)
        hidden, residual = self.mlp.forward(hidden, residual, context)
        return self._post_mlp_norm.forward(hidden), residual


class ParallelLayer:
    """A layer whose mixer and MLP both take the output of its one norm."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        assert isinstance(spec.mlp, MlpSpec)
        norm = ResidualNorm(params.child("input_layernorm"), env, input_scale(params, env))
        self.mixer = build_mixer(spec, norm, params, env)
        self.mlp = DenseMLP(spec.mlp, norm, params.child(MLP), env)
        self._scale = env.model.scales.residual

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        hidden, residual, normed, context = self.mixer.forward(hidden, residual, context)
        residual.add_(hidden, alpha=self._scale)
        return self.mlp.forward_normed(normed, context), residual


class SingleSublayer:
    """Nemotron's layer, which has a norm and then either a mixer or an MLP."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        assert params.layer is not None
        norm = ResidualNorm(params.child("norm"), env, input_scale(params, env))
        self.mixer = build_mixer(spec, norm, params, env) if spec.mixer else None
        self.mlp = build_mlp(spec, norm, params, env) if spec.mlp else None
        self._layer = params.layer

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        if self.mixer:
            hidden, residual, _, _ = self.mixer.forward(hidden, residual, context)
        if self.mlp:
            hidden, residual = self.mlp.forward(hidden, residual, context)
            context.buffers.save_aux_hidden_states(self._layer, residual)
        return hidden, residual


def build_mixer(spec: LayerSpec, norm: InputNorm, params: Parameters, env: ModelEnv) -> Mixer:
    mixer = spec.mixer
    assert mixer
    if isinstance(mixer, AttentionSpec):
        attention_type = MLA if mixer.mla else Attention
        return attention_type(mixer, norm, params.child(ATTENTION), env)
    params = params.child(mixer.module_name)
    match mixer:
        case ShortConvSpec():
            return ShortConv(mixer, norm, params, env)
        case GatedDeltaSpec():
            return GatedDeltaNet(mixer, norm, params, env)
        case Mamba2Spec():
            return Mamba2(mixer, norm, params, env)


def build_mlp(
    spec: LayerSpec, norm: InputNorm, params: Parameters, env: ModelEnv
) -> DenseMLP | MoE:
    assert spec.mlp
    if isinstance(spec.mlp, MoESpec):
        return MoE(spec.mlp, norm, params.child(MLP), env)
    return DenseMLP(spec.mlp, norm, params.child(MLP), env)


def input_scale(params: Parameters, env: ModelEnv) -> float:
    """Returns the factor by which a layer's `hidden` is added to the residual stream."""
    if params.layer == 0:
        return env.model.scales.input
    if params.layer == env.stage_layers[0]:  # Its `hidden` is the previous stage's residual stream.
        return 1.0
    return env.model.scales.residual
