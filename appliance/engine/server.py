"""The engine's socket: requests in, one report for each front out."""

import time
from typing import NoReturn

import msgspec
import zmq

from appliance.engine.loop import Engine
from appliance.protocol.commands import (
    Ack,
    Action,
    Command,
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
from appliance.protocol.request import Request
from appliance.telemetry.logs import set_log_level

_POLL_SECONDS = 0.001  # While all wait for other threads, which need the interpreter's lock.


class EngineServer:
    def __init__(self, engine: Engine, address: str) -> None:
        self._engine = engine
        self._socket = zmq.Context().socket(zmq.ROUTER)
        self._socket.setsockopt(zmq.SNDHWM, 0)  # A ROUTER drops what passes its mark.
        self._socket.setsockopt(zmq.ROUTER_MANDATORY, 1)  # So that we learn of a front's death.
        self._socket.bind(address)
        self._decode = msgspec.msgpack.Decoder(ToEngine).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._fronts: dict[int, bytes] = {}
        self._dead_fronts: list[int] = []
        self._next_beat = 0.0

    def run(self) -> NoReturn:
        scheduler = self._engine.scheduler
        is_busy = False
        while True:
            at_rest = scheduler.idle and not scheduler.adapters.is_loading
            self._receive(0 if is_busy else HEARTBEAT_SECONDS if at_rest else _POLL_SECONDS)
            while self._dead_fronts:
                scheduler.abort_front(self._dead_fronts.pop())
            is_busy = self._engine.step(self._pulse) and not scheduler.idle
            self._report(scheduler.take_outputs(), always=scheduler.idle)

    def _receive(self, timeout: float) -> None:
        scheduler = self._engine.scheduler
        while self._socket.poll(int(timeout * 1000)):
            timeout = 0
            peer, data = self._socket.recv_multipart()
            match self._decode(data):
                case Request() as request if request.front in self._fronts:
                    scheduler.add(request)
                case Abort(ids):
                    scheduler.abort_all(ids)
                case Hello(front):
                    self._fronts[front] = peer
                    self._send(peer, self._engine.info)
                case Command(command_id, action):
                    self._send(peer, Ack(command_id, self._apply(action)))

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

    def _pulse(self) -> None:
        self._report({}, always=False)

    def _report(self, outputs: dict[int, list[Output]], always: bool) -> None:
        """Heartbeats come from the loop itself, so that they prove progress and not only life."""
        engine, rates = self._engine, None
        if (now := time.monotonic()) >= self._next_beat or always:
            self._next_beat = now + HEARTBEAT_SECONDS
            rates = engine.monitor.rates() if engine.monitor else Rates()
        for front, peer in list(self._fronts.items()):
            if rates or front in outputs:
                report = Report(
                    outputs.get(front, []), engine.scheduler.load(), engine.planned_at, rates
                )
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
