"""The engine's socket: requests in, one report for each front out."""

import time
from concurrent.futures import Future
from functools import partial
from typing import NoReturn

import msgspec
import zmq
from msgspec.structs import replace

from appliance.engine.calls import LoopCalls
from appliance.engine.event_publisher import EventPublisher
from appliance.engine.loop import Engine
from appliance.kv_cache.transfer.prefill import BootstrapServer
from appliance.protocol.commands import (
    Ack,
    Action,
    AdapterResidency,
    Command,
    CompileGrammar,
    FlushCache,
    LocateAdapters,
    PinAdapters,
    RecordExperts,
    RefusalKind,
    RefusedError,
    SetLogLevel,
    StartProfile,
    StopProfile,
)
from appliance.protocol.messages import HEARTBEAT_SECONDS, Abort, Hello, Rates, Report, ToEngine
from appliance.protocol.output import Output
from appliance.protocol.plan import PAGE_SIZE, Grammar, PrerequisiteError
from appliance.protocol.request import Request
from appliance.protocol.weights import TrainerAction
from appliance.telemetry.logs import set_log_level
from appliance.weight_sync.commands import Trainers

_AWAKE_SECONDS = 0.02
_POLL_SECONDS = 0.001  # While all wait for other threads, which need the interpreter's lock.


