"""Keeps the child processes running, and restarts one that dies, with back-off."""

import logging
import select
import signal
import socket
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from appliance.config.paths import Paths
from appliance.launch.channel import (
    Drain,
    Failed,
    Hung,
    Progress,
    Ready,
    Start,
    ToChild,
    ToSupervisor,
)
from appliance.launch.process import Child
from appliance.protocol.supervisor_status import (
    DEFAULT_MODEL,
    ModelStatus,
    ServerState,
    SupervisorStatus,
)

log = logging.getLogger(__name__)
EXIT_SECONDS = 3  # The time that a child gets to exit before it is killed.
_MIN_RESTART_DELAY = 0.25
_MAX_RESTART_DELAY = 30
_STABLE_SECONDS = 60  # A child that was ready for this long starts its back-off afresh.
_MAX_FAILED_STARTS = 3  # After this many in a row, the server reports itself as failed.


@dataclass(kw_only=True)
class _ManagedProcess:
    """One named process across its restarts: how to start it, and its back-off."""

    module: str
    sockets: Sequence[socket.socket] = ()
    model: str | None  # The deployment of an engine or a reader.
    replica: int | None  # Set for an engine's rank. The ranks of a replica restart together.
    child: Child | None = None  # None while it waits for a restart.
    start_message: Callable[[], Start] | None = None
    ready_at: float | None = None
    restart_at: float | None = None  # None while it is suspended.
    restart_delay: float = 0
    num_ends: int = 0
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
        self.num_deaths += 1


class Death(NamedTuple):
    """The end of a process, with the reason to show the operator."""

    reason: str
    was_ready: bool = False
    is_disk_full: bool = False


class Event(NamedTuple):
    """A message from a child that is not about processes, or its death."""

    name: str
    model: str | None
    replica: int | None
    message: ToSupervisor | Death


