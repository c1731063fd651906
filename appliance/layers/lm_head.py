"""The LM head, which turns final hidden states into logits."""

import torch
from torch import Tensor

from appliance.config.model import EMBEDDING, HEAD
from appliance.config.sharding import split_vocabulary, vocabulary_shard_size
from appliance.kernels.interface import Lora
from appliance.layers.embedding import Embedding
from appliance.layers.env import ModelEnv
from appliance.layers.parameters import Parameters


class LMHead:
    """Computes logits in float32. Tensor-parallel ranks divide the vocabulary.

    Rank 0 holds the whole matrix if it has another use for it, and still computes only its shard.
    """

    def __init__(
        self,
        params: Parameters,
        env: ModelEnv,
        embedding: Embedding | None,
        *,
        is_tied: bool,
        is_lent: bool,
    ) -> None:
        """Only rank 0 has an `embedding`. With `is_lent`, a draft head calls `forward` there."""
        model = env.model
        if is_tied and embedding:
            self.weight = embedding.weight
        else:
            self.weight = params.add(
                f"{EMBEDDING if is_tied else HEAD}.weight",
                model.vocab_size,
                model.hidden_size,
                sharding=split_vocabulary(model.vocab_size, is_whole_on_rank_0=is_lent),
            )
        self.vocab_size = model.vocab_size
        self._shard = self.weight[: vocabulary_shard_size(model.vocab_size, params.parallel)]
        self._scale = model.scales.logits
        self._softcap = model.scales.logit_softcap
        self._lora_index = env.lora_indices[HEAD]
        self._kernels = env.kernels

    def forward(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Returns all logits, on a rank that holds the whole matrix and the whole adapter."""
        assert self.weight.shape[0] == self.vocab_size
        return self._logits(hidden, self.weight, lora)

    def forward_shard(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Returns the logits of this rank's part of the vocabulary."""
        return self._logits(hidden, self._shard, lora)

    def _logits(self, hidden: Tensor, weight: Tensor, lora: Lora | None) -> Tensor:
        out = self._kernels.logits(hidden, weight)
        if lora:
            num_ids, hidden_size = weight.shape
            self._kernels.add_lora(out, hidden, lora, self._lora_index, (num_ids,), hidden_size)
        return self.scale_and_cap(out)

    def scale_and_cap(self, out: Tensor) -> Tensor:
        """Turns the GEMM's result into logits, in place."""
        if self._scale != 1:
            out *= self._scale
        if self._softcap:
            out.div_(self._softcap).tanh_().mul_(self._softcap)
        return out


def join_logits(shards: list[Tensor], vocab_size: int) -> Tensor:
    """Returns all logits, from each rank's `forward_shard`."""
    parts = []
    num_missing = vocab_size
    for shard in shards:  # One that would pass the vocabulary's end overlaps those before it.
        num_repeated = max(shard.shape[1] - num_missing, 0)
        parts.append(shard[:, num_repeated:])
        num_missing -= parts[-1].shape[1]
    return torch.cat(parts, dim=1)
