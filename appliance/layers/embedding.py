"""The table of token embeddings."""

from torch import Tensor

from appliance.config.model import EMBEDDING
from appliance.config.sharding import split_vocabulary
from appliance.kernels.interface import Lora
from appliance.layers.env import ModelEnv
from appliance.layers.norm import weightless_norm
from appliance.layers.parameters import Parameters


class Embedding:
    """Looks tokens up, on rank 0, which holds the whole table."""

    def __init__(self, params: Parameters, env: ModelEnv, *, is_tied: bool) -> None:
        """With `is_tied`, the table is also the LM head, of which other ranks hold shards."""
        model = env.model
        sharding = split_vocabulary(model.vocab_size, is_whole_on_rank_0=True) if is_tied else None
        self.weight = params.add(
            f"{EMBEDDING}.weight", model.vocab_size, model.hidden_size, sharding=sharding
        )
        self._scale = model.scales.embedding
        self._norm = None
        if model.norms_embeddings:
            self._norm = weightless_norm(params, env, model.hidden_size)
        self._lora_index = env.lora_indices[EMBEDDING]
        self._kernels = env.kernels

    def forward(self, ids: Tensor, lora: Lora | None) -> Tensor:
        out = self.weight.index_select(0, ids)
        if lora:
            vocab_size, hidden_size = self.weight.shape
            self._kernels.add_lora(out, ids, lora, self._lora_index, (hidden_size,), vocab_size)
        if self._norm:
            out = self._kernels.add_norm(out, None, self._norm, 1.0)
        return out if self._scale == 1 else out * self._scale
