"""Bootstrap rooms, in which a prefill worker's request meets its decode worker's connection."""

import threading
from dataclasses import dataclass, field

from appliance.kv_cache.offload.host_table import HostEntry
from appliance.protocol.output import Output
from appliance.protocol.request import Request


@dataclass(eq=False, kw_only=True)
class BootstrapRoom:
    """The state of one request's KV transfer, on the prefill worker."""

    number: int
    request: Request
    deadline: float  # For a decode worker to come, on the monotonic clock.
    is_paired: bool = False  # A decode worker has come.
    is_sending: bool = False  # A thread reads `entries`, so the room must not be removed.

    # These are set together, once the prompt is computed.
    last_output: Output | None = None  # It is kept back until the transfer has ended.
    weights_fingerprint: str = ""
    entries: list[HostEntry | None] = field(
        default_factory=list
    )  # Pinned. None for a missing page.

    has_ended: bool = False
    error: str | None = None  # Why it ended, unless the pages arrived.


class BootstrapRooms:
    """The open rooms, which the engine's loop shares with the connections' threads.

    Only the loop adds and removes rooms, so it reads the tables with no lock. Threads read a room
    under `changed`, and wait on that for the loop's changes.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()  # Its lock is reentrant.
        self.by_number: dict[int, BootstrapRoom] = {}
        self.by_request_id: dict[int, BootstrapRoom] = {}

    def add(self, room: BootstrapRoom) -> None:
        with self.changed:
            self.by_number[room.number] = room
            self.by_request_id[room.request.id] = room
            self.changed.notify_all()

    def end(self, room: BootstrapRoom, error: str | None) -> None:
        """Settles a room's outcome, from any thread. Only the first call counts."""
        with self.changed:
            if not room.has_ended:
                room.error = error  # First, since the loop reads both with no lock.
                room.has_ended = True
            self.changed.notify_all()

    def remove(self, room: BootstrapRoom) -> None:
        with self.changed:
            del self.by_request_id[room.request.id]
            del self.by_number[room.number]
