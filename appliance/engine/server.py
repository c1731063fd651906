"""The engine's socket: requests in, one report for each front out."""

import time
from concurrent.futures import Future
from functools import partial
from typing import NoReturn

import msgspec
import zmq
from msgspec.structs import replace

from appliance.engine.calls import LoopCalls
from appliance.engine.loop import Engine
from appliance.engine.trainers import Trainers
from appliance.protocol.commands import (
    Ack,
    Action,
    Command,
    Compile,
    Flush,
    LocateAdapters,
    PinAdapters,
    Residency,
    SetLogLevel,
    StartProfile,
    StopProfile,
)
from appliance.protocol.messages import HEARTBEAT_SECONDS, Abort, Hello, Rates, Report, ToEngine
from appliance.protocol.output import Output
from appliance.protocol.plan import Grammar
from appliance.protocol.request import Request
from appliance.protocol.weights import TrainerAction
from appliance.telemetry.logs import set_log_level

_POLL_SECONDS = 0.001  # While all wait for other threads, which need the interpreter's lock.


class EngineServer:
    def __init__(self, engine: Engine, address: str, update_seconds: float) -> None:
        self._engine = engine
        self._calls = LoopCalls()
        self._trainers = Trainers(engine, self._calls, update_seconds)
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # A ROUTER drops what passes its mark.
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # So that we learn of a front's death.
        self._socket.bind(address)
        self._poller = zmq.Poller()
        for source in self._socket, self._calls.bell:
            self._poller.register(source, zmq.POLLIN)
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._fronts: dict[int, bytes] = {}
        self._seen: dict[int, int] = {}
        self._dead_fronts: list[int] = []
        self._compiling: list[tuple[bytes, int, Future[Grammar]]] = []  # (peer, command, ticket)
        self._next_beat = 0.0

    def run(self) -> NoReturn:
        scheduler = self._engine.scheduler
        is_busy = False
        while True:
            at_rest = not self._compiling and (
                scheduler.is_stopped or (scheduler.is_drained and not scheduler.adapters.is_loading)
            )
            self._receive(0 if is_busy else HEARTBEAT_SECONDS if at_rest else _POLL_SECONDS)
            while self._dead_fronts:
                scheduler.abort_front(self._dead_fronts.pop())
            self._acknowledge_grammars()
            self._calls.run_due(before=self._settle, after=self._announce)
            is_busy = self._engine.step(self._pulse)
            self._report(
                scheduler.take_outputs(), always=scheduler.is_stopped or scheduler.is_drained
            )

    def _settle(self) -> None:
        """All outputs so far are sent under the state that they were computed in."""
        self._engine.settle()
        self._report(self._engine.scheduler.take_outputs(), always=False)

    def _receive(self, timeout: float) -> None:
        scheduler = self._engine.scheduler
        if timeout and self._calls.bell in dict(self._poller.poll(int(timeout * 1000))):
            self._calls.silence()
        while self._socket.poll(0):
            peer, data = self._socket.recv_multipart()
            match self._decode(data):
                case Request() as request if request.front in self._fronts:
                    self._seen[request.front] = request.id
                    scheduler.add(request)
                case Abort(ids):
                    scheduler.abort_all(ids)
                case Hello(front):
                    self._fronts[front] = peer
                    self._report({}, always=True)
                    self._send(peer, self._engine.info)
                case Command(command_id, action) if isinstance(action, TrainerAction):
                    self._trainers.start(command_id, action, partial(self._send, peer))
                case Command(command_id, Compile(tag)):
                    self._compiling.append((peer, command_id, self._engine.grammars.fetch(tag)))
                case Command(command_id, action):
                    self._send(peer, Ack(command_id, self._apply(action)))

    def _acknowledge_grammars(self) -> None:
        for entry in [entry for entry in self._compiling if entry[2].done()]:
            self._compiling.remove(entry)
            peer, command_id, ticket = entry
            error = ticket.exception()
            self._send(peer, Ack(command_id, refusal=(str(error), "bad") if error else None))

    def _apply(self, action: Action) -> object:
        scheduler = self._engine.scheduler
        match action:
            case Flush(tenant, adapters):
                return scheduler.flush(tenant, adapters)
            case PinAdapters(digests):
                scheduler.adapters.pin(digests)
            case LocateAdapters():
                on_host, wanted = self._engine.store.digests, scheduler.wanted_adapters()
                return Residency(list(scheduler.adapters), on_host, list(wanted))
            case StartProfile():
                self._engine.profiler.start(action)
            case StopProfile(folder):
                self._engine.profiler.stop(folder)
            case SetLogLevel(level):
                set_log_level(level)
        return None

    def _announce(self) -> None:
        self._report(self._engine.scheduler.take_outputs(), always=True)

    def _pulse(self) -> None:
        self._report({}, always=False)

    def _report(self, outputs: dict[int, list[Output]], always: bool) -> None:
        """Heartbeats come from the loop itself, so that they prove progress and not only life."""
        engine, rates, state = self._engine, None, None
        if (now := time.monotonic()) >= self._next_beat or always:
            self._next_beat = now + HEARTBEAT_SECONDS
            rates = engine.monitor.rates() if engine.monitor else Rates()
            rates = replace(
                rates,
                waiting_tokens=engine.scheduler.waiting_tokens(),
                compiling=len(self._compiling),
                grammar_bytes=engine.grammars.bytes,
            )
            state = self._trainers.state()
        for front, peer in list(self._fronts.items()):
            if rates or front in outputs:
                load, seen = engine.scheduler.load(), self._seen.get(front, -1)
                report = Report(outputs.get(front, []), load, engine.planned_at, rates, state, seen)
                if not self._send(peer, report):
                    del self._fronts[front]
                    self._dead_fronts.append(front)

    def _send(self, peer: bytes, message: msgspec.Struct) -> bool:
        try:
            self._socket.send(peer, zmq.SNDMORE)
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        self._socket.send(self._encode(message))
        return True
