"""Publishes the cache's events and the load on ZMQ, and repeats recent events on demand."""

import time
from collections import deque
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
import zmq
from msgspec.structs import astuple

from appliance.config.errors import StartError
from appliance.config.kv_sharing import EventsConfig
from appliance.protocol.kv_event_stream import (
    END_OF_REPLAY,
    EventBatch,
    LoadMetrics,
    private_addresses,
)
from appliance.protocol.kv_events import Event
from appliance.protocol.messages import EngineInfo, Load, Rates
from appliance.protocol.plan import PAGE_SIZE


class EventPublisher:
    """Sends never wait: a consumer that falls behind loses batches, and can ask for them again."""

    def __init__(self, config: EventsConfig, replica: int, engine_address: str) -> None:
        self._config = config
        self._replica = replica
        self._context = zmq.Context()
        self._recent: deque[EventBatch] = deque(maxlen=config.buffer_steps)
        self._next = 0
        news, replay = private_addresses(engine_address)
        self._private = self._open(zmq.PUB, news, True)
        self._public = self._own(zmq.PUB, config.endpoint, config.bind)
        self._loads = self._own(zmq.PUB, config.load_endpoint, config.bind)
        public_replay = self._own(zmq.ROUTER, config.replay_endpoint, True)
        self.replays = [self._open(zmq.ROUTER, replay, True), *filter(None, [public_replay])]

    def publish(self, events: list[Event]) -> None:
        self._recent.append(batch := EventBatch(time.time(), events, self._replica))
        number, self._next = self._next.to_bytes(8), self._next + 1
        self._private.send(number)
        if self._public:
            payload = _encode(batch, self._config.as_arrays)
            self._public.send_multipart([self._config.topic.encode(), number, payload])

    def publish_load(self, load: Load, rates: Rates, info: EngineInfo) -> None:
        if self._loads:
            figures = LoadMetrics(
                load.running,
                info.max_running_requests,
                load.kv_tokens_in_use // PAGE_SIZE,
                info.max_total_tokens // PAGE_SIZE,
                load.waiting,
                load.usage(info),
                rates.cache_hit_rate,
                self._replica,
            )
            self._loads.send_multipart(
                [self._config.topic.encode(), msgspec.msgpack.encode(figures)]
            )

    def replay(self) -> None:
        """One request of each socket, so that no consumer holds the loop for long."""
        for socket in self.replays:
            frames = socket.recv_multipart() if socket.poll(0) else []
            if len(frames) != 3 or len(frames[2]) != 8:
                continue
            as_arrays = self._config.as_arrays and socket is not self.replays[0]
            head = [frames[0], b"", *([] if as_arrays else [self._config.topic.encode()])]
            count = min(max(self._next - int.from_bytes(frames[2]), 0), len(self._recent))
            batches = [*islice(reversed(self._recent), count)][::-1]
            with suppress(zmq.ZMQError):  # It has left, or reads nothing.
                for number, batch in enumerate(batches, self._next - count):
                    socket.send_multipart(
                        [*head, number.to_bytes(8), _encode(batch, as_arrays)], zmq.DONTWAIT
                    )
                socket.send_multipart([*head, END_OF_REPLAY, b""], zmq.DONTWAIT)

    def _own(self, kind: int, endpoint: str, binds: bool | None) -> zmq.Socket[bytes] | None:
        """Each further replica takes the next port."""
        if not endpoint:
            return None
        if binds is None:
            binds = "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")
        if endpoint.startswith("tcp://"):
            host, _, port = endpoint.rpartition(":")
            endpoint = f"{host}:{int(port) + self._replica}"
        elif self._replica:
            endpoint += f"_dp{self._replica}"
        return self._open(kind, endpoint, binds)

    def _open(self, kind: int, endpoint: str, binds: bool) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = self._config.hwm if kind == zmq.PUB else 2 * self._config.buffer_steps + 2
        socket.maxmsgsize, socket.ipv6 = 1 << 16, "[" in endpoint
        try:
            socket.bind(endpoint) if binds else socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise StartError(f"cannot use {endpoint} ({error}): check --kv-events-config") from None
        return socket


def _encode(batch: EventBatch, as_arrays: bool) -> bytes:
    """Arrays are the form of SGLang 0.5, which has no medium."""
    if not as_arrays:
        return msgspec.msgpack.encode(batch)
    events: list[Any] = [[type(event).__name__, *astuple(event)[:-1]] for event in batch.events]
    return msgspec.msgpack.encode([batch.time, events, batch.dp_rank])
