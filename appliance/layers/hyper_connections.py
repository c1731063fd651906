"""Hyper-connections: Qwen4's decoder layer, whose residual stream is several streams wide.

All ranks hold all of the streams, as [tokens, streams, hidden].
"""

import torch.nn.functional as F
from torch import Tensor

from appliance.config import streams as layout
from appliance.config.model import Activation, LayerSpec
from appliance.kernels.interface import Projected
from appliance.layers.context import ForwardContext
from appliance.layers.decoder_layer import build_mixer, build_mlp
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.ngram_layer import NgramLayer
from appliance.layers.norm import StreamNorm
from appliance.layers.parameters import Parameters


class StreamMixer:
    """Turns the streams into one hidden state: the mean of their norms, each under its gates."""

    def __init__(self, params: Parameters, env: ModelEnv) -> None:
        assert env.model.streams
        self.norm = StreamNorm(params.child("hc_norm"), env)
        linears = layout.gate_linears(env.model.streams, env.model.hidden_size)
        self._down, self._up = (Linear(linear, params, env) for linear in linears)

    def forward(self, streams: Tensor, context: ForwardContext | None) -> Tensor:
        """With no context, no adapter applies."""
        return self.mix(self.norm.forward(streams), context)

    def mix(self, normed: Tensor, context: ForwardContext | None) -> Tensor:
        def project(linear: Linear, x: Tensor) -> Tensor:
            return linear.forward(x, context) if context else linear.apply(x)

        latent = F.silu(project(self._down, normed.flatten(1)) / normed.shape[1])
        gates = project(self._up, latent).sigmoid_()
        return (gates.view_as(normed) * normed).mean(1)


class HyperConnection:
    """What a sublayer takes from the streams, and how its output goes back to them."""

    def __init__(self, params: Parameters, env: ModelEnv) -> None:
        assert env.model.streams
        self._mixer = StreamMixer(params, env)
        share_linear = layout.share_linear(env.model.streams, env.model.hidden_size)
        self._share_proj = Linear(share_linear, params, env)

    def forward(self, streams: Tensor, context: ForwardContext) -> tuple[Tensor, Tensor]:
        """Returns the sublayer's input, and each stream's share of its output."""
        normed = self._mixer.norm.forward(streams)
        shares = self._share_proj.forward(normed.flatten(1), context) / streams.shape[1]
        return self._mixer.mix(normed, context), 2 * shares.sigmoid()


class HyperConnectedLayer:
    """A `DecoderLayer` that reads only the streams, and returns them with its outputs added."""

    def __init__(self, spec: LayerSpec, params: Parameters, env: ModelEnv) -> None:
        self._ngrams = None
        if spec.ngrams:
            self._ngrams = NgramLayer(spec.ngrams, params.child(layout.NGRAM_MODULE), env)
        self._mixer_connection, self._mlp_connection = (
            HyperConnection(params.child(name), env) for name in layout.CONNECTIONS
        )
        self.mixer = build_mixer(spec, _NoNorm(env), params, env)
        self.mlp = build_mlp(spec, _NoNorm(env), params, env)

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        streams = residual
        if self._ngrams:
            streams = streams + self._ngrams.forward(streams, context)
        # The shares go in the residual's place, so that they are left with the same tokens.
        hidden, shares = self._mixer_connection.forward(streams, context)
        hidden, shares, _, context = self.mixer.forward(hidden, shares, context)
        if len(hidden) < len(streams):
            assert context.last_token_indices is not None
            streams = streams.index_select(0, context.last_token_indices)
        streams = streams.addcmul(hidden[:, None], shares[:, :, None])
        hidden, shares = self.mlp.forward(*self._mlp_connection.forward(streams, context), context)
        return hidden, streams.addcmul_(hidden[:, None], shares[:, :, None])


class _NoNorm:
    """The `InputNorm` of a sublayer whose input is ready. It leaves the residual alone."""

    def __init__(self, env: ModelEnv) -> None:
        self._kernels = env.kernels

    def forward(self, hidden: Tensor, residual: Tensor) -> Tensor:
        return hidden

    def project(
        self,
        hidden: Tensor,
        residual: Tensor,
        linear: Linear,
        context: ForwardContext,
        activation: Activation | None = None,
    ) -> Projected:
        out = linear.forward(hidden, context)
        if activation:
            out = self._kernels.act_and_mul(out, activation)
        return Projected(out=out, normed=hidden, residual=residual)
