"""Input embeddings that are not a token's: those that a request gives, and those of its media."""

from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.models.interfaces import MediaEncoder
from appliance.protocol.plan import Plan
from appliance.protocol.request import MediaItem, Request

_CACHE_BYTES = 256 << 20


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


class EncoderCache:
    """The tower's most recent outputs. As with KV, tenants and salts share none."""

    def __init__(self, tower: MediaEncoder) -> None:
        self._tower = tower
        self._outputs: OrderedDict[tuple[object, ...], Tensor] = OrderedDict()
        self._num_bytes = 0

    def clear(self) -> None:
        self._outputs.clear()
        self._num_bytes = 0

    def encode(self, item: MediaItem, request: Request, heartbeat: Callable[[], None]) -> Tensor:
        key = request.identity.tenant, request.identity.salt, item.digest
        if key not in self._outputs:
            self._outputs[key] = self._tower.encode(item, heartbeat)
            self._num_bytes += self._outputs[key].nbytes
        self._outputs.move_to_end(key)
        while self._num_bytes > _CACHE_BYTES and len(self._outputs) > 1:
            _, oldest = self._outputs.popitem(last=False)
            self._num_bytes -= oldest.nbytes
        return self._outputs[key]


class EmbeddingInputs:
    """Finds each step's input embeddings. A media item is encoded when a chunk first reaches it."""

    def __init__(self, device: torch.device, tower: MediaEncoder | None) -> None:
        self._encoder_cache = EncoderCache(tower) if tower else None
        self._device = device
        self._num_flushes = 0
        self._prefilling: dict[int, tuple[Request, list[_Span]]] = {}  # By slot.

    def clear_cache(self) -> None:
        if self._encoder_cache:
            self._encoder_cache.clear()

    def for_step(self, plan: Plan, heartbeat: Callable[[], None]) -> InputEmbeddings | None:
        if plan.num_flushes != self._num_flushes:
            self._num_flushes = plan.num_flushes
            self.clear_cache()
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
                if start < stop:
                    indices += range(start + offset, stop + offset)
                    vectors.append(self._vectors(request, span, range(start, stop), heartbeat))
            if row_end >= len(request.prompt):
                del self._prefilling[slot]
        if not indices:
            return None
        return InputEmbeddings(upload(indices, self._device), torch.cat(vectors))

    def _vectors(
        self, request: Request, span: _Span, positions: range, heartbeat: Callable[[], None]
    ) -> Tensor:
        first = span.offset + positions.start - span.start
        wanted = slice(first, first + len(positions))
        if span.item and self._encoder_cache:
            return self._encoder_cache.encode(span.item, request, heartbeat)[wanted].float()
        given = np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1)
        return upload(given[wanted].copy(), self._device, np.float32)


def _spans(request: Request) -> list[_Span]:
    spans = [_Span(0, len(request.prompt))] if request.embeddings else []
    for item in request.media:
        offset = 0
        for start, stop in item.spans:
            spans.append(_Span(start, stop, item, offset))
            offset += stop - start
    return spans
