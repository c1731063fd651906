"""The engine's main loop: receive messages, run a step, report."""

import time
from functools import partial
from typing import NoReturn

import zmq

from appliance.config.engine import EngineConfig
from appliance.engine.commands import LoopCommands
from appliance.engine.engine import Engine
from appliance.engine.event_publisher import EventPublisher
from appliance.engine.frontend_socket import FrontendSocket, Peer
from appliance.engine.grants import GrantFollower
from appliance.engine.reporter import Reporter
from appliance.engine.trainer_commands import TrainerCommands
from appliance.protocol.commands import Command
from appliance.protocol.messages import HEARTBEAT_SECONDS, Abort, Hello, ToEngine
from appliance.protocol.request import Request
from appliance.protocol.weights import TrainerAction
from appliance.weight_sync.loop_calls import LoopCalls

_SPIN_SECONDS = 0.02
_POLL_SECONDS = 0.001  # While all wait for other threads, which need the interpreter's lock.


class EngineServer:
    """Serves one engine to the frontends and to admin, on the engine's main thread."""

    def __init__(self, engine: Engine, config: EngineConfig, address: str) -> None:
        self._engine = engine
        self._socket = FrontendSocket(address)
        self._calls = LoopCalls()
        self._commands = LoopCommands(engine)
        self._trainer_commands = TrainerCommands(engine, self._calls, config.updates.seconds)
        self._last_request_at = 0.0
        sleep = self._trainer_commands.sleep
        self.grants = GrantFollower(engine, sleep, lambda: self._last_request_at)
        events = EventPublisher(config.events, config.replica, address) if config.events else None
        self._reporter = Reporter(
            engine,
            self._socket,
            events=events,
            state=self._trainer_commands.state,
            num_compiling=self._commands.num_compiling,
        )
        self._poller = zmq.Poller()
        replay_sockets = events.replay_sockets if events else []
        for source in self._socket.socket, self._calls.wakeup_fd, *replay_sockets:
            self._poller.register(source, zmq.POLLIN)

    def run(self) -> NoReturn:
        scheduler = self._engine.scheduler
        was_busy = is_busy = False
        while True:
            is_awaiting_threads = self._is_awaiting_threads()
            if not is_busy:
                self._wait(is_awaiting_threads=is_awaiting_threads, was_busy=was_busy)
            elif (seconds := self._engine.loop.timer.deadline - time.monotonic()) > 0:
                self._poll(seconds)
            for peer, message in self._socket.receive_all():
                self._dispatch(peer, message)
            for frontend in self._reporter.take_dead_frontends():
                self._abort_frontend(frontend)
            self._commands.acknowledge_finished()
            self._calls.run_due(before=self._drain, after=self._announce_state)

            was_busy = is_busy
            is_busy = self._engine.loop.step(self._reporter.heartbeat)
            # Frontends hear at once that the engine has come to rest, but not at each quick poll.
            is_at_rest = scheduler.gate.is_stopped or scheduler.is_drained
            self._reporter.report(
                with_heartbeat=is_at_rest and (was_busy or not is_awaiting_threads)
            )

    def _is_awaiting_threads(self) -> bool:
        """Whether a reply depends on a thread that cannot wake the loop."""
        bootstrap_server = self._engine.bootstrap_server
        return self._commands.has_pending or bool(bootstrap_server and bootstrap_server.has_rooms)

    def _wait(self, *, is_awaiting_threads: bool, was_busy: bool) -> None:
        """Sleeps until a message comes, or until something else may need the loop."""
        scheduler = self._engine.scheduler
        has_no_work = scheduler.gate.is_stopped or (
            scheduler.is_drained and not scheduler.adapters.is_loading
        )
        may_sleep = has_no_work and not is_awaiting_threads
        if may_sleep and was_busy and self._engine.info.device == "cuda":
            self._spin()
        self._poll(HEARTBEAT_SECONDS if may_sleep else _POLL_SECONDS)

    def _poll(self, seconds: float) -> None:
        if self._calls.wakeup_fd in dict(self._poller.poll(int(seconds * 1000))):
            self._calls.clear_wakeup()

    def _spin(self) -> None:
        """A reply is often followed by a request, and a core that has slept is slow at first."""
        deadline = time.monotonic() + _SPIN_SECONDS
        while time.monotonic() < deadline and not self._poller.poll(0):
            pass

    def _dispatch(self, peer: Peer, message: ToEngine) -> None:
        bootstrap_server = self._engine.bootstrap_server
        match message:
            case Request() if self._reporter.accepts(message):
                self._last_request_at = time.monotonic()
                self._engine.scheduler.add(message)
                if bootstrap_server:
                    bootstrap_server.add(message)
            case Abort(ids):
                self._engine.scheduler.abort(ids)
                if bootstrap_server:
                    bootstrap_server.abort(ids)
            case Hello(frontend):
                self._reporter.add_frontend(frontend, peer)
            case Command(_, action) if isinstance(action, TrainerAction):
                self._trainer_commands.start(message, action, partial(self._socket.send, peer))
            case Command():
                self._commands.start(message, partial(self._socket.send, peer))

    def _abort_frontend(self, frontend: int) -> None:
        self._engine.scheduler.abort_frontend(frontend)
        if self._engine.bootstrap_server:
            self._engine.bootstrap_server.abort_frontend(frontend)

    def _drain(self) -> None:
        """Sends all outputs so far under the state in which they were computed."""
        self._engine.loop.drain()
        self._reporter.report()

    def _announce_state(self) -> None:
        self._reporter.report(with_heartbeat=True)
