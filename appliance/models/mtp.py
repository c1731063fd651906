"""The draft head for multi-token prediction (MTP). Its tensors have DeepSeek's names."""

import torch
from torch import Tensor

from appliance.config.layout import LAYERS
from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Lora
from appliance.layers.context import ForwardContext
from appliance.layers.draft_lm_head import DraftLMHead
from appliance.layers.env import ModelEnv
from appliance.layers.hyper_connections import StreamMixer
from appliance.layers.lm_head import LMHead
from appliance.layers.norm import PlainNorm, ResidualNorm, StreamNorm
from appliance.layers.parameters import Parameters
from appliance.models.decoder import Decoder, build_layer
from appliance.models.decoder_weights import ATTENTION_SCALES
from appliance.models.moe_checkpoints import unstack_experts
from appliance.models.weight_table import NamedTensors, WeightTable

_UNUSED = ("embed_tokens.weight", "shared_head.head.weight", "inv_freq", *ATTENTION_SCALES)


class MtpHead:
    """A `CausalLM` of one more decoder layer, which the target model's checkpoint brings.

    The embeddings are the target model's, and so is `lm_head`, or a copy of it. Before `forward`,
    the caller puts each token's hidden state into `input_states`.
    """

    def __init__(
        self,
        params: Parameters,
        env: ModelEnv,
        target: Decoder,
        max_tokens: int,
        lm_head: LMHead | DraftLMHead,
    ) -> None:
        spec = env.model
        assert target.embedding
        params = params.child(_module_name(spec)).in_layer(0)
        self._embedding_norm = PlainNorm(params.child("enorm"), env)
        self._state_norm = PlainNorm(params.child("hnorm"), env)
        self._eh_proj = params.add("eh_proj.weight", spec.hidden_size, 2 * spec.hidden_size)
        self._layer = build_layer(spec.layers[0], params, env)
        self._norm = ResidualNorm(params.child("shared_head.norm"), env, spec.scales.residual)
        self._target = target
        self._lm_head = lm_head
        self._kernels = env.kernels
        self.spec = spec
        self.attention_sinks = {0: self._layer.mixer.sinks if self._layer.mixer else None}
        self.input_states = target.embedding.weight.new_zeros(max_tokens, spec.hidden_size)

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        """Returns the target model's final hidden states, which serve as they are."""
        return aux_hidden_states

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._target.embed(ids, None)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        states = self.input_states[: len(hidden)]
        both = [self._embedding_norm.forward(hidden), self._state_norm.forward(states)]
        hidden = self._kernels.linear(torch.cat(both, dim=1), self._eh_proj, None)
        hidden, residual = self._layer.forward(hidden, torch.zeros_like(hidden), context)
        return self._norm.forward(hidden, residual)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        return self._lm_head.forward(hidden, None)


class StreamsMtpHead:
    """The same for a model with hyper-connections, whose hidden states are all of its streams."""

    def __init__(
        self,
        params: Parameters,
        env: ModelEnv,
        target: Decoder,
        max_tokens: int,
        lm_head: LMHead | DraftLMHead,
    ) -> None:
        spec = env.model
        assert target.embedding
        params = params.child(_module_name(spec)).in_layer(0)
        self._embedding_norm = PlainNorm(params.child("enorm"), env)
        self._state_norm = StreamNorm(params.child("hnorm"), env)
        self._e_proj = params.add("e_proj.weight", spec.hidden_size, spec.hidden_size)
        self._h_proj = params.add("h_proj.weight", spec.hidden_size, spec.hidden_size)
        self._layer = build_layer(spec.layers[0], params, env)
        self._mixer = StreamMixer(params.child("hyper_connection_mixer"), env)
        self._target = target
        self._lm_head = lm_head
        self._kernels = env.kernels
        self.spec = spec
        self.attention_sinks: dict[int, Tensor | None] = {}
        self.input_states = target.embedding.weight.new_zeros(max_tokens, spec.stream_size)

    def combine_hidden_states(self, aux_hidden_states: Tensor) -> Tensor:
        return aux_hidden_states

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._target.embed(ids, None)

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        states = self._state_norm.forward(self._as_streams(self.input_states[: len(hidden)]))
        streams = self._kernels.linear(states.flatten(0, 1), self._h_proj, None).view_as(states)
        hidden = self._kernels.linear(self._embedding_norm.forward(hidden), self._e_proj, None)
        _, streams = self._layer.forward(hidden, streams + hidden[:, None], context)
        return streams.flatten(1)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        mixed = self._mixer.forward(self._as_streams(hidden), None)
        return self._lm_head.forward(mixed, None)

    def _as_streams(self, states: Tensor) -> Tensor:
        return states.view(len(states), -1, self.spec.hidden_size)


class MtpWeights(WeightTable):
    """The parameters of an `MtpHead`, among those of the target model's checkpoint."""

    def __init__(self, spec: DecoderSpec, params: Parameters) -> None:
        super().__init__(params, spec.quantization)
        self._spec = spec
        self._moe = spec.moe
        self._prefix = f"{_module_name(spec)}."

    def table_name(self, name: str) -> str | None:
        name = self._spec.our_name(name)
        return name if name.startswith(self._prefix) and not name.endswith(_UNUSED) else None

    def table_tensors(self, name: str, tensor: Tensor) -> NamedTensors:
        if table_name := self.table_name(name):
            yield from unstack_experts(table_name, tensor, self._moe)


def _module_name(spec: DecoderSpec) -> str:
    """Returns the head's name in the checkpoint, where it is the layer after the last."""
    assert spec.eagle
    return f"{LAYERS}.{spec.eagle.aux_layers[0]}"
