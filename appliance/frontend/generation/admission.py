"""Admission control: refuses a call for which the queue, or the memory for media, has no room."""

from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.occupancy import Occupancy, Resource
from appliance.frontend.inputs import limits
from appliance.protocol.client import EngineClient
from appliance.web.errors import invalid, unavailable


class AdmissionControl:
    """Checks each call against what all frontends' calls hold, and counts those that it admits."""

    def __init__(self, engine: EngineClient, occupancy: Occupancy, max_queued: int) -> None:
        self._engine = engine
        self._occupancy = occupancy
        self._max_queued = max_queued

    def check(self, call: ApiCall, tenant: str, max_running: int) -> None:
        """Raises 503 if the call cannot be taken now, or 400 if it never can."""
        self._check_queue(call, tenant, max_running)
        for number in {job.request.replica for job in call.jobs}:
            reason = None if number is None else self._engine.replicas[number].unavailable_reason
            if reason:
                raise unavailable(f"replica {number}: {reason}")
        num_bytes = _media_bytes(call)  # A small file can become many megabytes.
        capacity = limits.MAX_OPEN_MEDIA_BYTES
        if num_bytes and not self._occupancy.admits(
            Resource.MEDIA_BYTES, tenant, num_bytes, capacity
        ):
            raise unavailable("too many media items are waiting: try again")

    def acquire(self, call: ApiCall) -> None:
        """Counts an admitted call's sequences and media, until each is released."""
        self._occupancy.add(_queue_of(call), call.caller.tenant, _num_sequences(call))
        if num_bytes := _media_bytes(call):
            self._occupancy.add(Resource.MEDIA_BYTES, call.caller.tenant, num_bytes)

    def release_sequence(self, call: ApiCall) -> None:
        self._occupancy.add(_queue_of(call), call.caller.tenant, -1)

    def release_media(self, call: ApiCall) -> None:
        if num_bytes := _media_bytes(call):
            self._occupancy.add(Resource.MEDIA_BYTES, call.caller.tenant, -num_bytes)

    def _check_queue(self, call: ApiCall, tenant: str, max_running: int) -> None:
        num_sequences = _num_sequences(call)
        if num_sequences > max_running + self._max_queued:
            limit = f"{max_running:,} can run and {self._max_queued:,} can wait"
            raise invalid("n", f"{num_sequences:,} sequences, but {limit}")
        load = self._engine.load
        queues = Resource.ONLINE_SEQUENCES, Resource.OFFLINE_SEQUENCES
        if load.waiting and any(map(self._occupancy.total, queues)):
            # When the engine has a queue, the KV pool limits the batch, and the slots do not.
            max_running = load.running - load.offline
        capacity = self._max_queued + max_running
        if not self._occupancy.admits(_queue_of(call), tenant, num_sequences, capacity):
            raise unavailable(f"the queue is full ({self._max_queued:,} may wait): try again")


def _queue_of(call: ApiCall) -> Resource:
    return Resource.OFFLINE_SEQUENCES if call.is_offline else Resource.ONLINE_SEQUENCES


def _num_sequences(call: ApiCall) -> int:
    return sum(job.request.n for job in call.jobs)


def _media_bytes(call: ApiCall) -> int:
    return sum(len(item.data) for job in call.jobs for item in job.request.media)
