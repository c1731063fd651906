"""The indexer, whose queries and keys select the tokens that a layer attends to."""

import torch
from torch import Tensor

from appliance.config import layout
from appliance.config.model import AttentionSpec
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import PlainNorm
from appliance.layers.parameters import Parameters


class Indexer:
    """Fills a layer's `IndexCache` for a step. Every rank has all of it."""

    def __init__(self, spec: AttentionSpec, params: Parameters, env: ModelEnv) -> None:
        assert spec.indexer
        assert params.layer is not None
        self._proj = Linear(layout.index_proj(spec.indexer, env.model.hidden_size), params, env)
        self._query_norm = PlainNorm(params.child("q_layernorm"), env, spec.indexer.head_dim)
        self._key_norm = PlainNorm(params.child("k_layernorm"), env, spec.indexer.head_dim)
        self._angles = env.rope_tables.get(spec.rope)
        self._spec = spec.indexer
        self._layer = params.layer

    def forward(self, normed: Tensor, context: ForwardContext) -> None:
        cache = context.layer_caches[self._layer]
        index = cache.index_cache
        assert index
        num_tokens = len(normed)
        head_dim = self._spec.head_dim
        block_size = self._spec.block_size
        positions = cache.batch.positions[:num_tokens]
        locations = cache.batch.locations[:num_tokens]
        heads = self._proj.forward(normed, context).unflatten(1, (-1, head_dim))
        queries = self._query_norm.forward(heads[:, :-1].reshape(-1, head_dim).contiguous())
        queries = queries.view(num_tokens, -1, head_dim)
        offsets = positions % block_size
        if context.mrope and context.mrope.by_block is not None:
            angles, block_angles = context.mrope.by_token, context.mrope.by_block
        else:
            angles, block_angles = self._angles[positions], self._angles[positions - offsets]
        index.queries[:num_tokens] = _rotate(queries, angles)

        own_keys = heads[:, -1]
        cells = index.keys.flatten(0, 1)
        cells[locations] = own_keys
        means = cells.unflatten(0, (-1, block_size))[locations // block_size].mean(1)
        block_keys = _rotate(self._key_norm.forward(means)[:, None], block_angles)
        ends_block = offsets[:, None] == block_size - 1
        cells[locations] = torch.where(ends_block, block_keys[:, 0], own_keys)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, dim=2)
    first, second, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], dim=2)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([*(half.to(heads.dtype) for half in rotated), rest], dim=2)
