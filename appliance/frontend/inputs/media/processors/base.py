"""What all media processors share."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from appliance.config.media import Modality
from appliance.config.model import ModelInfo
from appliance.frontend.inputs.media.decoding import DecodeBudget
from appliance.protocol.request import MediaItem

# Pixels travel as bytes, and the engine scales them.
RAW: Mapping[str, Any] = MappingProxyType({"do_rescale": False, "do_normalize": False})


@dataclass(frozen=True, slots=True)
class ProcessedMedia:
    """A media item that is ready for the tower, with what it puts in the prompt."""

    modality: Modality
    item: MediaItem
    pieces: list[str | int]  # Text, or a number of positions that take its embeddings.
    # [3, positions]: the times, rows and columns within each run of such positions.
    mrope_positions: NDArray[np.int64] | None = None
    filler: int | None = None  # The token at those positions. Default: the placeholder.
    # If these two tokens surround the placeholder, the pieces take their place too.
    wrapper: tuple[int, int] | None = None


class MediaProcessor(ABC):
    """Decodes and resizes media files for the served model. Safe to call from several threads."""

    def __init__(self, model: ModelInfo, processor: Any) -> None:
        """`processor` is the model's own, from `transformers`."""
        self._model = model
        self._config = model.config
        self._processor = processor

    @abstractmethod
    def process(self, modality: Modality, data: bytes, budget: DecodeBudget) -> ProcessedMedia:
        """Processes one file. Raises MediaError."""

    def _item(
        self, values: NDArray[Any], layout: tuple[int, ...] = (), *, salt: bytes = b""
    ) -> MediaItem:
        """Packs a tower's input, with the digest by which the prefix cache knows it.

        `salt` is whatever else changes the KV of the item's positions.
        """
        data = values.tobytes()
        digest = hashlib.sha256(data)
        digest.update(repr((values.shape, layout)).encode() + salt)
        decoder = self._model.decoder
        return MediaItem(
            digest=digest.digest(),
            data=data,
            dtype=values.dtype.name,
            shape=values.shape,
            layout=layout,
            is_bidirectional=bool(decoder and decoder.max_image_tokens),
        )


def as_uint8(pixels: Any) -> NDArray[np.uint8]:
    return np.asarray(pixels).astype(np.uint8, copy=False)


def stack_pixels(images: list[Image.Image]) -> NDArray[np.uint8]:
    """Returns images of one size as [images, channels, height, width]."""
    return np.stack([np.asarray(image) for image in images]).transpose(0, 3, 1, 2)
