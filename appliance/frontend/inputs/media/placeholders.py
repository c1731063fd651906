"""Expands each media placeholder in a prompt to the positions that its item takes."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from appliance.frontend.inputs.media.processor import ProcessedMedia
from appliance.frontend.inputs.tokenizer import TextEncoder
from appliance.protocol.request import MediaItem
from appliance.web.errors import invalid


class ExpandedPrompt(NamedTuple):
    """A prompt's tokens, with its media items and M-RoPE deltas as a `Request` takes them."""

    tokens: list[int]
    media: tuple[MediaItem, ...] = ()
    mrope_deltas: bytes = b""


def expand_placeholders(
    field: str,
    prompt: list[int],
    media: Sequence[ProcessedMedia],
    encoder: TextEncoder,
    vocab_size: int,
) -> ExpandedPrompt:
    """Gives each placeholder the next item of its modality. Raises 400 if their numbers differ."""
    if set(map(type, prompt)) != {int}:  # The check of its ids refuses it.
        return ExpandedPrompt(prompt)
    queues = _queues_by_placeholder(field, prompt, media, encoder)
    if not media:
        return ExpandedPrompt(prompt)
    tokens: list[int] = []
    items = []
    mrope_spans = []
    for token in prompt:
        if token not in queues:
            tokens.append(token)
            continue
        processed = queues[token].popleft()
        filler = token if token < vocab_size else 0  # Some placeholders are not the model's own.
        spans = []
        for piece in processed.pieces:
            if isinstance(piece, str):
                tokens += encoder.encode([piece], add_special=False)[0]
            else:
                spans.append((len(tokens), len(tokens) + piece))
                tokens += [filler] * piece
        items.append(replace(processed.item, spans=tuple(spans)))
        if processed.mrope_positions is not None:
            mrope_spans.append((spans[0], processed.mrope_positions))
    return ExpandedPrompt(tokens, tuple(items), _mrope_deltas(len(tokens), mrope_spans))


def _queues_by_placeholder(
    field: str, prompt: list[int], media: Sequence[ProcessedMedia], encoder: TextEncoder
) -> dict[int, deque[ProcessedMedia]]:
    queues = {}
    for modality, token in encoder.placeholders.items():
        queue = deque(processed for processed in media if processed.modality == modality)
        count = prompt.count(token)
        if count != len(queue):
            name = encoder.vocabulary.label(token)
            message = f"it has {count:,} of {name}, but {len(queue):,} of {modality} came"
            raise invalid(field, message)
        queues[token] = queue
    return queues


def _mrope_deltas(num_tokens: int, spans: list[tuple[tuple[int, int], NDArray[np.int64]]]) -> bytes:
    """What M-RoPE adds to each position, given each item's span and its positions within that."""
    if not spans:
        return b""
    deltas = np.zeros((3, num_tokens + 1), np.int32)
    for (start, stop), positions in spans:
        deltas[:, start:stop] += positions - np.arange(stop - start)
        # Text goes on after the highest position of any axis.
        deltas[:, stop:] += positions.max() + 1 - (stop - start)
    return deltas.tobytes()
