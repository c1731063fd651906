"""Keeps the children running: restarts one that dies, with back-off."""

import logging
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from appliance.config.errors import StartError
from appliance.config.places import Places
from appliance.launch.channel import Drain, Failed, Hung, Ready, Start
from appliance.launch.process import Child
from appliance.protocol.roster import Roster

log = logging.getLogger(__name__)
_EXIT_SECONDS = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_STEADY_SECONDS = 60  # A child that lived this long starts its back-off afresh.
_FAILED_AFTER = 3  # Restarts in a row that never became ready.


@dataclass
class _Seat:
    module: str
    sockets: Sequence[socket.socket]
    child: Child | None = None
    order: Callable[[], Start] | None = None
    ready_at: float | None = None
    due: float = 0
    delay: float = 0
    deaths: int = 0
    failed_starts: int = 0


class Crew:
    def __init__(self, places: Places, environment: Mapping[str, str]) -> None:
        self.phases: dict[str, float] = {}
        self._places = places
        self._environment = environment
        self._seats: dict[str, _Seat] = {}
        self._draining = False

    @property
    def engine_address(self) -> str:
        return self._places.engine_address(self._seats["engine"].deaths)

    def hire(self, role: str, module: str, sockets: Sequence[socket.socket] = ()) -> None:
        """The child starts on its imports at once, and then waits for `instruct`."""
        self._seats[role] = _Seat(module, sockets, Child(module, self._environment, sockets))

    def instruct(self, role: str, order: Callable[[], Start]) -> None:
        seat = self._seats[role]
        assert seat.child
        seat.order = order
        seat.child.channel.send(order())
        self._announce()

    def await_ready(self) -> None:
        """A fault in the first start is the user's to mend, so nothing is restarted."""
        while any(seat.ready_at is None for seat in self._seats.values()):
            for _, fault in self._poll(None):
                raise StartError(fault)

    def keep_running(self) -> None:
        while True:
            dues = [seat.due for seat in self._seats.values() if seat.child is None]
            for role, fault in self._poll(max(min(dues) - time.monotonic(), 0) if dues else None):
                log.error("Restarting the %s in %g s: %s", role, self._seats[role].delay, fault)
            for role, seat in self._seats.items():
                if seat.child is None and seat.order and seat.due <= time.monotonic():
                    seat.child = Child(seat.module, self._environment, seat.sockets)
                    self.instruct(role, seat.order)

    def drain(self, seconds: float) -> None:
        """The front first, so that admin can still store its last usage."""
        self._draining = True
        self._announce()
        for role, grace in ("front", seconds), ("admin", 0):
            if child := self._seats[role].child:
                child.channel.send(Drain(grace))
                child.stop(grace + _EXIT_SECONDS)

    def stop(self) -> None:
        for seat in self._seats.values():
            if seat.child:
                seat.child.stop()

    def _poll(self, timeout: float | None) -> list[tuple[str, str]]:
        """Handles what children have to say. Returns those that died, and why."""
        roles = {seat.child: role for role, seat in self._seats.items() if seat.child}
        deaths = []
        for child in select.select(list(roles), [], [], timeout)[0]:
            role, message = roles[child], child.channel.receive()
            seat = self._seats[role]
            if isinstance(message, Ready):
                seat.ready_at, seat.failed_starts = time.monotonic(), 0
                self.phases |= message.phases
            elif isinstance(message, Hung):
                engine = self._seats["engine"].child
                if engine and message.engine_address == self.engine_address:
                    log.error("Killing the engine, which hangs")
                    engine.kill()
            else:
                deaths.append((role, _cause(role, message, child.stop(_EXIT_SECONDS))))
                _schedule_restart(seat)
                for gauges in self._places.metrics.glob(f"gauge_live*_{child.pid}.db"):
                    gauges.unlink()  # Its calls are no longer open.
            self._announce()
        return deaths

    def _announce(self) -> None:
        seats = self._seats
        roster = Roster(
            "starting",
            self.engine_address,
            {role: seat.child.pid for role, seat in seats.items() if seat.child},
            {role: seat.deaths for role, seat in seats.items()},
            self.phases,
        )
        if self._draining:
            roster.state = "draining"
        elif any(seat.failed_starts >= _FAILED_AFTER for seat in seats.values()):
            roster.state = "failed"
        elif all(seats[role].ready_at for role in ("engine", "front")):
            roster.state = "ready"
        for seat in seats["front"], seats["admin"]:
            if seat.child and seat.order:
                seat.child.channel.send(roster)


def _schedule_restart(seat: _Seat) -> None:
    now = time.monotonic()
    was_steady = seat.ready_at is not None and now - seat.ready_at > _STEADY_SECONDS
    seat.delay = (
        _FIRST_DELAY if was_steady else min(max(2 * seat.delay, _FIRST_DELAY), _LONGEST_DELAY)
    )
    seat.failed_starts += seat.ready_at is None
    seat.child, seat.ready_at, seat.due = None, None, now + seat.delay
    seat.deaths += 1


def _cause(role: str, message: Failed | None, status: int) -> str:
    if message:
        return message.message
    if status == -signal.SIGKILL:
        return f"the {role} was killed: if not by you, check that the host has enough memory"
    return f"the {role} ended with status {status}: see its log above"
