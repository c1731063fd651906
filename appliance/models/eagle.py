"""An EAGLE-3 head: one layer, which predicts from a hidden state and the token that followed it."""

import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Kernels, Lora, Norm, Rotary
from appliance.layers.context import ForwardContext
from appliance.models.rope import Angles
from appliance.models.weight_table import Linear, WeightTable
from appliance.models.weights import new_layer, new_norm


class EagleWeights(WeightTable):
    """It has no embeddings of its own, and its head may know only the commonest tokens."""

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device)
        assert spec.eagle
        hidden, known = spec.hidden_size, spec.eagle.vocab_size
        self.fuse = self.linear("", len(spec.eagle.aux_layers) * hidden, {"fc": hidden}, False)
        self.state_norm = new_norm(self, "midlayer.hidden_norm", spec)
        self.layer = new_layer(self, "midlayer.", spec, 0, inputs=2 * hidden)
        self.norm = new_norm(self, "norm", spec)
        self.head = self.weight("lm_head", known, hidden)
        self.shifts = torch.zeros(known, dtype=torch.int64, device=device)  # From row to token id.
        if known < spec.vocab_size:
            self.tensors["d2t"] = self.shifts

    def table_name(self, name: str) -> str | None:
        name = name.removeprefix("model.").replace("layers.0.", "midlayer.")
        is_spare = name in ("embed_tokens.weight", "t2d", "d2t") or name.endswith("inv_freq")
        return None if is_spare and name not in self.tensors else name


class EagleHead:
    """A `Network`. Each token's state must be in `states` before `forward`."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: EagleWeights,
        embedding: Tensor,
        angles: Angles,
        kernels: Kernels,
        max_tokens: int,
    ) -> None:
        self.spec = spec
        self.attention_sinks: list[Tensor | None] = [None]
        self.input_states = embedding.new_zeros(max_tokens, spec.hidden_size)
        self._weights = weights
        self._embedding = embedding
        self._rotary = Rotary(angles(spec.ropes[0]))
        self._kernels = kernels
        rows = torch.arange(len(weights.shifts), device=embedding.device)
        self._ids = (rows + weights.shifts).clamp(0, spec.vocab_size - 1)

    def combine_hidden_states(self, features: Tensor) -> Tensor:
        """States, from the main model's [tokens, tapped layers * hidden]."""
        return self._project(features, self._weights.fuse)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._embedding.index_select(0, ids)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """The next states, which are not normed."""
        kernels, layer, project = self._kernels, self._weights.layer, self._project
        linears, residual = layer.linears, self.input_states[: len(x)].clone()
        both = self._norm(x, layer.attention_norm), self._norm(residual, self._weights.state_norm)
        kernels.rope_and_store_kv(
            project(torch.cat(both, 1), linears["qkv"]), self._rotary, *context.layer_caches[0]
        )
        context.attend(0)
        x = project(context.layer_caches[0].batch.attended[: len(x)].flatten(1), linears["output"])
        assert layer.mlp_norm
        x = project(kernels.add_norm(x, residual, layer.mlp_norm, 1.0), linears["gate_up"])
        return residual + project(
            kernels.act_and_mul(x, self.spec.layers[0].mlp.activation), linears["down"]
        )

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Over the main model's vocabulary."""
        known = self._kernels.logits(self._norm(hidden, self._weights.norm), self._weights.head)
        out = known.new_full((len(known), self.spec.vocab_size), -torch.inf)
        return out.index_copy_(1, self._ids, known)

    def _project(self, x: Tensor, linear: Linear) -> Tensor:
        return linear.apply(x, self._kernels)

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        return self._kernels.add_norm(x, None, norm, 1.0)
