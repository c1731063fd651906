"""Expands each media placeholder in a prompt to the positions that its item takes."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from appliance.frontend.inputs.media.processors.base import ProcessedMedia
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
    builder = _PromptBuilder(encoder)
    items = []
    mrope_spans = []
    skipped = None  # The index of a token that an item has taken the place of.
    for index, token in enumerate(prompt):
        if token not in queues:
            if index != skipped:
                builder.add_token(token)
            continue
        processed = queues[token].popleft()
        if (
            processed.wrapper
            and index
            and processed.wrapper == tuple(prompt[index - 1 : index + 2 : 2])
        ):
            builder.tokens.pop()
            skipped = index + 1
        filler = token if processed.filler is None else processed.filler
        filler = filler if filler < vocab_size else 0  # Some placeholders are not the model's own.
        spans = []
        for piece in processed.pieces:
            if isinstance(piece, str):
                builder.add_text(piece)
            else:
                spans.append(builder.add_run(filler, piece))
        items.append(replace(processed.item, spans=tuple(spans)))
        if processed.mrope_positions is not None:
            mrope_spans += [(span, processed.mrope_positions) for span in spans]
    builder.flush()
    tokens = builder.tokens
    return ExpandedPrompt(tokens, tuple(items), _mrope_deltas(len(tokens), mrope_spans))


class _PromptBuilder:
    """Joins tokens and text. Whitespace beside the text is tokenized with it, as in one string."""

    def __init__(self, encoder: TextEncoder) -> None:
        self.tokens: list[int] = []
        self._encoder = encoder
        self._text = ""  # What follows `tokens`.

    def add_token(self, token: int) -> None:
        if self._text[-1:].isspace() and (whitespace := self._whitespace(token)):
            self._text += whitespace
        else:
            self.flush()
            self.tokens.append(token)

    def add_text(self, text: str) -> None:
        if not self._text and self.tokens and (whitespace := self._whitespace(self.tokens[-1])):
            self.tokens.pop()
            self._text = whitespace
        self._text += text

    def add_run(self, token: int, length: int) -> tuple[int, int]:
        """Repeats a token, and returns where the run starts and stops."""
        self.flush()
        self.tokens += [token] * length
        return len(self.tokens) - length, len(self.tokens)

    def flush(self) -> None:
        if self._text:
            self.tokens += self._encoder.encode([self._text], add_special=False)[0]
            self._text = ""

    def _whitespace(self, token: int) -> str:
        text = self._encoder.vocabulary.label(token) if 0 <= token < self._encoder.size else ""
        return text if text.isspace() else ""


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
    jumps = np.zeros(num_tokens + 1, np.int32)
    for (start, stop), positions in spans:
        deltas[:, start:stop] = positions - np.arange(stop - start)
        # Text goes on after the highest position of any axis.
        jumps[stop] = positions.max() + 1 - (stop - start)
    deltas += jumps.cumsum(dtype=np.int32)
    return deltas.tobytes()
