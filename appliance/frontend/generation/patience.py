"""Learns from disconnects how long each tenant's callers wait before they time out.

Overload wastes work in two ways. A queue that serves its oldest request first reaches each one just
as its caller leaves, and a full batch can be so slow that no request ends in time. The scheduler
avoids both with the `Patience` that is estimated here: see `FairQueue`.
"""

from collections import deque
from dataclasses import dataclass
from math import ceil, inf

from appliance.protocol.request import Patience

_MAX_SAMPLES = 64  # Disconnects that are kept for a tenant,
_MIN_SAMPLES = 3  # and that are needed for an estimate.
_MEMORY_SECONDS = 300
_MIN_QUEUED_SHARE = 0.1  # A caller who queued for less of its wait left for another reason.
_SAFE_SHARE = 0.25  # Of the shorter waits. It leaves a request the rest to run in.
_MARGIN = 1.25  # A wait within this factor of the usual ones is a timeout like them.
_MIN_OUTCOMES = 8  # For a change of the batch limit.
_MIN_BATCH_SHARE = 0.25  # Of the full batch. A smaller one loses more throughput than it saves.


@dataclass(frozen=True, kw_only=True, slots=True)
class CallOutcome:
    """How a call ended. Times are `time.monotonic()`'s."""

    submitted_at: float
    started_at: float  # When it had its first tokens, or ended without them.
    ended_at: float
    is_disconnect: bool

    @property
    def total_seconds(self) -> float:
        return self.ended_at - self.submitted_at

    @property
    def queue_seconds(self) -> float:
        return self.started_at - self.submitted_at


class _BatchLimit:
    """A limit on running sequences, which falls while callers time out on them."""

    def __init__(self) -> None:
        self.value: int | None = None
        self._full_batch = 1  # The largest that was seen.
        self._changed_at = -inf
        self._answer_seconds: list[float] = []  # How long each took.
        self._num_timeouts = 0

    def observe(self, outcome: CallOutcome, timeout: float, running: int) -> None:
        self._full_batch = max(self._full_batch, running)
        # Until a whole timeout has passed, only the quicker requests of this limit have ended.
        if outcome.ended_at < self._changed_at + timeout:
            return
        if not outcome.is_disconnect:
            self._answer_seconds.append(outcome.total_seconds)
        elif (
            outcome.total_seconds > timeout / _MARGIN
            and outcome.queue_seconds < outcome.total_seconds / 2
        ):
            self._num_timeouts += 1
        num_outcomes = len(self._answer_seconds) + self._num_timeouts
        if num_outcomes >= _MIN_OUTCOMES and outcome.ended_at > self._changed_at + 1.5 * timeout:
            self._adjust(self._num_timeouts / num_outcomes, timeout)
            self._changed_at = outcome.ended_at
            self._answer_seconds = []
            self._num_timeouts = 0

    def _adjust(self, timeout_share: float, timeout: float) -> None:
        if timeout_share > 0.1:
            factor = min(1 - timeout_share / 2, 0.9)
            lowered = (self.value or self._full_batch) * factor
            self.value = ceil(max(lowered, self._full_batch * _MIN_BATCH_SHARE))
        elif timeout_share < 0.02 and self.value is not None:
            # A request's time grows no faster than the batch, so this much headroom is safe.
            raised = ceil(self.value * max(timeout / max(self._answer_seconds), 1.1))
            self.value = raised if raised < self._full_batch else None


class _TenantHistory:
    """A tenant's recent disconnects, and the range of their waits without the outliers."""

    def __init__(self) -> None:
        self.disconnects: deque[CallOutcome] = deque(maxlen=_MAX_SAMPLES)
        self.batch_limit = _BatchLimit()
        self.shortest_wait = self.longest_wait = 0.0

    @property
    def is_known(self) -> bool:
        return len(self.disconnects) >= _MIN_SAMPLES

    @property
    def expires_at(self) -> float:
        return self.disconnects[-1].ended_at + _MEMORY_SECONDS

    def add_disconnect(self, outcome: CallOutcome) -> None:
        self.disconnects.append(outcome)
        waits = sorted(disconnect.total_seconds for disconnect in self.disconnects)
        num_outliers = len(waits) // 10
        self.shortest_wait = waits[num_outliers]
        self.longest_wait = waits[-1 - num_outliers]


class PatienceEstimator:
    """Estimates the timeouts of the tenants whose callers have disconnected after queueing."""

    def __init__(self) -> None:
        self._tenants: dict[str, _TenantHistory] = {}

    def observe(self, name: str, outcome: CallOutcome, running: int) -> None:
        """Takes in one call of the tenant `name`. `running` is the engine's batch size."""
        tenant = self._tenants.get(name)
        if tenant and outcome.ended_at > tenant.expires_at:
            del self._tenants[name]
            tenant = None
        if (
            outcome.is_disconnect
            and outcome.queue_seconds >= outcome.total_seconds * _MIN_QUEUED_SHARE
        ):
            tenant = self._tenants.setdefault(name, _TenantHistory())
            tenant.add_disconnect(outcome)
        if tenant and tenant.is_known:
            tenant.batch_limit.observe(outcome, tenant.shortest_wait, running)

    def patience(self, name: str) -> Patience | None:
        """The estimate for a tenant, or None if too few of its callers have left."""
        tenant = self._tenants.get(name)
        if not (tenant and tenant.is_known):
            return None
        return Patience(
            safe_wait=tenant.shortest_wait * _SAFE_SHARE,
            longest_wait=tenant.longest_wait * _MARGIN,
            max_running=tenant.batch_limit.value,
            expires_at=tenant.expires_at,
        )
