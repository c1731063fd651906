"""The norms of queries and keys that the RoPE kernel does not apply itself."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.config.sharding import Section, Sharding
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Declaration, Parameters


class UnfusedQKNorm(Protocol):
    """A norm between the QKV GEMM and RoPE."""

    def forward(self, qkv: Tensor) -> Tensor:
        """Returns `qkv` with its queries and keys normed. The input may be changed."""


def unfused_qk_norm(spec: AttentionSpec, params: Parameters, env: ModelEnv) -> UnfusedQKNorm | None:
    """Builds the attention's QK norm, if it has one of these."""
    match spec.qk_norm:
        case "head_layer":
            return HeadLayerNorm(spec, params, env)
    return None


class HeadLayerNorm:
    """StableLM's QK norm: a layer norm with no bias, and with its own weight for each head."""

    def __init__(self, spec: AttentionSpec, params: Parameters, env: ModelEnv) -> None:
        # The checkpoint has a tensor for each head, so a rank declares only those of its heads.
        weights = []
        for module, num_heads in (
            ("q_layernorm", spec.num_heads),
            ("k_layernorm", spec.num_kv_heads),
        ):
            by_head = Sharding("attention", 0, (Section(num_heads, num_heads),))
            (heads,) = by_head.ranges(params.parallel)
            weights += [Declaration(f"{module}.norms.{i}.weight", (spec.head_dim,)) for i in heads]
        self._weight = params.add_stacked(weights).view(-1, spec.head_dim)
        self._eps = env.model.norm_eps

    def forward(self, qkv: Tensor) -> Tensor:
        num_heads, head_dim = self._weight.shape
        qk = qkv.unflatten(1, (-1, head_dim))[:, :num_heads]
        qk.copy_(F.layer_norm(qk, (head_dim,), eps=self._eps) * self._weight)
        return qkv
