"""The base of every sublayer that moves information between tokens, such as attention."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from appliance.distributed.dp_attention import DPTokenSelection
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import InputNorm
from appliance.layers.parameters import Parameters


class MixerOutput(NamedTuple):
    """A mixer's results, for those tokens that go on."""

    hidden: Tensor  # Not yet added to the residual stream.
    residual: Tensor
    normed: Tensor  # The mixer's input.
    context: ForwardContext  # With the LoRA mapping of those tokens.


class Mixer(ABC):
    """A norm, an input GEMM, the subclass's `mix`, an output GEMM and an all-reduce.

    This class also handles what is the same for all mixers: DP attention, auxiliary hidden states,
    and dropping the tokens that nobody reads after the last layer's `mix`.
    """

    # A subclass builds these.
    in_proj: Linear
    out_proj: Linear
    sinks: Tensor | None = None

    def __init__(self, norm: InputNorm, params: Parameters, env: ModelEnv) -> None:
        assert params.layer is not None
        self._norm = norm
        self._layer = params.layer
        self._is_last = params.layer == env.stage_layers[-1]
        self._communicator = env.communicator

    @abstractmethod
    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        """Mixes the tokens, given the output and the input of `in_proj`, and updates the cache."""

    def project_output(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        """Returns this rank's partial sum of the output, given some rows of `mix`'s result."""
        return self.out_proj.forward(mixed.flatten(1).contiguous(), context)

    def forward(self, hidden: Tensor, residual: Tensor, context: ForwardContext) -> MixerOutput:
        if dp_tokens := context.buffers.dp_tokens:
            return self._forward_dp_attention(hidden, residual, context, dp_tokens)
        projected, normed, residual = self._norm.project(hidden, residual, self.in_proj, context)
        context.buffers.save_aux_hidden_states(self._layer, residual)
        mixed = self.mix(projected, normed, context)
        if self._is_last and context.last_token_indices is not None:
            mixed = mixed.index_select(0, context.last_token_indices)
            normed = normed.index_select(0, context.last_token_indices)
            residual = residual.index_select(0, context.last_token_indices)
            context = context.for_last_tokens()
        hidden = self._communicator.all_reduce(self.project_output(mixed, context))
        return MixerOutput(hidden, residual, normed, context)

    def _forward_dp_attention(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext, tokens: DPTokenSelection
    ) -> MixerOutput:
        """Mixes only this rank's tokens, and lets the all-reduce gather those of the others."""
        local_context = replace(context, lora=tokens.lora) if context.lora else context
        local_indices = tokens.local_indices[: tokens.num_selected(len(hidden))]
        inverse_indices = tokens.inverse_indices[: len(hidden)]
        normed = self._norm.forward(hidden, residual)
        local_normed = normed[local_indices]
        projected = self.in_proj.forward(local_normed, local_context)
        context.buffers.save_aux_hidden_states(self._layer, residual)
        mixed = self.mix(projected, local_normed, local_context)
        local = self.project_output(mixed, local_context)
        scattered = local[inverse_indices].masked_fill_(inverse_indices[:, None] < 0, 0)
        return MixerOutput(self._communicator.all_reduce(scattered), residual, normed, context)
