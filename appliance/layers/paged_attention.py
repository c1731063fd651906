"""The core of every kind of attention: RoPE, the KV cache and the attention kernel."""

from dataclasses import replace

import torch
from torch import Tensor

from appliance.config.model import AttentionSpec
from appliance.kernels.interface import Norm, Rotary
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Parameters


class PagedAttention:
    """Rotates queries and keys, stores the new KV in its pages, and attends to all of it."""

    def __init__(
        self,
        spec: AttentionSpec,
        params: Parameters,
        env: ModelEnv,
        head_norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        """`head_norms` are RMS norms of each query and key head, which the RoPE kernel applies."""
        assert params.layer is not None
        self._rotary = Rotary(
            env.rope_tables.get(spec.rope),
            head_norms,
            is_interleaved=bool(spec.rope and spec.rope.is_interleaved),
            skips_gates=spec.output_gate == "element",
            norms_values=spec.norms_values,
            keys_are_values=spec.keys_are_values,
            query_scales=env.rope_tables.query_scales(spec.rope),
        )
        self._layer = params.layer
        self._kernels = env.kernels

    def forward(self, qkv: Tensor, context: ForwardContext) -> Tensor:
        """Turns each token's query, key and value heads into [tokens, heads, value_dim].

        The result may lie in the batch's buffer, which the next layer overwrites.
        """
        cache = context.layer_caches[self._layer]
        rotary = self._rotary
        batch = cache.batch
        if context.mrope:
            rotary = replace(rotary, angles=context.mrope.by_token)
            batch = replace(batch, positions=context.mrope.rows)
        self._kernels.rope_and_store_kv(qkv, rotary, batch, cache.kv, cache.quantization)
        context.attend(self._layer)
        attended = cache.batch.attended[: len(qkv)]
        if cache.output_scales is None:
            return attended
        # Not in place: attention may skip rows of padding, which would then grow with each layer.
        return torch.mul(attended, cache.output_scales, out=torch.empty_like(attended))
