"""Shows admin this front's requests: those that run, the slowest of late, and their latency."""

import time
from collections import deque
from collections.abc import Callable, Collection
from heapq import heappush, heappushpop
from itertools import islice
from typing import Any

from msgspec import to_builtins

from appliance.frontend.generation.generation import Generation
from appliance.protocol import inspection
from appliance.protocol.inspection import RECENT_SECONDS, RequestView
from appliance.protocol.output import FinishReason
from appliance.web.peers import Peers

_KEPT = 100  # Of each minute's requests, the slowest.
_SAMPLES = 4096  # Of the last minute's requests, the latest.


class RequestInspector:
    def __init__(
        self, peers: Peers, live: Collection[Generation], abort: Callable[[Generation], object]
    ) -> None:
        self._live = live
        self._abort = abort
        self._minutes: deque[tuple[int, list[tuple[float, str, RequestView]]]] = deque(
            maxlen=RECENT_SECONDS // 60 + 1
        )
        self._latencies: deque[tuple[float, float, float]] = deque(maxlen=_SAMPLES)
        peers.register(self._oldest, inspection.LIVE)
        peers.register(self._slowest, inspection.SLOWEST)
        peers.register(self._last_minute, inspection.LATENCIES)
        peers.register(self._abort_one, inspection.ABORT)

    def on_settled(self, generation: Generation) -> None:
        """The rows of batches wait by design, and so are left out."""
        if generation.call.is_offline:
            return
        arrived, now = generation.call.exchange.arrived_at, generation.ended_at
        if generation.first_token_at:
            self._latencies.append((now, generation.first_token_at - arrived, now - arrived))
        if not self._minutes or self._minutes[-1][0] != now // 60:
            self._minutes.append((int(now // 60), []))
        heap = self._minutes[-1][1]
        if len(heap) < _KEPT or now - arrived > heap[0][0]:
            view = _view(generation)
            (heappush if len(heap) < _KEPT else heappushpop)(heap, (now - arrived, view.id, view))

    async def _oldest(self, limit: int) -> tuple[int, Any]:
        return len(self._live), to_builtins([*map(_view, islice(self._live, limit))])

    async def _slowest(self, limit: int) -> tuple[int, Any]:
        first = (time.monotonic() - RECENT_SECONDS) // 60
        kept = [item for minute, heap in self._minutes if minute >= first for item in heap]
        return len(kept), to_builtins([view for *_, view in sorted(kept, reverse=True)[:limit]])

    async def _last_minute(self) -> list[tuple[float, float]]:
        since = time.monotonic() - 60
        return [(first, whole) for ended, first, whole in self._latencies if ended > since]

    async def _abort_one(self, name: str) -> str | None:
        """Returns the name of its key, if it was here."""
        found = next((generation for generation in self._live if _id(generation) == name), None)
        if found:
            self._abort(found)
        return found.call.caller.name if found else None


def _id(generation: Generation) -> str:
    return f"req_{generation.first_id:x}"


def _view(generation: Generation) -> RequestView:
    call, ended = generation.call, generation.ended_at
    is_whole = all(
        choice.finish_reason in (FinishReason.STOP, FinishReason.LENGTH)
        for choice in generation.choices
    )
    state: Any = (
        ("done" if is_whole else "aborted")
        if ended
        else "running"
        if generation.admitted_at
        else "queued"
    )
    return RequestView(
        _id(generation),
        call.exchange.id,
        state,
        call.exchange.path,
        call.is_offline,
        call.caller.id,
        call.caller.name,
        call.caller.tenant,
        call.jobs[0].model,
        call.exchange.wall_ns(call.exchange.arrived_at) / 1e9,
        len(generation.choices),
        sum(len(job.request.prompt) for job in call.jobs),
        generation.cached_tokens,
        generation.completion_tokens,
        round(1e3 * ((ended or time.monotonic()) - call.exchange.arrived_at), 2),
        **generation.timings(),
    )
