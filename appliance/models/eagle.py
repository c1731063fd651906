"""An EAGLE-3 head: one layer, which predicts from a hidden state and the token that followed it."""

from collections.abc import Callable

import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Batch, Kernels, Lora, Rotary
from appliance.models.weights import Linear, WeightTable


class EagleWeights(WeightTable):
    """It has no embeddings of its own, and its head may know only the commonest tokens."""

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        assert spec.eagle
        hidden, known = spec.hidden_size, spec.eagle.vocab_size
        self.fuse = self._linear("", len(spec.eagle.layers) * hidden, False, fc=hidden)
        self.state_norm = self._tensor("midlayer.hidden_norm", hidden)
        self.layer = self._decoder_layer("midlayer.", spec, inputs=2 * hidden)
        self.norm = self._tensor("norm", hidden)
        self.head = self._tensor("lm_head", known, hidden)
        self.shifts = torch.zeros(known, dtype=torch.int64, device=device)  # From row to token id.
        if known < spec.vocab_size:
            self.table["d2t"] = self.shifts

    def own_name(self, name: str) -> str | None:
        name = name.removeprefix("model.").replace("layers.0.", "midlayer.")
        is_spare = name in ("embed_tokens.weight", "t2d", "d2t") or name.endswith("inv_freq")
        return None if is_spare and name not in self.table else name


class EagleHead:
    """Has `Decoder`'s methods. Each token's state must be in `states` before `forward`."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: EagleWeights,
        embedding: Tensor,
        angles: Tensor,
        kernels: Kernels,
        max_tokens: int,
    ) -> None:
        self.spec = spec
        self.states = embedding.new_zeros(max_tokens, spec.hidden_size)
        self._weights = weights
        self._embedding = embedding
        self._rotary = Rotary(angles, None, spec.norm_eps)
        self._kernels = kernels
        rows = torch.arange(len(weights.shifts), device=embedding.device)
        self._ids = (rows + weights.shifts).clamp(0, spec.vocab_size - 1)

    def fuse(self, features: Tensor) -> Tensor:
        """States, from the main model's [tokens, tapped layers * hidden]."""
        return self._project(features, self._weights.fuse)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._embedding.index_select(0, ids)

    def forward(
        self, x: Tensor, batch: Batch, kv: Tensor, lora: Lora | None, attend: Callable[[int], None]
    ) -> Tensor:
        """The next states, which are not normed."""
        kernels, layer, project = self._kernels, self._weights.layer, self._project
        residual = self.states[: len(x)].clone()
        both = self._norm(x, layer.attention_norm), self._norm(residual, self._weights.state_norm)
        kernels.rotate_store(project(torch.cat(both, 1), layer.qkv), self._rotary, batch, kv[0])
        attend(0)
        x = project(batch.attended[: len(x)].flatten(1), layer.output)
        x = kernels.add_norm(x, residual, layer.mlp_norm, self.spec.norm_eps)
        return residual + project(kernels.gated_silu(project(x, layer.gate_up)), layer.down)

    def logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Over the main model's vocabulary."""
        known = self._kernels.logits(self._norm(hidden, self._weights.norm), self._weights.head)
        out = known.new_full((len(known), self.spec.vocab_size), -torch.inf)
        return out.index_copy_(1, self._ids, known)

    def _project(self, x: Tensor, linear: Linear) -> Tensor:
        return linear.apply(x, self._kernels)

    def _norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self._kernels.add_norm(x, torch.zeros_like(x), weight, self.spec.norm_eps)
