"""Keeps the child processes running, and restarts one that dies, with back-off."""

import logging
import select
import signal
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from appliance.config.errors import StartError
from appliance.config.paths import Paths
from appliance.launch.channel import Drain, Failed, Hung, Progress, Ready, Start, ToSupervisor
from appliance.launch.process import Child
from appliance.protocol.supervisor_status import ServerState, SupervisorStatus

log = logging.getLogger(__name__)
_EXIT_SECONDS = 3  # The time that a child gets to exit before it is killed.
_MIN_RESTART_DELAY = 0.25
_MAX_RESTART_DELAY = 30
_STABLE_SECONDS = 60  # A child that was ready for this long starts its back-off afresh.
_MAX_FAILED_STARTS = 3  # After this many in a row, the server reports itself as failed.


@dataclass(kw_only=True)
class _ManagedProcess:
    """One named process across its restarts: how to start it, and its back-off."""

    module: str
    sockets: Sequence[socket.socket]
    replica: int | None  # Set for an engine's rank. The ranks of a replica restart together.
    child: Child | None = None  # None while it waits for a restart.
    start_message: Callable[[], Start] | None = None
    ready_at: float | None = None
    restart_at: float = 0
    restart_delay: float = 0
    num_deaths: int = 0
    num_failed_starts: int = 0  # In a row. A start has failed if it never became ready.

    @property
    def is_ready(self) -> bool:
        return self.ready_at is not None

    @property
    def keeps_failing(self) -> bool:
        return self.num_failed_starts >= _MAX_FAILED_STARTS

    def schedule_restart(self) -> None:
        now = time.monotonic()
        if self.ready_at is None:
            self.num_failed_starts += 1
        elif now - self.ready_at > _STABLE_SECONDS:
            self.restart_delay = 0
        doubled = max(2 * self.restart_delay, _MIN_RESTART_DELAY)
        self.restart_delay = min(doubled, _MAX_RESTART_DELAY)
        self.restart_at = now + self.restart_delay
        self.child = None
        self.ready_at = None
        self.num_deaths += 1


class _Death(NamedTuple):
    """A process that has exited, and the reason to show the operator."""

    name: str
    reason: str


