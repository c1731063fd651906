"""The forward pass, for every family."""

from collections.abc import Callable

import torch
from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Batch, Kernels, Rotary
from appliance.models.weights import Linear, Weights


class Decoder:
    def __init__(self, spec: DecoderSpec, weights: Weights, angles: Tensor, kernels: Kernels):
        self.spec = spec
        self._weights = weights
        self._kernels = kernels
        self._rotaries = [Rotary(angles, layer.qk_norms, spec.norm_eps) for layer in weights.layers]

    def embed(self, ids: Tensor) -> Tensor:
        return self._weights.embedding.index_select(0, ids)

    def forward(self, x: Tensor, batch: Batch, kv: Tensor, attend: Callable[[int], None]) -> Tensor:
        """From embeddings to final hidden states, both [tokens, hidden].

        `attend(layer)` turns `batch.queries` into `batch.attended`. It is the caller's because
        it is the one operation whose shape differs between steps of equal size.
        """
        kernels, eps = self._kernels, self.spec.norm_eps
        residual = torch.zeros_like(x)
        attended = batch.attended[: len(x)].flatten(1)
        for index, layer in enumerate(self._weights.layers):
            x = kernels.add_norm(x, residual, layer.attention_norm, eps)
            kernels.rotate_store(
                self._project(x, layer.qkv), self._rotaries[index], batch, kv[index]
            )
            attend(index)
            x = kernels.add_norm(
                self._project(attended, layer.output), residual, layer.mlp_norm, eps
            )
            x = self._project(kernels.gated_silu(self._project(x, layer.gate_up)), layer.down)
        return kernels.add_norm(x, residual, self._weights.norm, eps)

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in float32."""
        return self._kernels.logits(hidden, self._weights.head)

    def _project(self, x: Tensor, linear: Linear) -> Tensor:
        return self._kernels.linear(x, linear.weight, linear.bias)
