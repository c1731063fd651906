"""How a pipeline stage's residual stream begins, and how it ends."""

import torch
from torch import Tensor

from appliance.config.streams import FINAL_MIXER
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.hyper_connections import StreamMixer
from appliance.layers.norm import ResidualNorm
from appliance.layers.parameters import Parameters


class SingleStream:
    """The usual residual stream. The last stage ends with a norm of it."""

    def __init__(self, params: Parameters, env: ModelEnv) -> None:
        self._spec = env.model
        self._norm = None
        last = env.model.num_layers - 1
        if last in env.stage_layers:
            norm_params = params.child("model.norm").in_layer(last)
            self._norm = ResidualNorm(
                norm_params,
                env,
                env.model.scales.residual,
                may_add_one=not env.model.norms_embeddings,
            )

    def begin(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        return torch.zeros_like(hidden)

    def end(self, hidden: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        """Returns the final hidden states, or on an earlier stage the residual stream."""
        if not self._norm:
            return residual.add_(hidden, alpha=self._spec.scales.residual)
        hidden = self._norm.forward(hidden, residual)
        context.buffers.save_aux_hidden_states(self._spec.num_layers, hidden)
        return hidden


class SeveralStreams:
    """Hyper-connections' streams. Each begins as the embeddings, and the last stage mixes them."""

    def __init__(self, params: Parameters, env: ModelEnv) -> None:
        self._spec = env.model
        self._is_first_stage = 0 in env.stage_layers
        self._mixer = None
        last = env.model.num_layers - 1
        if last in env.stage_layers:
            self._mixer = StreamMixer(params.child(FINAL_MIXER).in_layer(last), env)

    def begin(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        assert self._spec.streams
        if self._is_first_stage:
            return hidden[:, None].repeat(1, self._spec.streams.count, 1)
        assert context.buffers.streams is not None
        return context.buffers.streams[: len(hidden)]

    def end(self, hidden: Tensor, residual: Tensor, context: ForwardContext) -> Tensor:
        """Returns the final hidden states. An earlier stage leaves the streams in their buffer."""
        if not self._mixer:
            assert context.buffers.streams is not None
            context.buffers.streams[: len(residual)] = residual
            return hidden
        context.buffers.save_aux_hidden_states(self._spec.num_layers, residual.flatten(1))
        if context.last_token_indices is not None:
            context = context.for_last_tokens()
        return self._mixer.forward(residual, context)