class EngineServer:
    def __init__(
        self,
        engine: Engine,
        address: str,
        update_seconds: float,
        bootstrap_server: BootstrapServer | None = None,
        events: EventPublisher | None = None,
    ) -> None:
        self._engine = engine
        self._bootstrap_server = bootstrap_server
        self._events = events
        self._calls = LoopCalls()
        self._trainers = Trainers(engine, self._calls, update_seconds)
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # At a mark, one slow front would block the loop.
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # So that we learn of a front's death.
        self._socket.bind(address)
        self._poller = zmq.Poller()
        for source in self._socket, self._calls.bell, *(events.replays if events else ()):
            self._poller.register(source, zmq.POLLIN)
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._frontends: dict[int, bytes] = {}
        self._seen: dict[int, int] = {}
        self._dead_frontends: list[int] = []
        self._compiling: list[tuple[bytes, int, Future[Grammar]]] = []  # (peer, command, ticket)
        self._flushing: list[tuple[bytes, int, int, Future[int]]] = []  # With the tokens so far.
        self._next_beat = 0.0

    def run(self) -> NoReturn:
        scheduler = self._engine.scheduler
        was_busy = is_busy = False
        while True:
            is_awaited = self._compiling or self._flushing or self._bootstrap_server
            at_rest = not is_awaited and (
                scheduler.is_stopped or (scheduler.is_drained and not scheduler.adapters.is_loading)
            )
            if at_rest and was_busy and not is_busy and self._engine.info.device == "cuda":
                self._stay_awake()
            self._receive(0 if is_busy else HEARTBEAT_SECONDS if at_rest else _POLL_SECONDS)
            while self._dead_frontends:
                scheduler.abort_frontend(frontend := self._dead_frontends.pop())
                if self._bootstrap_server:
                    self._bootstrap_server.abort_frontend(frontend)
            self._acknowledge_slow_commands()
            self._calls.run_due(before=self._settle, after=self._announce)
            was_busy, is_busy = is_busy, self._engine.step(self._heartbeat)
            is_still = scheduler.is_stopped or scheduler.is_drained
            self._report(self._outputs(), always=is_still and (was_busy or not is_awaited))

    def _outputs(self) -> dict[int, list[Output]]:
        """The cache's events go out before the replies that they belong to."""
        if self._events and (trail := self._engine.trail):
            if trail.events:
                self._events.publish(trail.events)
                trail.events = []
            self._events.replay()
        outputs = self._engine.scheduler.take_outputs()
        return self._bootstrap_server.release(outputs) if self._bootstrap_server else outputs

    def _settle(self) -> None:
        """All outputs so far are sent under the state that they were computed in."""
        self._engine.settle()
        self._report(self._outputs(), always=False)

    def _stay_awake(self) -> None:
        """A reply is often followed by a request, and a core that has slept is slow at first."""
        deadline = time.monotonic() + _AWAKE_SECONDS
        while time.monotonic() < deadline and not self._poller.poll(0):
            pass

    def _receive(self, timeout: float) -> None:
        scheduler = self._engine.scheduler
        if timeout and self._calls.bell in dict(self._poller.poll(int(timeout * 1000))):
            self._calls.silence()
        while self._socket.poll(0):
            peer, data = self._socket.recv_multipart()
            match self._decode(data):
                case Request() as request if request.frontend in self._frontends:
                    self._seen[request.frontend] = max(
                        request.id, self._seen.get(request.frontend, 0)
                    )
                    scheduler.add(request)
                    if self._bootstrap_server is not None:
                        self._bootstrap_server.arrive(request)
                case Abort(ids):
                    scheduler.abort_all(ids)
                    if self._bootstrap_server:
                        self._bootstrap_server.abort(ids)
                case Hello(frontend):
                    self._frontends[frontend] = peer
                    self._report({}, always=True)
                    self._send(peer, self._engine.info)
                case Command(_, action) as command if isinstance(action, TrainerAction):
                    self._trainers.start(command, action, partial(self._send, peer))
                case Command(command_id, CompileGrammar(tag)):
                    self._compiling.append((peer, command_id, self._engine.grammars.fetch(tag)))
                case Command(command_id, action):
                    try:
                        if isinstance(action, FlushCache):
                            self._flush(peer, command_id, action)
                        else:
                            self._send(peer, Ack(command_id, self._apply(action)))
                    except RefusedError as error:
                        self._send(peer, Ack(command_id, refusal=(str(error), error.kind)))

    def _flush(self, peer: bytes, command_id: int, order: FlushCache) -> None:
        tiers, tokens, on_disk = self._engine.tiers, 0, None
        if order.tiers and "host" in order.tiers and not tiers:
            raise RefusedError("there is no host tier: start with --enable-hierarchical-cache")
        if order.tiers and "disk" in order.tiers and not (tiers and tiers.disk):
            raise RefusedError("there is no disk tier: start with --hicache-storage-backend file")
        if tiers:
            pages, on_disk = tiers.flush(order)
            tokens += pages * PAGE_SIZE
        if order.reaches("device"):
            tokens += self._engine.scheduler.flush(order.tenant, order.adapters)
        if on_disk:
            self._flushing.append((peer, command_id, tokens, on_disk))
        else:
            self._send(peer, Ack(command_id, tokens))

    def _acknowledge_slow_commands(self) -> None:
        for entry in [entry for entry in self._compiling if entry[2].done()]:
            self._compiling.remove(entry)
            peer, command_id, ticket = entry
            error = ticket.exception()
            is_refusal = isinstance(error, PrerequisiteError) and error.is_refusal
            fault: RefusalKind = "bad" if is_refusal else "late"
            self._send(peer, Ack(command_id, refusal=(str(error), fault) if error else None))
        while self._flushing and self._flushing[0][3].done():
            peer, command_id, tokens, on_disk = self._flushing.pop(0)
            if error := on_disk.exception():
                self._send(
                    peer, Ack(command_id, refusal=(f"cannot clear the disk: {error}", "bad"))
                )
            else:
                self._send(peer, Ack(command_id, tokens + on_disk.result() * PAGE_SIZE))

    def _apply(self, action: Action) -> object:
        scheduler = self._engine.scheduler
        match action:
            case RecordExperts(step):
                if not self._engine.balancer:
                    raise RefusedError("start with --expert-distribution-recorder-mode stat")
                return self._engine.balancer.record(step)
            case PinAdapters(digests):
                scheduler.adapters.pin(digests)
            case LocateAdapters():
                on_host, wanted = self._engine.store.digests, scheduler.wanted_adapters()
                return AdapterResidency(list(scheduler.adapters), on_host, list(wanted))
            case StartProfile():
                self._engine.profiler.start(action)
            case StopProfile(folder):
                self._engine.profiler.stop(folder)
            case SetLogLevel(level):
                set_log_level(level)
                self._engine.registry.whole.workers.tell(action)
        return None

    def _announce(self) -> None:
        self._report(self._outputs(), always=True)

    def _heartbeat(self) -> None:
        self._report({}, always=False)

    def _report(self, outputs: dict[int, list[Output]], always: bool) -> None:
        """Heartbeats come from the loop itself, so that they prove progress and not only life."""
        engine, rates, state = self._engine, None, None
        if (now := time.monotonic()) >= self._next_beat or always:
            self._next_beat = now + HEARTBEAT_SECONDS
            rates, state = self._rates(), self._trainers.state()
            if self._events:
                self._events.publish_load(engine.scheduler.load(), rates, engine.info)
        for frontend, peer in list(self._frontends.items()):
            if rates or frontend in outputs:
                load, seen = engine.scheduler.load(), self._seen.get(frontend, -1)
                report = Report(
                    outputs.get(frontend, []), load, engine.planned_at, rates, state, seen
                )
                if not self._send(peer, report):
                    del self._frontends[frontend]
                    self._dead_frontends.append(frontend)

    def _rates(self) -> Rates:
        engine, tiers = self._engine, self._engine.tiers
        side = self._bootstrap_server or (tiers.collector if tiers else None)
        awaiting_partner, transferring = side.queues() if side else (0, 0)
        return replace(
            engine.monitor.rates() if engine.monitor else Rates(),
            waiting_tokens=engine.scheduler.waiting_tokens(),
            compiling=len(self._compiling),
            grammar_bytes=engine.grammars.bytes,
            host_tokens=len(tiers.store.table) * PAGE_SIZE if tiers else 0,
            disk_bytes=tiers.disk.bytes if tiers and tiers.disk else 0,
            awaiting_partner=awaiting_partner,
            transferring=transferring,
            balance=engine.balancer.balance if engine.balancer else (),
        )

    def _send(self, peer: bytes, message: msgspec.Struct) -> bool:
        try:
            self._socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self._socket.send(self._encode(message))
        return True
