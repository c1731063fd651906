"""Shows admin this frontend's requests: those that run, the slowest of late, and their latency."""

import time
from collections import deque
from collections.abc import Callable, Collection
from heapq import heappop, heappush
from itertools import islice
from typing import Any, Literal, NamedTuple

from msgspec import to_builtins

from appliance.frontend.generation.generation import Generation
from appliance.protocol import inspection
from appliance.protocol.inspection import RECENT_SECONDS, RequestView
from appliance.web.peers import Peers

_SLOWEST_PER_MINUTE = 100
_MAX_LATENCY_SAMPLES = 4096  # Of the last minute's requests, the latest.


class _SlowRequest(NamedTuple):
    """An entry of a heap whose top is the quickest request."""

    seconds: float
    id: str  # It breaks ties, since views have no order.
    view: RequestView


class _Latency(NamedTuple):
    """How long a finished request took, in seconds."""

    ended_at: float
    to_first_token: float
    total: float


class RequestInspector:
    """Answers admin's questions about requests, through the functions that it registers."""

    def __init__(
        self, peers: Peers, live: Collection[Generation], abort: Callable[[Generation], object]
    ) -> None:
        self._live = live
        self._abort = abort
        self._slowest_by_minute: deque[tuple[int, list[_SlowRequest]]] = deque(
            maxlen=RECENT_SECONDS // 60 + 1
        )
        self._latencies: deque[_Latency] = deque(maxlen=_MAX_LATENCY_SAMPLES)
        peers.register(self._oldest, inspection.LIVE)
        peers.register(self._slowest, inspection.SLOWEST)
        peers.register(self._last_minutes_latencies, inspection.LATENCIES)
        peers.register(self._abort_one, inspection.ABORT)

    def on_settled(self, generation: Generation) -> None:
        """Records a request that has ended. Batch rows wait by design, and are left out."""
        if generation.call.is_offline:
            return
        arrived_at = generation.call.exchange.arrived_at
        now = generation.ended_at
        seconds = now - arrived_at
        if generation.first_token_at:
            self._latencies.append(_Latency(now, generation.first_token_at - arrived_at, seconds))
        minute = int(now // 60)
        if not self._slowest_by_minute or self._slowest_by_minute[-1][0] != minute:
            self._slowest_by_minute.append((minute, []))
        _, heap = self._slowest_by_minute[-1]
        if len(heap) < _SLOWEST_PER_MINUTE or seconds > heap[0].seconds:
            view = _view(generation)
            heappush(heap, _SlowRequest(seconds, view.id, view))
            if len(heap) > _SLOWEST_PER_MINUTE:
                heappop(heap)

    async def _oldest(self, limit: int) -> tuple[int, Any]:
        """The number of running requests, and the views of the oldest."""
        return len(self._live), to_builtins([*map(_view, islice(self._live, limit))])

    async def _slowest(self, limit: int) -> tuple[int, Any]:
        """The number of recent requests that are kept, and the views of the slowest."""
        first = (time.monotonic() - RECENT_SECONDS) // 60
        kept = [
            slow for minute, heap in self._slowest_by_minute if minute >= first for slow in heap
        ]
        kept.sort(reverse=True)
        return len(kept), to_builtins([slow.view for slow in kept[:limit]])

    async def _last_minutes_latencies(self) -> list[tuple[float, float]]:
        since = time.monotonic() - 60
        return [(one.to_first_token, one.total) for one in self._latencies if one.ended_at > since]

    async def _abort_one(self, view_id: str) -> str | None:
        """Aborts a request if it runs here, and then returns the name of its key."""
        found = next((one for one in self._live if _view_id(one) == view_id), None)
        if found is None:
            return None
        self._abort(found)
        return found.call.caller.name


def _view_id(generation: Generation) -> str:
    return f"req_{generation.first_id:x}"


def _state(generation: Generation) -> Literal["queued", "running", "done", "aborted"]:
    if generation.ended_at:
        return "done" if generation.is_completed else "aborted"
    return "running" if generation.admitted_at else "queued"


def _view(generation: Generation) -> RequestView:
    call = generation.call
    exchange = call.exchange
    seconds = (generation.ended_at or time.monotonic()) - exchange.arrived_at
    return RequestView(
        id=_view_id(generation),
        request_id=exchange.id,
        state=_state(generation),
        route=exchange.path,
        offline=call.is_offline,
        key_id=call.caller.id,
        key_name=call.caller.name,
        tenant=call.caller.tenant,
        model=call.jobs[0].model,
        arrived_at=exchange.wall_ns(exchange.arrived_at) / 1e9,
        sequences=len(generation.choices),
        prompt_tokens=sum(len(job.request.prompt) for job in call.jobs),
        cached_tokens=generation.cached_tokens,
        completion_tokens=generation.completion_tokens,
        total_ms=round(1e3 * seconds, 2),
        **generation.timings(),
    )