class ProcessManager:
    """The supervisor's child processes. It tells the frontends and admin of each change."""

    def __init__(self, paths: Paths, environment: Mapping[str, str]) -> None:
        self.phases: dict[str, float] = {}  # The seconds that each phase of startup took.
        self.supervisor_status = SupervisorStatus()
        self._paths = paths
        self._environment = environment
        self._processes: dict[str, _ManagedProcess] = {}
        self._is_draining = False

    def engine_address(self, replica: int) -> str:
        return self._paths.engine_address(replica, self._ranks_of(replica)[0].num_deaths)

    def spawn(
        self,
        name: str,
        module: str,
        sockets: Sequence[socket.socket] = (),
        replica: int | None = None,
    ) -> None:
        """Spawns a child, which imports `module` and then waits for `start`."""
        child = Child(module, self._environment, sockets)
        self._processes[name] = _ManagedProcess(
            module=module, sockets=sockets, replica=replica, child=child
        )

    def start(self, name: str, start_message: Callable[[], Start]) -> None:
        """Sends a spawned child its config. `start_message` is called again at each restart."""
        process = self._processes[name]
        assert process.child
        process.start_message = start_message
        process.child.channel.send(start_message())
        self._publish_status()

    def wait_until_ready(self) -> None:
        """Waits for the first start. An error in it is the user's to fix, so nothing restarts."""
        while not all(process.is_ready for process in self._processes.values()):
            if deaths := self._poll(timeout=None):
                raise StartError(deaths[0].reason)

    def keep_running(self) -> None:
        """Restarts children as they die, until a signal's handler raises."""
        while True:
            for name, reason in self._poll(self._seconds_until_restart()):
                delay = self._processes[name].restart_delay
                log.error("Restarting the %s in %g s: %s", name, delay, reason)
            for name, process in self._processes.items():
                is_due = process.child is None and process.restart_at <= time.monotonic()
                if is_due and process.start_message:
                    process.child = Child(process.module, self._environment, process.sockets)
                    self.start(name, process.start_message)

    def drain(self, seconds: float) -> None:
        """Lets running requests finish. Admin stops last, so that it can store their usage."""
        self._is_draining = True
        self._publish_status()
        # A worker node serves until node 0 has drained, and its ranks then exit with node 0's.
        self._drain_role("front" if "front" in self._processes else "engine", seconds)
        self._drain_role("admin", 0)

    def stop(self) -> None:
        """Kills every child that is left."""
        for process in self._processes.values():
            if process.child:
                process.child.stop()

    def _drain_role(self, role: str, seconds: float) -> None:
        children = [process.child for process in self._with_role(role) if process.child]
        deadline = time.monotonic() + seconds + _EXIT_SECONDS
        for child in children:
            child.channel.send(Drain(seconds))
        for child in children:
            child.stop(max(deadline - time.monotonic(), 0))

    def _with_role(self, role: str) -> list[_ManagedProcess]:
        return [process for name, process in self._processes.items() if name.startswith(role)]

    def _ranks_of(self, replica: int) -> list[_ManagedProcess]:
        return [process for process in self._processes.values() if process.replica == replica]

    def _seconds_until_restart(self) -> float | None:
        times = [process.restart_at for process in self._processes.values() if not process.child]
        return max(min(times) - time.monotonic(), 0) if times else None

    def _poll(self, timeout: float | None) -> list[_Death]:
        """Handles one message from each child that has one. Returns the children that died."""
        names = {process.child: name for name, process in self._processes.items() if process.child}
        readable, _, _ = select.select(list(names), [], [], timeout)
        messages = {child: child.channel.receive() for child in readable}
        # A root cause goes first, so that it is the one reported when several ranks die.
        readable.sort(key=lambda child: _is_secondary_failure(messages[child]))
        deaths = []
        for child in readable:
            name = names[child]
            process = self._processes[name]
            if process.child is not child:  # It was stopped with another rank of its replica.
                continue
            message = messages[child]
            if isinstance(message, Ready):
                process.ready_at = time.monotonic()
                process.num_failed_starts = 0
            elif isinstance(message, Progress):
                self.phases |= message.phases
            elif isinstance(message, Hung):
                self._kill_hung_engine(message.engine_address)
            else:
                exit_status = child.stop(_EXIT_SECONDS)
                deaths.append(_Death(name, _exit_reason(name, message, exit_status)))
                self._handle_death(process)
            self._publish_status()
        return deaths

    def _kill_hung_engine(self, address: str) -> None:
        addresses = self.supervisor_status.engines
        if address not in addresses:  # It has been restarted since.
            return
        if engine := self._ranks_of(addresses.index(address))[0].child:
            log.error("Killing the engine, which hangs")
            engine.kill()

    def _handle_death(self, dead: _ManagedProcess) -> None:
        """Schedules the restart of a process, and of the other ranks of its replica."""
        if dead.replica is None:
            processes = [dead]
        else:
            processes = self._ranks_of(dead.replica)
            # Only the first phase is the supervisor's. The next engine reports the others again.
            self.phases = dict(list(self.phases.items())[:1])
        for process in processes:
            if child := process.child:
                child.stop()
                process.schedule_restart()
                for gauges in self._paths.metrics.glob(f"gauge_live*_{child.pid}.db"):
                    gauges.unlink()  # The requests that they count are no longer open.

    def _publish_status(self) -> None:
        processes = self._processes
        replicas = sorted({p.replica for p in processes.values() if p.replica is not None})
        self.supervisor_status = SupervisorStatus(
            state=self._server_state(replicas),
            engines=[self.engine_address(replica) for replica in replicas],
            pids={name: process.child.pid for name, process in processes.items() if process.child},
            restarts={name: process.num_deaths for name, process in processes.items()},
            phases=self.phases,
            is_engine_lost=all(
                any(rank.keeps_failing for rank in self._ranks_of(replica)) for replica in replicas
            ),
        )
        for process in processes.values():
            if process.child and process.start_message and process.replica is None:
                process.child.channel.send(self.supervisor_status)

    def _server_state(self, replicas: list[int]) -> ServerState:
        if self._is_draining:
            return "draining"
        if any(process.keeps_failing for process in self._processes.values()):
            return "failed"
        is_engine_ready = any(
            all(rank.is_ready for rank in self._ranks_of(replica)) for replica in replicas
        )
        frontends = self._with_role("front")  # A worker node has none.
        is_frontend_ready = not frontends or any(frontend.is_ready for frontend in frontends)
        return "ready" if is_engine_ready and is_frontend_ready else "starting"


def _is_secondary_failure(message: ToSupervisor | None) -> bool:
    return isinstance(message, Failed) and message.is_secondary


def _exit_reason(name: str, failure: Failed | None, exit_status: int) -> str:
    if failure:
        return failure.message
    if exit_status == -signal.SIGKILL:
        return f"the {name} was killed: if not by you, check that the host has enough memory"
    return f"the {name} ended with status {exit_status}: see its log above"
