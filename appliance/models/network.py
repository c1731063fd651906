"""What the runner needs of a model: ours, one of `transformers`, or a head that drafts."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from appliance.config.model import DecoderSpec
from appliance.kernels.interface import LayerCache, Lora
from appliance.protocol.request import MediaItem


class Network(Protocol):
    spec: DecoderSpec
    sinks: list[Tensor | None]  # By layer.

    def embed(self, ids: Tensor, lora: Lora | None) -> Tensor: ...

    def forward(
        self,
        x: Tensor,
        layer_caches: Sequence[LayerCache],
        lora: Lora | None,
        attend: Callable[[int], None],
    ) -> Tensor:
        """From embeddings to final hidden states, both [tokens, hidden].

        `attend(layer)` turns `batch.queries` into `batch.attended`. It is the caller's because
        it is the one operation whose shape differs between steps of equal size.
        """

    def logits(self, hidden: Tensor, lora: Lora | None) -> Tensor:
        """[rows, vocabulary] in float32."""


@runtime_checkable
class MediaEncoder(Protocol):
    def encode(self, item: MediaItem, heartbeat: Callable[[], None]) -> Tensor:
        """[positions, hidden]. `pulse` is called as it makes progress."""
