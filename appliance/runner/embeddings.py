"""Positions whose embeddings are not a token's: a request gives them, or its media do."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from appliance.kernels.upload import upload
from appliance.models.interfaces import MediaEncoder
from appliance.protocol.plan import Plan
from appliance.protocol.request import MediaItem, Request

_CACHE_BYTES = 256 << 20


class Given(NamedTuple):
    indices: Tensor  # Among the step's tokens.
    vectors: Tensor  # [indices, hidden]


class EncodedMedia:
    """The tower's latest results. As with KV, tenants and salts share none."""

    def __init__(self, tower: MediaEncoder) -> None:
        self._tower = tower
        self._results: OrderedDict[tuple[object, ...], Tensor] = OrderedDict()
        self._bytes = 0

    def clear(self) -> None:
        self._results.clear()
        self._bytes = 0

    def of(self, item: MediaItem, request: Request, heartbeat: Callable[[], None]) -> Tensor:
        key = request.identity.tenant, request.identity.salt, item.digest
        if key not in self._results:
            self._results[key] = self._tower.encode(item, heartbeat)
            self._bytes += self._results[key].nbytes
        self._results.move_to_end(key)
        while self._bytes > _CACHE_BYTES and len(self._results) > 1:
            self._bytes -= self._results.popitem(last=False)[1].nbytes
        return self._results[key]


@dataclass(frozen=True, slots=True)
class _Piece:
    start: int  # In the prompt.
    stop: int
    item: MediaItem | None = None
    offset: int = 0  # Where it begins among the item's embeddings.


class GivenEmbeddings:
    def __init__(self, device: torch.device, tower: MediaEncoder | None) -> None:
        self.media = EncodedMedia(tower) if tower else None
        self._device = device
        self._flushes = 0
        self._pending: dict[int, tuple[Request, list[_Piece]]] = {}  # By slot, until computed.

    def for_step(self, plan: Plan, heartbeat: Callable[[], None]) -> Given | None:
        if self.media and plan.flushes != self._flushes:
            self._flushes = plan.flushes
            self.media.clear()
        for slot, request, *_ in plan.admissions:
            self._pending.pop(slot, None)
            if request.embeddings or request.media:
                self._pending[slot] = request, _pieces(request)
        indices: list[int] = []
        parts = []
        for row, slot in enumerate(plan.slots if self._pending else ()):
            if slot in self._pending:
                (request, pieces), end, shift = self._pending[slot], plan.ends[row], plan.shift(row)
                for piece in pieces:
                    start, stop = max(piece.start, end - plan.counts[row]), min(piece.stop, end)
                    if start < stop:
                        indices += range(start + shift, stop + shift)
                        first = piece.offset + start - piece.start
                        wanted = slice(first, first + stop - start)
                        parts.append(self._vectors(request, piece.item, wanted, heartbeat))
                if end >= len(request.prompt):
                    del self._pending[slot]
        return Given(upload(indices, self._device), torch.cat(parts)) if indices else None

    def _vectors(
        self, request: Request, item: MediaItem | None, wanted: slice, heartbeat: Callable[[], None]
    ) -> Tensor:
        if item and self.media:
            return self.media.of(item, request, heartbeat)[wanted].float()
        vectors = np.frombuffer(request.embeddings, np.float32).reshape(len(request.prompt), -1)
        return upload(vectors[wanted].copy(), self._device, np.float32)


def _pieces(request: Request) -> list[_Piece]:
    pieces = [_Piece(0, len(request.prompt))] if request.embeddings else []
    for item in request.media:
        offset = 0
        for start, stop in item.spans:
            pieces.append(_Piece(start, stop, item, offset))
            offset += stop - start
    return pieces
