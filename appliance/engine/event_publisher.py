"""Publishes KV events and the engine's load on ZMQ, and replays recent events on demand."""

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

_NUMBER_BYTES = 8  # Of a batch's sequence number.
_MAX_REQUEST_BYTES = 1 << 16


class EventPublisher:
    """The sockets for KV-aware routers, and private ones for our own frontends.

    Sends never wait: a consumer that falls behind loses batches, and can ask for them again.
    """

    def __init__(self, config: EventsConfig, replica: int, engine_address: str) -> None:
        self._config = config
        self._replica = replica
        self._topic = config.topic.encode()
        self._context = zmq.Context()
        self._recent: deque[EventBatch] = deque(maxlen=config.buffer_steps)
        self._next_number = 0
        notice_address, replay_address = private_addresses(engine_address)
        self._private_notices = self._open(zmq.PUB, notice_address, binds=True)
        self._public_events = self._open_public(zmq.PUB, config.endpoint, binds=config.bind)
        self._public_loads = self._open_public(zmq.PUB, config.load_endpoint, binds=config.bind)
        public_replay = self._open_public(zmq.ROUTER, config.replay_endpoint, binds=True)
        self._private_replay = self._open(zmq.ROUTER, replay_address, binds=True)
        self.replay_sockets = [self._private_replay, *([public_replay] if public_replay else [])]

    def publish(self, events: list[Event]) -> None:
        batch = EventBatch(time.time(), events, self._replica)
        self._recent.append(batch)
        number = self._next_number.to_bytes(_NUMBER_BYTES)
        self._next_number += 1
        self._private_notices.send(number)
        if self._public_events:
            payload = _encode(batch, as_arrays=self._config.as_arrays)
            self._public_events.send_multipart([self._topic, number, payload])

    def publish_load(self, load: Load, rates: Rates, info: EngineInfo) -> None:
        if not self._public_loads:
            return
        metrics = LoadMetrics(
            request_active_slots=load.running,
            request_total_slots=info.max_running_requests,
            kv_active_blocks=load.kv_tokens_in_use // PAGE_SIZE,
            kv_total_blocks=info.max_total_tokens // PAGE_SIZE,
            num_requests_waiting=load.waiting,
            gpu_cache_usage_perc=load.usage(info),
            gpu_prefix_cache_hit_rate=rates.cache_hit_rate,
            data_parallel_rank=self._replica,
        )
        self._public_loads.send_multipart([self._topic, msgspec.msgpack.encode(metrics)])

    def replay(self) -> None:
        """Answers one request of each socket, so that no consumer holds the loop for long."""
        for socket in self.replay_sockets:
            frames = socket.recv_multipart() if socket.poll(0) else []
            if len(frames) == 3 and len(frames[2]) == _NUMBER_BYTES:
                with suppress(zmq.ZMQError):  # The consumer has left, or reads nothing.
                    self._send_since(socket, peer=frames[0], first=int.from_bytes(frames[2]))

    def _send_since(self, socket: zmq.Socket[bytes], peer: bytes, first: int) -> None:
        as_arrays = self._config.as_arrays and socket is not self._private_replay
        head = [peer, b""] if as_arrays else [peer, b"", self._topic]
        count = min(max(self._next_number - first, 0), len(self._recent))
        batches = list(islice(reversed(self._recent), count))[::-1]
        for number, batch in enumerate(batches, self._next_number - count):
            payload = _encode(batch, as_arrays=as_arrays)
            socket.send_multipart([*head, number.to_bytes(_NUMBER_BYTES), payload], zmq.DONTWAIT)
        socket.send_multipart([*head, END_OF_REPLAY, b""], zmq.DONTWAIT)

    def _open_public(
        self, kind: int, endpoint: str, *, binds: bool | None
    ) -> zmq.Socket[bytes] | None:
        """Opens an endpoint, if it is configured. Each further replica has the next port."""
        if not endpoint:
            return None
        if binds is None:
            binds = "*" in endpoint or "::" in endpoint or endpoint.startswith("ipc://")
        if endpoint.startswith("tcp://"):
            host, _, port = endpoint.rpartition(":")
            endpoint = f"{host}:{int(port) + self._replica}"
        elif self._replica:
            endpoint += f"_dp{self._replica}"
        return self._open(kind, endpoint, binds=binds)

    def _open(self, kind: int, endpoint: str, *, binds: bool) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.sndhwm = self._config.hwm if kind == zmq.PUB else 2 * self._config.buffer_steps + 2
        socket.maxmsgsize = _MAX_REQUEST_BYTES
        socket.ipv6 = "[" in endpoint
        try:
            if binds:
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
        except zmq.ZMQError as error:
            raise StartError(f"cannot use {endpoint} ({error}): check --kv-events-config") from None
        return socket


def _encode(batch: EventBatch, *, as_arrays: bool) -> bytes:
    """Arrays are the form of SGLang 0.5, which lacks each event's last field, `medium`."""
    if not as_arrays:
        return msgspec.msgpack.encode(batch)
    events: list[Any] = [[type(event).__name__, *astuple(event)[:-1]] for event in batch.events]
    return msgspec.msgpack.encode([batch.time, events, batch.dp_rank])
