"""BERT, RoBERTa and XLM-RoBERTa."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec, EncoderSpec
from appliance.kernels.interface import Kernels
from appliance.layers.parameters import Parameters
from appliance.models.encoders.base import Encoder, PackedPrompts, StackedLinear, layer_norm


class Bert(Encoder):
    """Learned positions, and a norm after each residual add."""

    def __init__(self, spec: EncoderSpec, params: Parameters, kernels: Kernels) -> None:
        super().__init__(spec)
        size = spec.hidden_size
        num_positions = spec.max_positions + spec.position_offset
        embeddings = params.child("embeddings")
        self._words = embeddings.add("word_embeddings.weight", spec.vocab_size, size)
        positions = embeddings.add("position_embeddings.weight", num_positions, size)
        self._positions = positions[spec.position_offset :]
        self._types = embeddings.add("token_type_embeddings.weight", spec.num_token_types, size)
        self._embedding_norm = layer_norm(spec, embeddings.child("LayerNorm"))
        self._layers = [
            _BertLayer(spec, attention, params.child(f"encoder.layer.{index}"), kernels)
            for index, attention in enumerate(spec.attentions)
        ]
        self._kernels = kernels
        if spec.num_labels:
            dense_name, output_name = spec.classifier_modules
            dense = StackedLinear(params, size, {dense_name: size})
            output = StackedLinear(params, size, {output_name: spec.num_labels})
            self.after_pooling += dense.forward, torch.tanh, output.forward

    def forward(self, prompts: PackedPrompts, kept: Tensor | None = None) -> Tensor:
        hidden = self._words[prompts.ids] + self._types[prompts.token_types]
        positions = self._positions[prompts.positions]
        hidden = self._kernels.add_norm(positions, hidden, self._embedding_norm, 1.0)
        for layer in self._layers:
            hidden = layer.forward(hidden, prompts, kept if layer is self._layers[-1] else None)
        return hidden


class _BertLayer:
    def __init__(
        self, spec: EncoderSpec, attention: AttentionSpec, params: Parameters, kernels: Kernels
    ) -> None:
        size = spec.hidden_size
        projections = dict.fromkeys(["query", "key", "value"], size)
        self._qkv = StackedLinear(params.child("attention.self"), size, projections)
        self._output = StackedLinear(params, size, {"attention.output.dense": size})
        self._attention_norm = layer_norm(spec, params.child("attention.output.LayerNorm"))
        self._up = StackedLinear(params, size, {"intermediate.dense": spec.intermediate_size})
        self._down = StackedLinear(params, spec.intermediate_size, {"output.dense": size})
        self._mlp_norm = layer_norm(spec, params.child("output.LayerNorm"))
        self._approximation = spec.gelu_approximation
        self._attention = attention
        self._kernels = kernels

    def forward(self, hidden: Tensor, prompts: PackedPrompts, kept: Tensor | None) -> Tensor:
        kernels = self._kernels
        q, k, v = (
            self._qkv.forward(hidden).unflatten(1, (3, self._attention.num_heads, -1)).unbind(1)
        )
        attended = kernels.packed_attention(q, k, v, prompts.starts, prompts.ends, self._attention)
        if kept is not None:
            attended, hidden = attended[kept], hidden[kept]
        output = self._output.forward(attended.flatten(1))
        hidden = kernels.add_norm(output, hidden, self._attention_norm, 1.0)
        intermediate = F.gelu(self._up.forward(hidden), approximate=self._approximation)
        return kernels.add_norm(self._down.forward(intermediate), hidden, self._mlp_norm, 1.0)
