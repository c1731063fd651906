"""DeepSeek's multi-head latent attention (MLA)."""

import torch
from torch import Tensor

from appliance.config import layout
from appliance.config.model import AttentionSpec
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.mixer import Mixer
from appliance.layers.norm import InputNorm, PlainNorm
from appliance.layers.paged_attention import PagedAttention
from appliance.layers.parameters import Parameters
from appliance.layers.quantization import create_dequantized_weight

_LATENT_NORM_EPS = 1e-6  # Whatever the config says of the other norms.


class MLA(Mixer):
    """Attention that caches one latent for each token, from which all keys and values follow.

    The projection from the latent to the keys is absorbed into the queries, and that to the values
    is applied after attention. What is left is plain attention with one wide KV head. The ranks
    divide the query heads, and each computes the whole latent.
    """

    def __init__(
        self, spec: AttentionSpec, norm: InputNorm, params: Parameters, env: ModelEnv
    ) -> None:
        super().__init__(norm, params, env)
        mla = spec.mla
        assert mla
        self._num_heads = layout.local_attention(spec, params.parallel).num_heads
        self._nope_dim = mla.qk_nope_head_dim
        self._latent_dim = mla.kv_lora_rank
        self._rope_dim = spec.head_dim - mla.kv_lora_rank

        hidden_size = env.model.hidden_size
        self.in_proj = Linear(layout.mla_input_proj(spec, hidden_size), params, env)
        self.out_proj = Linear(layout.o_proj(spec, hidden_size), params, env)
        self._q_norm = self._q_b_proj = None
        if mla.q_lora_rank:
            q_norm = params.child("q_a_layernorm")
            self._q_norm = PlainNorm(q_norm, env, mla.q_lora_rank, _LATENT_NORM_EPS)
            self._q_b_proj = Linear(layout.mla_q_b_proj(spec), params, env)
        kv_norm = params.child("kv_a_layernorm")
        self._kv_norm = PlainNorm(kv_norm, env, mla.kv_lora_rank, _LATENT_NORM_EPS)

        # This matrix is multiplied head by head, which no quantized kernel does.
        kv_b = create_dequantized_weight(env.model.quantization, layout.mla_kv_b_proj(spec), params)
        kv_b = kv_b.view(self._num_heads, -1, self._latent_dim)
        self._key_up = kv_b[:, : self._nope_dim]  # [heads, nope_dim, latent_dim]
        self._value_up = kv_b[:, self._nope_dim :]  # [heads, v_head_dim, latent_dim]
        self._paged_attention = PagedAttention(spec, params, env)

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        kv_dim = self._latent_dim + self._rope_dim
        q, latent, k_rope = projected.tensor_split([-kv_dim, -self._rope_dim], dim=1)
        if self._q_norm and self._q_b_proj:
            q = self._q_b_proj.forward(self._q_norm.forward(q.contiguous()), context)
        q_heads = q.unflatten(1, (self._num_heads, -1))
        q_nope, q_rope = q_heads.tensor_split([self._nope_dim], dim=2)
        q_latent = torch.einsum("thd,hdr->thr", q_nope, self._key_up)
        latent = self._kv_norm.forward(latent.contiguous())
        q = torch.cat([q_rope, q_latent], dim=2).flatten(1)
        return self._paged_attention.forward(torch.cat([q, k_rope, latent], dim=1), context)

    def project_output(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        values = torch.einsum("thr,hvr->thv", mixed, self._value_up)
        return super().project_output(values, context)
