"""ModernBERT."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import EncoderSpec
from appliance.kernels.interface import Kernels, Norm
from appliance.layers.parameters import Parameters
from appliance.layers.rope import RopeTables
from appliance.models.encoders.base import Encoder, PackedPrompts, StackedLinear, layer_norm, rotate


class ModernBert(Encoder):
    """RoPE, a norm before each sublayer, a gated MLP, and windows in most layers."""

    def __init__(
        self, spec: EncoderSpec, params: Parameters, kernels: Kernels, rope_tables: RopeTables
    ) -> None:
        super().__init__(spec)
        size = spec.hidden_size
        self._words = params.add("embeddings.tok_embeddings.weight", spec.vocab_size, size)
        self._embedding_norm = _norm(spec, params.child("embeddings.norm"))
        self._layers = [
            _ModernBertLayer(spec, index, params.child(f"layers.{index}"), kernels, rope_tables)
            for index in range(spec.num_layers)
        ]
        # The norm that follows each layer. The first layer has none before it.
        names = [
            *(f"layers.{index}.attn_norm" for index in range(1, spec.num_layers)),
            "final_norm",
        ]
        self._next_norms = [_norm(spec, params.child(name)) for name in names]
        self._kernels = kernels
        if spec.num_labels:
            dense = StackedLinear(
                params, size, {"head.dense": size}, bias="classifier" in spec.biases
            )
            head_norm = _norm(spec, params.child("head.norm"))
            self.after_pooling += (
                dense.forward,
                partial(F.gelu, approximate=spec.gelu_approximation),
                lambda x: kernels.add_norm(x, None, head_norm, 1.0),
                StackedLinear(params, size, {"classifier": spec.num_labels}).forward,
            )

    def forward(self, prompts: PackedPrompts, kept: Tensor | None = None) -> Tensor:
        hidden = self._kernels.add_norm(self._words[prompts.ids], None, self._embedding_norm, 1.0)
        residual = hidden.clone()
        for layer, norm in zip(self._layers, self._next_norms, strict=True):
            output = layer.forward(hidden, residual, prompts)
            hidden = self._kernels.add_norm(output, residual, norm, 1.0)
        return hidden if kept is None else hidden[kept]


class _ModernBertLayer:
    def __init__(
        self,
        spec: EncoderSpec,
        index: int,
        params: Parameters,
        kernels: Kernels,
        rope_tables: RopeTables,
    ) -> None:
        size = spec.hidden_size
        width = spec.intermediate_size
        attention = self._attention = spec.attentions[index]
        self._qkv = StackedLinear(params, size, {"attn.Wqkv": 3 * size}, bias=attention.qkv_bias)
        self._output = StackedLinear(params, size, {"attn.Wo": size}, bias=attention.output_bias)
        self._mlp_norm = _norm(spec, params.child("mlp_norm"))
        self._gate_up = StackedLinear(
            params, size, {"mlp.Wi": 2 * width}, bias="mlp" in spec.biases
        )
        self._down = StackedLinear(params, width, {"mlp.Wo": size}, bias="mlp" in spec.biases)
        self._angles = rope_tables.get(attention.rope)
        self._approximation = spec.gelu_approximation
        self._kernels = kernels

    def forward(self, normed: Tensor, residual: Tensor, prompts: PackedPrompts) -> Tensor:
        """Adds attention's output to `residual`, and returns the MLP's."""
        kernels = self._kernels
        num_heads = self._attention.num_heads
        qk, v = self._qkv.forward(normed).unflatten(1, (3 * num_heads, -1)).split(2 * num_heads, 1)
        q, k = rotate(qk, self._angles[prompts.positions]).chunk(2, dim=1)
        attended = kernels.packed_attention(q, k, v, prompts.starts, prompts.ends, self._attention)
        output = self._output.forward(attended.flatten(1))
        normed = kernels.add_norm(output, residual, self._mlp_norm, 1.0)
        gate, up = self._gate_up.forward(normed).chunk(2, dim=1)
        return self._down.forward(F.gelu(gate, approximate=self._approximation).mul_(up))


def _norm(spec: EncoderSpec, params: Parameters) -> Norm:
    return layer_norm(spec, params, bias="norm" in spec.biases)