class ProcessManager:
    """The supervisor's child processes. It tells the frontends and admin of each change."""

    def __init__(self, paths: Paths, environment: Mapping[str, str]) -> None:
        self.phases: dict[str, float] = {}  # The seconds that each phase of startup took.
        self.supervisor_status = SupervisorStatus()
        self._paths = paths
        self._environment = environment
        self._processes: dict[str, _ManagedProcess] = {}
        self._is_draining = False

    @property
    def are_all_ready(self) -> bool:
        """Whether the servers and the default model's engines are."""
        return all(process.is_ready for process in self._essential())

    def engine_addresses(self, model: str) -> list[str]:
        paths = self._paths.of_model(model)
        return [
            paths.engine_address(replica, ranks[0].num_ends)
            for replica, ranks in enumerate(self._replicas_of(model))
        ]

    def is_engine_lost(self, model: str) -> bool:
        """Whether every replica keeps failing to start."""
        replicas = self._replicas_of(model)
        return bool(replicas) and all(any(r.keeps_failing for r in ranks) for ranks in replicas)

    def names_of(self, model: str) -> list[str]:
        return [name for name, process in self._processes.items() if process.model == model]

    def serving_frontends(self) -> set[str]:
        return {name for name, process in self._with_role("front").items() if process.child}

    def has_role(self, role: str) -> bool:
        return bool(self._with_role(role))

    def is_essential(self, name: str) -> bool:
        """Whether the server cannot be ready without this process."""
        return name in self._processes and self._processes[name].model in (None, DEFAULT_MODEL)

    def is_running(self, role: str) -> bool:
        return any(process.child for process in self._with_role(role).values())

    def spawn(
        self,
        name: str,
        module: str,
        sockets: Sequence[socket.socket] = (),
        model: str | None = None,
        replica: int | None = None,
    ) -> None:
        """Spawns a child, which imports `module` and then waits for `start`."""
        child = Child(module, self._environment, sockets)
        self._processes[name] = _ManagedProcess(
            module=module, sockets=sockets, model=model, replica=replica, child=child
        )

    def start(self, name: str, start_message: Callable[[], Start]) -> None:
        """Sends a spawned child its config. `start_message` is called again at each restart."""
        self._processes[name].start_message = start_message
        self.send(name, start_message())
        self._publish_status(is_due=True)

    def declare(
        self, name: str, module: str, model: str, start_message: Callable[[], Start]
    ) -> None:
        """Adds a suspended rank of a model's only replica."""
        process = _ManagedProcess(module=module, model=model, replica=0)
        self._processes.setdefault(name, process).start_message = start_message

    def suspend(self, model: str) -> None:
        """Ends a model's engines, until `resume`."""
        for ranks in self._replicas_of(model):
            for process in ranks:
                self._end(process)
                process.restart_at = None
                process.num_failed_starts = 0

    def resume(self, model: str) -> None:
        for ranks in self._replicas_of(model):
            for process in ranks:
                process.restart_at = 0

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            self._end(self._processes.pop(name))

    def send(self, name: str, message: ToChild) -> None:
        if child := self._processes[name].child:
            child.channel.send(message)

    def send_to_engine(self, model: str, replica: int, message: ToChild) -> None:
        if child := self._replicas_of(model)[replica][0].child:
            child.channel.send(message)

    def restart_due(self) -> None:
        for name, process in self._processes.items():
            is_due = process.restart_at is not None and process.restart_at <= time.monotonic()
            if is_due and process.start_message and not process.child:
                process.child = Child(process.module, self._environment, process.sockets)
                self.start(name, process.start_message)

    def restart_delay(self, name: str) -> float | None:
        """How long a process that has died waits. None if it is not to restart."""
        process = self._processes.get(name)
        return process.restart_delay if process and process.restart_at is not None else None

    def seconds_until_restart(self) -> float | None:
        waiting = (process for process in self._processes.values() if not process.child)
        times = [process.restart_at for process in waiting if process.restart_at is not None]
        return max(min(times) - time.monotonic(), 0) if times else None

    def begin_drain(self, role: str, seconds: float) -> None:
        """Tells a role's processes to finish their requests, and exit."""
        self._is_draining = True
        self._publish_status()
        for name in self._with_role(role):
            self.send(name, Drain(seconds))

    def stop(self, role: str = "", grace: float = 0) -> None:
        """Kills the children of a role, or all, that have not exited within `grace` seconds."""
        deadline = time.monotonic() + grace
        for process in self._with_role(role).values():
            if process.child:
                process.child.stop(max(deadline - time.monotonic(), 0))

    def poll(self, timeout: float | None) -> list[Event]:
        """Takes one message from each child that has one."""
        names = {process.child: name for name, process in self._processes.items() if process.child}
        readable, _, _ = select.select(list(names), [], [], timeout)
        messages = {child: child.channel.receive() for child in readable}
        # A root cause goes first, so that it is the one reported when several ranks die.
        readable.sort(key=lambda child: _is_secondary_failure(messages[child]))
        events = []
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
                self.phases |= message.phases if process.model == DEFAULT_MODEL else {}
            elif isinstance(message, Hung):
                self._kill_hung_engine(message.engine_address)
            elif message is None or isinstance(message, Failed):
                reason = _exit_reason(name, message, child.stop(EXIT_SECONDS))
                death = Death(reason, process.is_ready, bool(message and message.is_disk_full))
                events.append(Event(name, process.model, process.replica, death))
                self._handle_death(process)
            else:
                events.append(Event(name, process.model, process.replica, message))
        return events

    def publish_models(
        self, models: dict[str, ModelStatus], device_bytes: dict[int, int], max_host_bytes: int
    ) -> None:
        """Sends the status with these, if anything in it has changed."""
        self._publish_status(
            models=models, device_bytes=device_bytes, max_host_bytes=max_host_bytes
        )

    def _with_role(self, role: str) -> dict[str, _ManagedProcess]:
        return {name: each for name, each in self._processes.items() if name.startswith(role)}

    def _essential(self) -> list[_ManagedProcess]:
        return [process for name, process in self._processes.items() if self.is_essential(name)]

    def _replicas_of(self, model: str) -> list[list[_ManagedProcess]]:
        ranks: dict[int, list[_ManagedProcess]] = {}
        for process in self._processes.values():
            if process.model == model and process.replica is not None:
                ranks.setdefault(process.replica, []).append(process)
        return list(ranks.values())

    def _kill_hung_engine(self, address: str) -> None:
        """An address that no engine has is that of one which has been restarted since."""
        for model in {process.model for process in self._processes.values() if process.model}:
            for ranks, its in zip(
                self._replicas_of(model), self.engine_addresses(model), strict=True
            ):
                if its == address and ranks[0].child:
                    log.error("Killing the engine, which hangs")
                    ranks[0].child.kill()

    def _handle_death(self, dead: _ManagedProcess) -> None:
        """Schedules the restart of a process, and of the other ranks of its replica."""
        processes = [dead]
        if dead.model and dead.replica is not None:
            processes = self._replicas_of(dead.model)[dead.replica]
        if dead.model == DEFAULT_MODEL:
            # Only the first phase is the supervisor's. The next engine reports the others again.
            self.phases = dict(list(self.phases.items())[:1])
        for process in processes:
            if process.child:
                process.schedule_restart()
                self._end(process)

    def _end(self, process: _ManagedProcess) -> None:
        if child := process.child:
            child.stop()
            process.child = process.ready_at = None
            process.num_ends += 1
            for gauges in self._paths.metrics.glob(f"gauge_live*_{child.pid}.db"):
                gauges.unlink()  # The requests that they count are no longer open.

    def _publish_status(self, is_due: bool = False, **changes: object) -> None:
        processes = self._processes
        status = replace(
            self.supervisor_status,
            state=self._server_state(),
            engines=self.engine_addresses(DEFAULT_MODEL),
            pids={name: process.child.pid for name, process in processes.items() if process.child},
            restarts={name: process.num_deaths for name, process in processes.items()},
            phases=dict(self.phases),
            is_engine_lost=self.is_engine_lost(DEFAULT_MODEL),
            **changes,
        )
        if is_due or status != self.supervisor_status:
            self.supervisor_status = status
            for process in processes.values():
                if process.child and process.start_message and process.model is None:
                    process.child.channel.send(status)

    def _server_state(self) -> ServerState:
        if self._is_draining:
            return "draining"
        if any(process.keeps_failing for process in self._essential()):
            return "failed"
        replicas = self._replicas_of(DEFAULT_MODEL)
        is_engine_ready = any(all(rank.is_ready for rank in ranks) for ranks in replicas)
        frontends = self._with_role("front").values()  # A worker node has none.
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
