"""EmbeddingGemma."""

import torch
from torch import Tensor

from appliance.config.model import Activation, AttentionSpec, EncoderSpec
from appliance.kernels.interface import Kernels, Norm
from appliance.layers.parameters import Parameters
from appliance.layers.rope import RopeTables
from appliance.models.encoders.base import Encoder, PackedPrompts, StackedLinear, rotate


class EmbeddingGemma(Encoder):
    """Gemma 3's layers, with attention in both directions."""

    def __init__(
        self, spec: EncoderSpec, params: Parameters, kernels: Kernels, rope_tables: RopeTables
    ) -> None:
        super().__init__(spec)
        self._words = params.add("embed_tokens.weight", spec.vocab_size, spec.hidden_size)
        self._layers = [
            _GemmaLayer(spec, attention, params.child(f"layers.{index}"), kernels, rope_tables)
            for index, attention in enumerate(spec.attentions)
        ]
        self._norm = _norm(spec, params, "norm")
        self._kernels = kernels

    def forward(self, prompts: PackedPrompts, kept: Tensor | None = None) -> Tensor:
        hidden = self._words[prompts.ids] * self.spec.hidden_size**0.5
        residual = torch.zeros_like(hidden)
        for layer in self._layers:
            hidden = layer.forward(hidden, residual, prompts)
        hidden = self._kernels.add_norm(hidden, residual, self._norm, 1.0)
        return hidden if kept is None else hidden[kept]


class _GemmaLayer:
    def __init__(
        self,
        spec: EncoderSpec,
        attention: AttentionSpec,
        params: Parameters,
        kernels: Kernels,
        rope_tables: RopeTables,
    ) -> None:
        size = spec.hidden_size
        width = spec.intermediate_size
        q_size = attention.num_heads * attention.head_dim
        kv_size = attention.num_kv_heads * attention.head_dim
        projections = {"q_proj": q_size, "k_proj": kv_size, "v_proj": kv_size}
        self._qkv = StackedLinear(params.child("self_attn"), size, projections, bias=False)
        self._output = StackedLinear(params, q_size, {"self_attn.o_proj": size}, bias=False)
        gate_and_up = {"mlp.gate_proj": width, "mlp.up_proj": width}
        self._gate_up = StackedLinear(params, size, gate_and_up, bias=False)
        self._down = StackedLinear(params, width, {"mlp.down_proj": size}, bias=False)
        self._q_norm = _norm(spec, params, "self_attn.q_norm", attention.head_dim)
        self._k_norm = _norm(spec, params, "self_attn.k_norm", attention.head_dim)
        self._attention_norm = _norm(spec, params, "input_layernorm")
        self._post_attention_norm = _norm(spec, params, "post_attention_layernorm")
        self._mlp_norm = _norm(spec, params, "pre_feedforward_layernorm")
        self._post_mlp_norm = _norm(spec, params, "post_feedforward_layernorm")
        self._angles = rope_tables.get(attention.rope)
        self._attention = attention
        self._kernels = kernels

    def forward(self, hidden: Tensor, residual: Tensor, prompts: PackedPrompts) -> Tensor:
        """Adds `hidden` and then attention's output to `residual`, and returns the MLP's."""
        kernels = self._kernels
        output = self._attend(
            kernels.add_norm(hidden, residual, self._attention_norm, 1.0), prompts
        )
        hidden = self._normed(output, self._post_attention_norm)
        gate_up = self._gate_up.forward(kernels.add_norm(hidden, residual, self._mlp_norm, 1.0))
        output = self._down.forward(kernels.act_and_mul(gate_up, Activation("gelu")))
        return self._normed(output, self._post_mlp_norm)

    def _attend(self, normed: Tensor, prompts: PackedPrompts) -> Tensor:
        spec = self._attention
        heads = self._qkv.forward(normed).unflatten(1, (-1, spec.head_dim))
        q, k, v = heads.split_with_sizes([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], 1)
        angles = self._angles[prompts.positions]
        q = rotate(self._normed(q, self._q_norm), angles)
        k = rotate(self._normed(k, self._k_norm), angles)
        attended = self._kernels.packed_attention(q, k, v, prompts.starts, prompts.ends, spec)
        return self._output.forward(attended.flatten(1))

    def _normed(self, x: Tensor, norm: Norm) -> Tensor:
        rows = x.contiguous().view(-1, x.shape[-1])
        return self._kernels.add_norm(rows, None, norm, 1.0).view(x.shape)


def _norm(spec: EncoderSpec, params: Parameters, name: str, size: int | None = None) -> Norm:
    return Norm(params.add(f"{name}.weight", size or spec.hidden_size), spec.norm_eps, offset=1.0)
