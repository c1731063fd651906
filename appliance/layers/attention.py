"""Multi-head and grouped-query attention."""

from torch import Tensor

from appliance.config import layout
from appliance.config.model import AttentionSpec
from appliance.config.sharding import split
from appliance.kernels.interface import Norm
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.indexer import Indexer
from appliance.layers.linear import Linear
from appliance.layers.mixer import Mixer
from appliance.layers.norm import InputNorm, norm_weights, weightless_norm
from appliance.layers.paged_attention import PagedAttention
from appliance.layers.parameters import Parameters
from appliance.layers.qk_norm import unfused_qk_norm


class Attention(Mixer):
    """Attention whose heads are divided among the ranks."""

    def __init__(
        self,
        spec: AttentionSpec,
        norm: InputNorm,
        params: Parameters,
        env: ModelEnv,
        input_size: int | None = None,
    ) -> None:
        """`input_size` is by default the hidden size."""
        super().__init__(norm, params, env)
        hidden_size = env.model.hidden_size
        self.in_proj = Linear(layout.qkv_proj(spec, input_size or hidden_size), params, env)
        self.out_proj = Linear(layout.o_proj(spec, hidden_size), params, env)
        if spec.has_sinks:
            by_head = split("attention", spec.num_heads)
            self.sinks = params.add("sinks", spec.num_heads, sharding=by_head)
        head_norms = _head_norms(spec, params, env)
        self._qk_norm = unfused_qk_norm(spec, params, env)
        assert not (self._qk_norm and spec.output_gate == "element"), "it would norm the gates"
        self._paged_attention = PagedAttention(spec, params, env, head_norms)
        gate_proj = layout.output_gate_proj(spec, hidden_size)
        self._gate_proj = Linear(gate_proj, params, env) if gate_proj else None
        self._indexer = Indexer(spec, params.child(layout.INDEXER), env) if spec.indexer else None
        self._local = layout.local_attention(spec, params.parallel)
        self._kernels = env.kernels

    def mix(self, projected: Tensor, normed: Tensor, context: ForwardContext) -> Tensor:
        gates = None
        if self._local.output_gate == "element":
            heads = projected.unflatten(1, (-1, self._local.head_dim))
            gates = heads[:, 1 : 2 * self._local.num_heads : 2]  # Each follows its query.
        elif self._gate_proj:
            gates = self._gate_proj.forward(normed, context).unflatten(
                1, (self._local.num_heads, -1)
            )
        if self._indexer:
            self._indexer.forward(normed, context)
        qkv = self._qk_norm.forward(projected) if self._qk_norm else projected
        attended = self._paged_attention.forward(qkv, context)
        return attended if gates is None else self._kernels.sigmoid_gate(attended, gates)


def _head_norms(spec: AttentionSpec, params: Parameters, env: ModelEnv) -> tuple[Norm, Norm] | None:
    """Declares the norms of queries and of keys, if the RoPE kernel applies any."""
    if spec.qk_norm == "weightless":
        norm = weightless_norm(params, env, spec.head_dim)
        return norm, norm
    if spec.qk_norm != "head_rms":
        return None
    q_norm = norm_weights(params.child("q_norm"), env, spec.head_dim)
    if spec.kv_source is not None:  # It has no keys.
        return q_norm, q_norm
    return q_norm, norm_weights(params.child("k_norm"), env, spec.head_dim)
