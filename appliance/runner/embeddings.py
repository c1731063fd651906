"""Input embeddings that are not a token's: those that a request gives, and those of its media."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.protocol.plan import Plan
from appliance.protocol.request import MediaItem, Request
from appliance.runner.encoder_cache import EncoderCache


class InputEmbeddings(NamedTuple):
    """The embeddings that replace some of a step's token embeddings."""

    indices: Tensor  # Among the step's tokens.
    vectors: Tensor  # [indices, hidden]


class _Span(NamedTuple):
    """Consecutive positions of a prompt whose embeddings have one source."""

    start: int
    stop: int
    item: MediaItem | None = None  # None if the request gives them.
    offset: int = 0  # Where they begin among the item's embeddings.


class EmbeddingInputs:
    """Finds each step's input embeddings, and fills the buffer of DeepStack's features."""

    def __init__(
        self, device: torch.device, encoder_cache: EncoderCache | None, deepstack: Tensor | None
    ) -> None:
        self._encoder_cache = encoder_cache
        self._device = device
        self._deepstack = deepstack
        self._num_deepstack_tokens = 0  # The buffer is zero from here on.
        self._prefilling: dict[int, tuple[Request, list[_Span]]] = {}  # By slot.

    def for_step(self, plan: Plan, heartbeat: Callable[[], None]) -> InputEmbeddings | None:
        if self._deepstack is not None and self._num_deepstack_tokens:
            self._deepstack[: self._num_deepstack_tokens].zero_()
            self._num_deepstack_tokens = 0
        for admission in plan.admissions:
            request = admission.request
            self._prefilling.pop(admission.slot, None)
            if request.embeddings or request.media:
                self._prefilling[admission.slot] = request, _spans(request)
        if not self._prefilling:
            return None

        indices: list[int] = []
        vectors = []
        for row, slot in enumerate(plan.slots):
            if slot not in self._prefilling:
                continue
            request, spans = self._prefilling[slot]
            row_end = plan.seq_lens[row]
            row_start = row_end - plan.query_lens[row]
            offset = plan.token_offset(row)
            for span in spans:
                start = max(span.start, row_start)
                stop = min(span.stop, row_end)
                if start >= stop:
                    continue
                indices += range(start + offset, stop + offset)
                wanted = slice(span.offset + start - span.start, span.offset + stop - span.start)
                if span.item and (cache := self._encoder_cache):
                    encoding = cache.fetch(request, span.item, plan.num_flushes)
                    features = cache.output(encoding, heartbeat)[wanted]
                    vectors.append(self._split_deepstack(features, start + offset).float())
                else:
                    given = np.frombuffer(request.embeddings, np.float32).reshape(span.stop, -1)
                    vectors.append(upload(given[wanted].copy(), self._device, np.float32))
            if row_end >= len(request.prompt):
                del self._prefilling[slot]
        if not indices:
            return None
        return InputEmbeddings(upload(indices, self._device), torch.cat(vectors))

    def _split_deepstack(self, features: Tensor, first_token: int) -> Tensor:
        """Copies DeepStack's features to their place in the step, and returns the embeddings."""
        if self._deepstack is None:
            return features
        by_layer = features.unflatten(1, (-1, self._deepstack.shape[2]))
        self._num_deepstack_tokens = first_token + len(features)
        self._deepstack[first_token : self._num_deepstack_tokens] = by_layer[:, 1:]
        return features[:, : self._deepstack.shape[2]]


def _spans(request: Request) -> list[_Span]:
    spans = [_Span(0, len(request.prompt))] if request.embeddings else []
    for item in request.media:
        offset = 0
        for start, stop in item.spans:
            spans.append(_Span(start, stop, item, offset))
            offset += stop - start
    return spans
