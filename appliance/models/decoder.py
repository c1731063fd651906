"""The forward pass, for every family."""

from collections.abc import Callable

import torch
from torch import Tensor

from appliance.config.model import EMBEDDING, HEAD, DecoderSpec, adaptable_modules
from appliance.kernels.interface import Batch, Kernels, Lora, Rotary
from appliance.models.weights import Linear, Weights


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, angles: Tensor, kernels: Kernels):
        self.spec = spec
        self._weights = weights
        self._kernels = kernels
        self._rotaries = [Rotary(angles, layer.qk_norms, spec.norm_eps) for layer in weights.layers]
        self._modules = {name: index for index, name in enumerate(adaptable_modules(spec))}
        self._taps: list[tuple[int, Tensor]] = []

    def tap(self, layers: tuple[int, ...], max_tokens: int) -> Tensor:
        """A buffer in which each later pass leaves the inputs of these layers, side by side."""
        features = self._weights.norm.new_zeros(max_tokens, len(layers), self.spec.hidden_size)
        self._taps = list(zip(layers, features.unbind(1), strict=True))
        return features.flatten(1)

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        out = self._weights.embedding.index_select(0, ids)
        if lora:
            module, widths = self._modules[EMBEDDING], (self.spec.hidden_size,)
            self._kernels.add_lora(out, ids, lora, module, widths, self.spec.vocab_size)
        return out

    def forward(
        self, x: Tensor, batch: Batch, kv: Tensor, lora: Lora | None, attend: Callable[[int], None]
    ) -> Tensor:
        """From embeddings to final hidden states, both [tokens, hidden].

        `attend(layer)` turns `batch.queries` into `batch.attended`. It is the caller's because
        it is the one operation whose shape differs between steps of equal size.
        """
        kernels, eps = self._kernels, self.spec.norm_eps

        def project(x: Tensor, linear: Linear) -> Tensor:
            out = linear.apply(x, kernels)
            if lora:
                module = self._modules[linear.name]
                kernels.add_lora(out, x, lora, module, linear.widths, x.shape[1])
            return out

        residual = torch.zeros_like(x)
        attended = batch.attended[: len(x)].flatten(1)
        for index, layer in enumerate(self._weights.layers):
            x = kernels.add_norm(x, residual, layer.attention_norm, eps)
            for tapped, features in self._taps:
                if tapped == index:
                    features[: len(x)] = residual
            kernels.rotate_store(project(x, layer.qkv), self._rotaries[index], batch, kv[index])
            attend(index)
            x = kernels.add_norm(project(attended, layer.output), residual, layer.mlp_norm, eps)
            x = project(kernels.gated_silu(project(x, layer.gate_up)), layer.down)
        return kernels.add_norm(x, residual, self._weights.norm, eps)

    def logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """[rows, vocabulary] in float32."""
        out = self._kernels.logits(hidden, self._weights.head)
        if lora:
            module, widths = self._modules[HEAD], (self.spec.vocab_size,)
            self._kernels.add_lora(out, hidden, lora, module, widths, self.spec.hidden_size)
        return out

    def score(self, pooled: Tensor) -> Tensor:
        """Unchanged if there is no score head."""
        weight = self._weights.score
        return pooled if weight is None else weight.float() @ pooled.float()
