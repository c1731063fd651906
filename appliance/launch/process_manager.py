"""Keeps the children running: restarts one that dies, with back-off."""

import logging
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from appliance.config.errors import StartError
from appliance.config.paths import Paths
from appliance.launch.channel import Drain, Failed, Hung, Progress, Ready, Start
from appliance.launch.process import Child
from appliance.protocol.supervisor_status import SupervisorStatus

log = logging.getLogger(__name__)
_EXIT_SECONDS = 3
_FIRST_DELAY, _LONGEST_DELAY = 0.25, 30
_STEADY_SECONDS = 60  # A child that lived this long starts its back-off afresh.
_FAILED_AFTER = 3  # Restarts in a row that never became ready.


@dataclass
class _Seat:
    module: str
    sockets: Sequence[socket.socket]
    replica: int | None  # Set for a rank. An engine's ranks die together.
    child: Child | None = None
    order: Callable[[], Start] | None = None
    ready_at: float | None = None
    due: float = 0
    delay: float = 0
    deaths: int = 0
    failed_starts: int = 0


class ProcessManager:
    def __init__(self, paths: Paths, environment: Mapping[str, str]) -> None:
        self.phases: dict[str, float] = {}
        self.supervisor_status = SupervisorStatus()
        self._paths = paths
        self._environment = environment
        self._seats: dict[str, _Seat] = {}
        self._draining = False

    def engine_address(self, replica: int) -> str:
        return self._paths.engine_address(replica, self._ranks(replica)[0].deaths)

    def spawn(
        self,
        name: str,
        module: str,
        sockets: Sequence[socket.socket] = (),
        replica: int | None = None,
    ) -> None:
        """The child starts on its imports at once, and then waits for `instruct`."""
        child = Child(module, self._environment, sockets)
        self._seats[name] = _Seat(module, sockets, replica, child)

    def instruct(self, name: str, order: Callable[[], Start]) -> None:
        seat = self._seats[name]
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
            for name, fault in self._poll(max(min(dues) - time.monotonic(), 0) if dues else None):
                log.error("Restarting the %s in %g s: %s", name, self._seats[name].delay, fault)
            for name, seat in self._seats.items():
                if seat.child is None and seat.order and seat.due <= time.monotonic():
                    seat.child = Child(seat.module, self._environment, seat.sockets)
                    self.instruct(name, seat.order)

    def drain(self, seconds: float) -> None:
        """The fronts first, so that admin can still store their last usage."""
        self._draining = True
        self._announce()
        # A node with only ranks serves until node 0 has drained, and its ranks go with it.
        first = "front" if "front" in self._seats else "engine"
        for role, grace in (first, seconds), ("admin", 0):
            children = [s.child for n, s in self._seats.items() if s.child and n.startswith(role)]
            deadline = time.monotonic() + grace + _EXIT_SECONDS
            for child in children:
                child.channel.send(Drain(grace))
            for child in children:
                child.stop(max(deadline - time.monotonic(), 0))

    def stop(self) -> None:
        for seat in self._seats.values():
            if seat.child:
                seat.child.stop()

    def _ranks(self, replica: int) -> list[_Seat]:
        return [seat for seat in self._seats.values() if seat.replica == replica]

    def _poll(self, timeout: float | None) -> list[tuple[str, str]]:
        """Handles what children have to say. Returns those that died, and why."""
        names = {seat.child: name for name, seat in self._seats.items() if seat.child}
        children = select.select(list(names), [], [], timeout)[0]
        news = [(child, child.channel.receive()) for child in children]
        news.sort(key=lambda item: isinstance(item[1], Failed) and item[1].is_echo)
        deaths = []
        for child, message in news:
            seat = self._seats[name := names[child]]
            if seat.child is not child:  # It was ended with another rank.
                continue
            if isinstance(message, Ready):
                seat.ready_at, seat.failed_starts = time.monotonic(), 0
            elif isinstance(message, Progress):
                self.phases |= message.phases
            elif isinstance(message, Hung):
                self._kill_hung(message.engine_address)
            else:
                deaths.append((name, _cause(name, message, child.stop(_EXIT_SECONDS))))
                for other in [seat] if seat.replica is None else self._ranks(seat.replica):
                    self._vacate(other)
            self._announce()
        return deaths

    def _kill_hung(self, address: str) -> None:
        if address in self.supervisor_status.engines:
            engine = self._ranks(self.supervisor_status.engines.index(address))[0].child
            if engine:
                log.error("Killing the engine, which hangs")
                engine.kill()

    def _vacate(self, seat: _Seat) -> None:
        if child := seat.child:
            child.stop()
            _schedule_restart(seat)
            if seat.replica is not None:  # Only the first phase is our own.
                self.phases = dict(list(self.phases.items())[:1])
            for gauges in self._paths.metrics.glob(f"gauge_live*_{child.pid}.db"):
                gauges.unlink()  # Its calls are no longer open.

    def _announce(self) -> None:
        seats = self._seats
        replicas = {seat.replica for seat in seats.values() if seat.replica is not None}
        supervisor_status = self.supervisor_status = SupervisorStatus(
            "starting",
            [*map(self.engine_address, sorted(replicas))],
            {name: seat.child.pid for name, seat in seats.items() if seat.child},
            {name: seat.deaths for name, seat in seats.items()},
            self.phases,
        )
        frontends = [seat for name, seat in seats.items() if name.startswith("front")]
        has_engine = any(all(seat.ready_at for seat in self._ranks(r)) for r in replicas)
        supervisor_status.is_engine_lost = all(
            any(seat.failed_starts >= _FAILED_AFTER for seat in self._ranks(r)) for r in replicas
        )
        if self._draining:
            supervisor_status.state = "draining"
        elif any(seat.failed_starts >= _FAILED_AFTER for seat in seats.values()):
            supervisor_status.state = "failed"
        elif has_engine and (not frontends or any(seat.ready_at for seat in frontends)):
            supervisor_status.state = "ready"
        for seat in seats.values():
            if seat.child and seat.order and seat.replica is None:
                seat.child.channel.send(supervisor_status)


def _schedule_restart(seat: _Seat) -> None:
    now = time.monotonic()
    was_steady = seat.ready_at is not None and now - seat.ready_at > _STEADY_SECONDS
    seat.delay = (
        _FIRST_DELAY if was_steady else min(max(2 * seat.delay, _FIRST_DELAY), _LONGEST_DELAY)
    )
    seat.failed_starts += seat.ready_at is None
    seat.child, seat.ready_at, seat.due = None, None, now + seat.delay
    seat.deaths += 1


def _cause(name: str, message: Failed | None, status: int) -> str:
    if message:
        return message.message
    if status == -signal.SIGKILL:
        return f"the {name} was killed: if not by you, check that the host has enough memory"
    return f"the {name} ended with status {status}: see its log above"
