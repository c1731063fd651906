"""Encoders of BERT's kind, in plain torch. Prompts are packed together, with no padding."""

from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import EncoderSpec
from appliance.layers.parameters import Declaration, Parameters
from appliance.models.weight_table import WeightTable


class Encoder:
    """BERT, RoBERTa or XLM-RoBERTa, with any classifier head."""

    def __init__(self, spec: EncoderSpec, params: Parameters) -> None:
        self.spec = spec
        size = spec.hidden_size
        num_positions = spec.max_positions + spec.position_offset
        embeddings = params.child("embeddings")
        self._words = embeddings.add("word_embeddings.weight", spec.vocab_size, size)
        self._positions = embeddings.add("position_embeddings.weight", num_positions, size)
        self._types = embeddings.add("token_type_embeddings.weight", spec.num_token_types, size)
        self._embedding_norm = _LayerNorm(spec, embeddings.child("LayerNorm"))
        self._layers = [
            _EncoderLayer(spec, params.child(f"encoder.layer.{index}"))
            for index in range(spec.num_layers)
        ]
        self._classifier = None
        if spec.num_labels:
            dense_name, output_name = spec.classifier_modules
            dense = _Linear(params, [dense_name], size, size)
            self._classifier = (dense, _Linear(params, [output_name], size, spec.num_labels))

    def forward(self, inputs: Tensor, lengths: list[int], *, first_tokens_only: bool) -> Tensor:
        """Returns the hidden states of all tokens, or of each prompt's first one.

        `inputs` is [3, tokens]: ids, positions and token types.
        """
        ids, positions, token_types = inputs
        hidden = self._words[ids] + self._types[token_types]
        hidden = hidden + self._positions[positions + self.spec.position_offset]
        hidden = self._embedding_norm.forward(hidden)
        for layer in self._layers:
            is_last = layer is self._layers[-1]
            hidden = layer.forward(hidden, lengths, first_tokens_only=first_tokens_only and is_last)
        return hidden

    def classify(self, pooled: Tensor) -> Tensor:
        """Applies the classifier head to each prompt's vector."""
        assert self._classifier
        dense, output = self._classifier
        return output.forward(dense.forward(pooled).tanh())


class EncoderWeights(WeightTable):
    """The parameters of an `Encoder`."""

    def table_name(self, name: str) -> str | None:
        name = name.removeprefix("bert.").removeprefix("roberta.")
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
        is_optional = name.startswith(("pooler.", "cls.", "lm_head.")) or name.endswith("_ids")
        return None if is_optional and name not in self.tensors else name


class _EncoderLayer:
    """Bidirectional attention and an MLP, each followed by the residual add and a norm."""

    def __init__(self, spec: EncoderSpec, params: Parameters) -> None:
        size = spec.hidden_size
        self._qkv = _Linear(params.child("attention.self"), ["query", "key", "value"], size, size)
        self._output = _Linear(params, ["attention.output.dense"], size, size)
        self._attention_norm = _LayerNorm(spec, params.child("attention.output.LayerNorm"))
        self._up = _Linear(params, ["intermediate.dense"], size, spec.intermediate_size)
        self._down = _Linear(params, ["output.dense"], spec.intermediate_size, size)
        self._mlp_norm = _LayerNorm(spec, params.child("output.LayerNorm"))
        self._spec = spec

    def forward(self, hidden: Tensor, lengths: list[int], *, first_tokens_only: bool) -> Tensor:
        q, k, v = self._qkv.forward(hidden).unflatten(1, (3, self._spec.num_heads, -1)).unbind(1)
        query_lengths = lengths
        if first_tokens_only:
            starts = torch.tensor([0, *accumulate(lengths[:-1])])
            starts = starts.to(hidden.device, non_blocking=True)
            hidden = hidden[starts]
            q = q[starts]
            query_lengths = [1] * len(lengths)
        prompts = zip(
            _by_prompt(q, query_lengths),
            _by_prompt(k, lengths),
            _by_prompt(v, lengths),
            strict=True,
        )
        attended = [F.scaled_dot_product_attention(*qkv)[0].transpose(0, 1) for qkv in prompts]
        hidden = self._output.forward(torch.cat(attended).flatten(1)).add_(hidden)
        hidden = self._attention_norm.forward(hidden)
        intermediate = F.gelu(self._up.forward(hidden), approximate=self._spec.gelu_approximation)
        return self._mlp_norm.forward(self._down.forward(intermediate).add_(hidden))


class _Linear:
    """Linear modules of one size, with biases, which run as one GEMM."""

    def __init__(
        self, params: Parameters, modules: list[str], input_size: int, output_size: int
    ) -> None:
        weights = [Declaration(f"{name}.weight", (output_size, input_size)) for name in modules]
        biases = [Declaration(f"{name}.bias", (output_size,)) for name in modules]
        self._weight = params.add_stacked(weights)
        self._bias = params.add_stacked(biases)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self._weight, self._bias)


class _LayerNorm:
    """A layer norm over the hidden size."""

    def __init__(self, spec: EncoderSpec, params: Parameters) -> None:
        self._weight = params.add("weight", spec.hidden_size)
        self._bias = params.add("bias", spec.hidden_size)
        self._eps = spec.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[1:], self._weight, self._bias, self._eps)


def _by_prompt(heads: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Splits [tokens, heads, head_dim] into a [1, heads, length, head_dim] for each prompt."""
    return tuple(heads.transpose(0, 1)[None].split_with_sizes(lengths, dim=2))
