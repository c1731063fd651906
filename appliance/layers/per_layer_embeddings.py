"""Per-layer embeddings (PLE), by which Gemma 4's small models give each layer another input."""

import torch
import torch.nn.functional as F
from torch import Tensor

from appliance.config import layout
from appliance.config.model import PerLayerEmbeddingSpec
from appliance.layers.context import ForwardContext
from appliance.layers.env import ModelEnv
from appliance.layers.linear import Linear
from appliance.layers.norm import PlainNorm
from appliance.layers.parameters import Parameters


class PerLayerEmbeddings:
    """Makes all layers' inputs from a token's id and its embedding. Every rank has all of it."""

    def __init__(self, spec: PerLayerEmbeddingSpec, params: Parameters, env: ModelEnv) -> None:
        model = env.model
        self._size = model.layers[0].per_layer_input_size
        shape = spec.vocab_size, model.num_layers * self._size
        self._table = params.add("model.embed_tokens_per_layer.weight", *shape)
        self._projection = Linear(layout.per_layer_model_projection(model), params, env)
        self._norm = PlainNorm(params.child("model.per_layer_projection_norm"), env, self._size)
        self._projection_scale = model.hidden_size**-0.5
        rows = torch.arange(model.vocab_size, dtype=torch.int32)
        rows[torch.isin(rows, torch.tensor(spec.media_ids))] = spec.pad_id
        self._rows = rows.to(params.device)  # Of the table, by token.

    def forward(self, embeddings: Tensor, context: ForwardContext) -> Tensor:
        """Returns [tokens, layers, size]."""
        num_tokens = len(embeddings)
        projected = self._projection.forward(embeddings, context).mul_(self._projection_scale)
        inputs = self._norm.forward(projected.view(-1, self._size)).view(num_tokens, -1)
        rows = self._rows.index_select(0, context.ids[:num_tokens])
        inputs.add_(self._table.index_select(0, rows), alpha=self._size**0.5)
        return inputs.mul_(0.5**0.5).view(num_tokens, -1, self._size)


class PerLayerInput:
    """The sublayer that gates one layer's input by the residual stream."""

    def __init__(self, size: int, params: Parameters, env: ModelEnv) -> None:
        gate, projection = layout.per_layer_linears(size, env.model.hidden_size)
        self._gate = Linear(gate, params, env)
        self._projection = Linear(projection, params, env)
        self._norm = PlainNorm(params.child("post_per_layer_input_norm"), env)

    def forward(self, residual: Tensor, inputs: Tensor, context: ForwardContext) -> Tensor:
        """Returns what is to be added to the residual stream."""
        gated = F.gelu(self._gate.forward(residual, context), approximate="tanh").mul_(inputs)
        return self._norm.forward(self._projection.forward(gated, context))
