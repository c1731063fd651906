"""Sends each frontend its outputs, with the engine's load and heartbeats."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from appliance.engine.engine import Engine
from appliance.engine.event_publisher import EventPublisher
from appliance.engine.frontend_socket import FrontendSocket, Peer
from appliance.protocol.messages import HEARTBEAT_SECONDS, Rates, Report
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.request import Request
from appliance.protocol.weights import State
from appliance.scheduler.outputs import OutputsByFrontend


@dataclass(slots=True)
class _Frontend:
    """A frontend that has introduced itself."""

    peer: Peer
    last_request_id: int = -1


class Reporter:
    """Writes the engine's reports, and notices frontends that have died.

    Heartbeats come from the engine's loop itself, so that they prove progress and not only life.
    """

    def __init__(
        self,
        engine: Engine,
        socket: FrontendSocket,
        *,
        events: EventPublisher | None,
        state: Callable[[], State],
        num_compiling: Callable[[], int],
    ) -> None:
        self._engine = engine
        self._socket = socket
        self._events = events
        self._state = state
        self._num_compiling = num_compiling
        self._frontends: dict[int, _Frontend] = {}
        self._dead_frontends: list[int] = []
        self._next_heartbeat = 0.0
        self._sent_info = engine.info

    def add_frontend(self, number: int, peer: Peer) -> None:
        """Adds a frontend, and tells it the engine's state and sizes."""
        self._frontends.setdefault(number, _Frontend(peer)).peer = peer
        self._send({}, with_heartbeat=True)
        self._socket.send(peer, self._engine.info)

    def accepts(self, request: Request) -> bool:
        """Whether the request's frontend is alive. Later reports then count the request as seen."""
        frontend = self._frontends.get(request.frontend)
        if frontend:
            frontend.last_request_id = max(request.id, frontend.last_request_id)
        return frontend is not None

    def take_dead_frontends(self) -> list[int]:
        dead, self._dead_frontends = self._dead_frontends, []
        return dead

    def report(self, *, with_heartbeat: bool = False) -> None:
        """Sends the outputs since the last call. A heartbeat goes with them anyway if it is due."""
        engine = self._engine
        if self._events:  # They go out before the replies that they belong to.
            events = engine.kv_events.drain() if engine.kv_events else []  # An encoder has none.
            if events:
                self._events.publish(events)
            self._events.replay()
        outputs = engine.scheduler.outputs.take()
        if engine.bootstrap_server is not None:
            outputs = engine.bootstrap_server.filter_outputs(outputs)
        self._send(outputs, with_heartbeat=with_heartbeat)

    def heartbeat(self) -> None:
        """Sends a heartbeat if one is due. It may be called in the middle of a step."""
        self._send({}, with_heartbeat=False)

    def _send(self, outputs: OutputsByFrontend, *, with_heartbeat: bool) -> None:
        engine = self._engine
        rates = state = None
        now = time.monotonic()
        if with_heartbeat or now >= self._next_heartbeat:
            self._next_heartbeat = now + HEARTBEAT_SECONDS
            rates = self._rates()
            state = self._state()
            if engine.info is not self._sent_info:  # The pools were resized.
                self._sent_info = engine.info
                for frontend in self._frontends.values():
                    self._socket.send(frontend.peer, engine.info)
            if self._events:
                self._events.publish_load(engine.scheduler.load(), rates, engine.info)
        for number, frontend in list(self._frontends.items()):
            if not (rates or number in outputs):
                continue
            report = Report(
                outputs=outputs.get(number, []),
                load=engine.scheduler.load(),
                planned_at=engine.loop.planned_at,
                rates=rates,
                state=state,
                seen=frontend.last_request_id,
            )
            if not self._socket.send(frontend.peer, report):
                del self._frontends[number]
                self._dead_frontends.append(number)

    def _rates(self) -> Rates:
        engine = self._engine
        offloader = engine.offloader
        transfers = engine.kv_receiver or engine.bootstrap_server
        awaiting_partner, transferring = transfers.queue_lengths() if transfers else (0, 0)
        return replace(
            engine.monitor.rates(),
            waiting_tokens=engine.scheduler.num_waiting_tokens(),
            compiling=self._num_compiling(),
            grammar_bytes=engine.grammars.bytes,
            host_tokens=len(offloader.store.table) * PAGE_SIZE if offloader else 0,
            disk_bytes=offloader.disk.num_bytes if offloader and offloader.disk else 0,
            awaiting_partner=awaiting_partner,
            transferring=transferring,
            balance=engine.expert_balancer.balance if engine.expert_balancer else (),
        )
