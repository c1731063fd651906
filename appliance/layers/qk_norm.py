"""The norms of queries and keys that the RoPE kernel does not apply itself."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config.errors import StartError
from appliance.config.model import AttentionSpec
from appliance.config.sharding import Section, Sharding, rank_in
from appliance.kernels.interface import Norm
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
        case "full_rms":
            return FullWidthRMSNorm(spec, params, env)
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


class FullWidthRMSNorm:
    """OLMo 2's QK norm: one RMS norm over all query heads together, and one over all key heads."""

    def __init__(self, spec: AttentionSpec, params: Parameters, env: ModelEnv) -> None:
        _, self._num_ranks = rank_in("attention", params.parallel)
        if self._num_ranks > 1 and params.parallel.attn_dp_size > 1:
            raise StartError(
                "a QK norm over all heads needs one rank in each group of DP attention: "
                "make --attn-dp-size equal to --tp-size, or leave DP attention out"
            )
        self._norms = []
        for name, num_heads in ("q_norm", spec.num_heads), ("k_norm", spec.num_kv_heads):
            heads = Section(num_heads * spec.head_dim, num_heads)
            by_head = Sharding("attention", 0, (heads,))
            weight = params.add(f"{name}.weight", heads.size, sharding=by_head)
            self._norms.append(Norm(weight, env.model.norm_eps))
        self._kernels = env.kernels
        self._communicator = env.communicator

    def forward(self, qkv: Tensor) -> Tensor:
        q_norm, k_norm = self._norms
        kv_size = len(k_norm.weight)
        q, k, v = qkv.split_with_sizes([len(q_norm.weight), kv_size, kv_size], dim=1)
        if self._num_ranks == 1:
            q = self._kernels.add_norm(q.contiguous(), None, q_norm, 1.0)
            k = self._kernels.add_norm(k.contiguous(), None, k_norm, 1.0)
            return torch.cat([q, k, v], dim=1)
        # The mean of the ranks' means is that of all heads, also where KV heads are repeated.
        local_means = torch.stack([q.float().square().mean(1), k.float().square().mean(1)], dim=1)
        means = self._communicator.all_reduce(local_means) / self._num_ranks
        q_scale, k_scale = torch.rsqrt(means + q_norm.eps).chunk(2, dim=1)
        q.copy_(q * q_scale * q_norm.weight)
        k.copy_(k * k_scale * k_norm.weight)
        return qkv
