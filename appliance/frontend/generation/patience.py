"""Learns from hang-ups how long each tenant's callers wait, and how large a batch they outlast.

Overload wastes work in two ways. A queue that serves its oldest request first reaches each one
just as its caller leaves, and a full batch can be so slow that no request ends in time. The
scheduler avoids both with what is learnt here: see `FairQueue`.
"""

from collections import deque
from dataclasses import dataclass
from math import ceil, inf

from appliance.protocol.request import Patience

_SAMPLES, _LEAST_SAMPLES = 64, 3  # Hang-ups of a tenant.
_MEMORY_SECONDS = 300
_LEAST_QUEUED_SHARE = 0.1  # A caller who queued for less of its wait left for another reason.
_SAFE_SHARE = 0.25  # Of the shorter waits. It leaves a request the rest to run in.
_MARGIN = 1.25  # A wait within this factor of the usual ones is a timeout like them.
_LEAST_OUTCOMES = 8  # For a change of the batch limit.
_LEAST_BATCH_SHARE = 0.25  # Of the full batch. A smaller one loses more throughput than it saves.


@dataclass(frozen=True, kw_only=True, slots=True)
class CallOutcome:
    """How a call ended. Times are `time.monotonic()`'s."""

    submitted_at: float
    started_at: float  # When it had its first tokens, or ended without them.
    ended_at: float
    is_disconnect: bool

    @property
    def waited(self) -> float:
        return self.ended_at - self.submitted_at

    @property
    def queued(self) -> float:
        return self.started_at - self.submitted_at


class _BatchLimit:
    """A limit on running sequences, which falls while callers time out on them."""

    def __init__(self) -> None:
        self.value: int | None = None
        self._full_batch = 1  # The largest that was seen.
        self._changed_at = -inf
        self._answers: list[float] = []  # How long each took.
        self._late = 0

    def observe(self, ending: CallOutcome, timeout: float, running: int) -> None:
        self._full_batch = max(self._full_batch, running)
        # Until a whole timeout has passed, only the quicker requests of this limit have ended.
        if ending.ended_at < self._changed_at + timeout:
            return
        if not ending.is_disconnect:
            self._answers.append(ending.waited)
        elif ending.waited > timeout / _MARGIN and ending.queued < ending.waited / 2:
            self._late += 1
        outcomes = len(self._answers) + self._late
        if outcomes >= _LEAST_OUTCOMES and ending.ended_at > self._changed_at + 1.5 * timeout:
            self._adjust(self._late / outcomes, timeout)
            self._changed_at = ending.ended_at
            self._answers, self._late = [], 0

    def _adjust(self, late_share: float, timeout: float) -> None:
        if late_share > 0.1:
            factor = min(1 - late_share / 2, 0.9)
            lowered = (self.value or self._full_batch) * factor
            self.value = ceil(max(lowered, self._full_batch * _LEAST_BATCH_SHARE))
        elif late_share < 0.02 and self.value is not None:
            # A request's time grows no faster than the batch, so this much headroom is safe.
            raised = ceil(self.value * max(timeout / max(self._answers), 1.1))
            self.value = raised if raised < self._full_batch else None


class _Tenant:
    def __init__(self) -> None:
        self.hang_ups: deque[CallOutcome] = deque(maxlen=_SAMPLES)
        self.batch_limit = _BatchLimit()
        self.shortest_wait = self.longest_wait = 0.0

    @property
    def is_known(self) -> bool:
        return len(self.hang_ups) >= _LEAST_SAMPLES

    @property
    def expires_at(self) -> float:
        return self.hang_ups[-1].ended_at + _MEMORY_SECONDS

    def add_hang_up(self, ending: CallOutcome) -> None:
        self.hang_ups.append(ending)
        waits = sorted(hang_up.waited for hang_up in self.hang_ups)
        outliers = len(waits) // 10
        self.shortest_wait, self.longest_wait = waits[outliers], waits[-1 - outliers]


class PatienceEstimator:
    """What is known of the tenants whose callers have hung up after queueing."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}

    def observe(self, name: str, ending: CallOutcome, running: int) -> None:
        """Takes in a call that was answered or given up. `running` is the engine's batch."""
        tenant = self._tenants.get(name)
        if tenant and ending.ended_at > tenant.expires_at:
            del self._tenants[name]
            tenant = None
        if ending.is_disconnect and ending.queued >= ending.waited * _LEAST_QUEUED_SHARE:
            tenant = self._tenants.setdefault(name, _Tenant())
            tenant.add_hang_up(ending)
        if tenant and tenant.is_known:
            tenant.batch_limit.observe(ending, tenant.shortest_wait, running)

    def patience(self, name: str) -> Patience | None:
        tenant = self._tenants.get(name)
        if not (tenant and tenant.is_known):
            return None
        return Patience(
            safe_wait=tenant.shortest_wait * _SAFE_SHARE,
            longest_wait=tenant.longest_wait * _MARGIN,
            max_running=tenant.batch_limit.value,
            expires_at=tenant.expires_at,
        )
