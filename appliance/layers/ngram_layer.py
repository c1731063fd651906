"""Adds the embeddings of each token's n-grams to the residual streams."""

from torch import Tensor

from appliance.config.streams import NgramSpec, ngram_linear
from appliance.kernels.recurrent import LayerState
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import StreamNorm
from appliance.layers.parameters import Parameters

_MIN_SCORE = 1e-6  # In magnitude, before its root is taken.


class NgramLayer:
    """Gates the n-grams' value by how well their key fits each stream, and then convolves it.

    The runner looks the embeddings up before the forward pass. Every rank has all of the rest.
    """

    def __init__(self, spec: NgramSpec, params: Parameters, env: ModelEnv) -> None:
        model = env.model
        assert model.streams
        assert params.layer is not None
        self._proj = Linear(ngram_linear(spec, model.streams, model.hidden_size), params, env)
        self._key_norm = StreamNorm(params.child("norm_key"), env)
        self._query_norm = StreamNorm(params.child("norm_query"), env)
        self._conv_norm = StreamNorm(params.child("norm_conv"), env)
        self._conv_weight = params.add("conv1d.weight", model.stream_size, 1, spec.conv_width)
        self._spec = spec
        self._layer = params.layer
        self._column = list(model.ngram_layers).index(params.layer)

    def forward(self, streams: Tensor, context: ForwardContext) -> Tensor:
        num_tokens, _, hidden_size = streams.shape
        assert context.buffers.ngram_embeddings is not None
        embeddings = context.buffers.ngram_embeddings[:num_tokens, self._column].contiguous()
        projected = self._proj.forward(embeddings, context).unflatten(1, (-1, hidden_size))
        keys = self._key_norm.forward(projected[:, :-1])
        scores = (keys * self._query_norm.forward(streams)).sum(2, keepdim=True) / hidden_size**0.5
        gates = (scores.abs().clamp_(min=_MIN_SCORE).sqrt_() * scores.sign()).sigmoid_()
        values: Tensor = gates * projected[:, -1:]
        return values + self._convolve(self._conv_norm.forward(values), context).view_as(values)

    def _convolve(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Runs the dilated convolution as a plain one, with zeros between its weights."""
        weight = self._conv_weight.new_zeros(len(self._conv_weight), 1, self._spec.conv_span)
        weight[:, :, :: self._spec.dilation] = self._conv_weight
        ring = context.layer_states[self._layer].ngram_conv
        assert context.recurrence
        assert ring is not None
        return context.recurrence.conv(x.flatten(1), weight, None, LayerState(ring))
