"""Puts media in the places of a prompt's placeholders."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from appliance.config.media import Modality
from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.protocol.request import MediaItem
from appliance.web.errors import invalid


class ExpandedPrompt(NamedTuple):
    tokens: list[int]
    media: tuple[MediaItem, ...] = ()
    mrope_deltas: bytes = b""


def expand_placeholders(
    field: str,
    prompt: list[int],
    items: Sequence[ProcessedMedia],
    encoder: TextEncoder,
    vocab_size: int,
) -> ExpandedPrompt:
    if set(map(type, prompt)) != {int}:  # The caller refuses it.
        return ExpandedPrompt(prompt)
    waiting: dict[int, list[ProcessedMedia]] = {}
    modality: Modality
    for modality, token in encoder.placeholders.items():
        waiting[token] = own = [item for item in reversed(items) if item.modality == modality]
        if (count := prompt.count(token)) != len(own):
            name = encoder.vocabulary.label(token)
            raise invalid(field, f"it has {count:,} of {name}, but {len(own):,} of {modality} came")
    if not items:
        return ExpandedPrompt(prompt)
    tokens: list[int] = []
    media, placed = [], []
    for token in prompt:
        if token not in waiting:
            tokens.append(token)
            continue
        item, spans = waiting[token].pop(), []
        for piece in item.pieces:
            if isinstance(piece, str):
                tokens += encoder.encode([piece], add_special=False)[0]
            else:  # Some placeholders are not among the model's own tokens.
                spans.append((len(tokens), len(tokens) + piece))
                tokens += [token if token < vocab_size else 0] * piece
        media.append(replace(item.media, spans=tuple(spans)))
        placed += [] if item.axes is None else [(*spans[0], item.axes)]
    mrope_deltas = np.zeros((3, len(tokens) + 1 if placed else 0), np.int32)
    for start, stop, axes in placed:  # Text goes on after the highest position of any axis.
        mrope_deltas[:, start:stop] += axes - np.arange(stop - start)
        mrope_deltas[:, stop:] += axes.max() + 1 - (stop - start)
    return ExpandedPrompt(tokens, tuple(media), mrope_deltas.tobytes())
