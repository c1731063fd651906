"""What the runner needs of a model."""

from typing import Protocol

from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import Lora
from appliance.layers.context import ForwardContext
from appliance.protocol.request import MediaItem


class CausalLM(Protocol):
    """One rank's part of a decoder: our own, the Transformers backend, or a draft head."""

    spec: DecoderSpec  # With this rank's heads and widths, and all pipeline stages' layers.
    attention_sinks: dict[int, Tensor | None]  # By layer. One that is missing has none.

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor:
        """Returns the tokens' embeddings, as [tokens, hidden]."""

    def forward(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Turns embeddings into final hidden states, both [tokens, hidden]."""

    def compute_logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """Returns [rows, vocabulary] in float32."""


class MediaEncoder(Protocol):
    """A vision or audio tower."""

    def encode(self, item: MediaItem) -> Tensor:
        """Returns embeddings as [positions, hidden], with any of DeepStack's beside them."""

    def sample_item(self) -> MediaItem:
        """Returns a blank input, for the warm-up."""
