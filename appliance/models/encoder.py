"""BERT and XLM-RoBERTa: parameters and forward pass. Rows are packed, with no padding."""

from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import EncoderSpec
from appliance.models.weight_table import Linear, WeightTable

Norm = tuple[Tensor, Tensor]  # Weight and bias.


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: Linear
    output: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    mlp_norm: Norm


class Encoder(WeightTable):
    def __init__(self, spec: EncoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        self.spec, hidden = spec, spec.hidden_size
        positions = spec.max_positions + self.spec.position_offset
        self._words = self.weight("embeddings.word_embeddings", spec.vocab_size, hidden)
        self._positions = self.weight("embeddings.position_embeddings", positions, hidden)
        self._segments = self.weight(
            "embeddings.token_type_embeddings", spec.num_token_types, hidden
        )
        self._first_norm = self._norm("embeddings.LayerNorm")
        self._layers = [self._layer(f"encoder.layer.{index}.") for index in range(spec.num_layers)]
        self._head: list[Linear] = []
        if spec.num_labels:
            dense, out = spec.classifier_modules
            self._head = [
                self.linear("", hidden, {dense: hidden}, True),
                self.linear("", hidden, {out: spec.num_labels}, True),
            ]

    def table_name(self, name: str) -> str | None:
        own = name.removeprefix("bert.").removeprefix("roberta.")
        own = own.replace("LayerNorm.gamma", "LayerNorm.weight").replace(".beta", ".bias")
        is_spare = own.startswith(("pooler.", "cls.", "lm_head.")) or own.endswith("_ids")
        return None if is_spare and own not in self.tensors else own

    def forward(self, inputs: Tensor, lengths: list[int], firsts_only: bool) -> Tensor:
        """`inputs` is [3, tokens]: ids, positions and segments. Gives [tokens or rows, hidden]."""
        ids, positions, segments = inputs
        x = self._words[ids] + self._segments[segments]
        x = self._normed(
            x + self._positions[positions + self.spec.position_offset], self._first_norm
        )
        for layer in self._layers:
            queries = lengths
            q, k, v = _project(x, layer.qkv).unflatten(1, (3, self.spec.num_heads, -1)).unbind(1)
            if firsts_only and layer is self._layers[-1]:
                starts = torch.tensor([0, *accumulate(lengths[:-1])]).to(
                    x.device, non_blocking=True
                )
                x, q, queries = x[starts], q[starts], [1] * len(lengths)
            rows = zip(*map(_by_row, (q, k, v), (queries, lengths, lengths)), strict=True)
            attended = [F.scaled_dot_product_attention(*row)[0].transpose(0, 1) for row in rows]
            x = _project(torch.cat(attended).flatten(1), layer.output).add_(x)
            x = self._normed(x, layer.attention_norm)
            inner = F.gelu(_project(x, layer.up), approximate=self.spec.gelu_approximation)
            x = self._normed(_project(inner, layer.down).add_(x), layer.mlp_norm)
        return x

    def classify(self, pooled: Tensor) -> Tensor:
        return _project(_project(pooled, self._head[0]).tanh(), self._head[1])

    def _layer(self, prefix: str) -> _Layer:
        hidden, width, at = (
            self.spec.hidden_size,
            self.spec.intermediate_size,
            prefix + "attention.",
        )
        return _Layer(
            qkv=self.linear(
                at + "self.", hidden, dict.fromkeys(("query", "key", "value"), hidden), True
            ),
            output=self.linear(at + "output.", hidden, {"dense": hidden}, True),
            attention_norm=self._norm(at + "output.LayerNorm"),
            up=self.linear(prefix + "intermediate.", hidden, {"dense": width}, True),
            down=self.linear(prefix + "output.", width, {"dense": hidden}, True),
            mlp_norm=self._norm(prefix + "output.LayerNorm"),
        )

    def _norm(self, module: str) -> Norm:
        bias = self.tensors[f"{module}.bias"] = self.new(self.spec.hidden_size)
        return self.weight(module, self.spec.hidden_size), bias

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        return F.layer_norm(x, x.shape[1:], *norm, self.spec.norm_eps)


def _project(x: Tensor, linear: Linear) -> Tensor:
    assert isinstance(linear.weight, Tensor)
    return F.linear(x, linear.weight, linear.bias)


def _by_row(heads: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """From [tokens, heads, head_dim] to a [1, heads, length, head_dim] for each row."""
    return tuple(heads.transpose(0, 1)[None].split_with_sizes(lengths, dim=2))
