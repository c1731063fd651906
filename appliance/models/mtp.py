"""DeepSeek's head for multi-token prediction: one more layer, which its checkpoint brings."""

import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Kernels, Lora
from appliance.layers.context import ForwardContext
from appliance.models.decoder import Decoder
from appliance.models.experts import unstack_experts
from appliance.models.rope import Angles
from appliance.models.weight_table import Named, WeightTable
from appliance.models.weights import Stack, new_layer, new_norm


class MtpWeights(WeightTable):
    """The embeddings and the output head are the main model's."""

    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(dtype, device, spec.quantization)
        assert spec.eagle
        self._spec, hidden = spec, spec.hidden_size
        self._prefix = at = f"model.layers.{spec.eagle.aux_layers[0]}."
        self.input_norms = [new_norm(self, at + name, spec) for name in ("enorm", "hnorm")]
        self.join = self.weight(at + "eh_proj", hidden, 2 * hidden)
        self.layer = new_layer(self, at, spec, 0)
        self.norm = new_norm(self, at + "shared_head.norm", spec)

    def table_name(self, name: str) -> str | None:
        is_spare = name.endswith(("embed_tokens.weight", "shared_head.head.weight", "inv_freq"))
        return name if name.startswith(self._prefix) and not is_spare else None

    def table_tensors(self, name: str, tensor: Tensor) -> Named:
        for own, whole in super().table_tensors(name, tensor):
            yield from unstack_experts(own, whole, self._spec.moe)


class MtpHead:
    """A `Network`. Each token's state must be in `states` before `forward`."""

    def __init__(
        self,
        spec: DecoderSpec,
        weights: MtpWeights,
        main: Stack,
        angles: Angles,
        kernels: Kernels,
        max_tokens: int,
    ) -> None:
        stack = main._replace(layers=[weights.layer], norm=weights.norm)
        self._decoder = Decoder(spec, stack, angles, kernels)
        self._weights = weights
        self._kernels = kernels
        self.spec, self.attention_sinks = spec, self._decoder.attention_sinks
        self.input_states = main.embedding.new_zeros(max_tokens, spec.hidden_size)

    def combine_hidden_states(self, features: Tensor) -> Tensor:
        """The main model's final hidden states serve as they are."""
        return features

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        return self._decoder.embed(ids, None)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        inputs = zip((x, self.input_states[: len(x)]), self._weights.input_norms, strict=True)
        both = torch.cat([self._kernels.add_norm(v, None, norm, 1.0) for v, norm in inputs], 1)
        x = self._kernels.linear(both, self._weights.join, None)
        return self._decoder.forward(x, context)

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        return self._decoder.compute_logits(hidden, None)
