"""The sockets on which rank 0 gives orders. A rank that loses one must end its process."""

import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from typing import Any

import msgspec

from appliance.protocol.channel import Channel, set_socket_timeout
from appliance.protocol.commands import Ack, RefusedError
from appliance.protocol.workers import Beat, OnLink, Order, Task

_BEAT_SECONDS, _SILENCE_SECONDS = 5, 60  # A machine can vanish without closing a socket.


class Link:
    def __init__(
        self, end: socket.socket, hear: Callable[[Any], None], on_loss: Callable[[], None]
    ) -> None:
        set_socket_timeout(end, _SILENCE_SECONDS)
        self._channel: Channel[OnLink] = Channel(end, msgspec.msgpack.Decoder(OnLink))
        self._lock, self._lost = threading.Lock(), threading.Event()
        threading.Thread(target=self._listen, args=[hear, on_loss], daemon=True).start()
        threading.Thread(target=self._beat, daemon=True).start()

    def send(self, data: bytes) -> None:
        with self._lock:
            self._channel.send_encoded(data)

    def _listen(self, hear: Callable[[Any], None], on_loss: Callable[[], None]) -> None:
        try:
            while message := self._channel.receive():
                if not isinstance(message, Beat):
                    hear(message)
        finally:
            self._lost.set()
            on_loss()

    def _beat(self) -> None:
        while not self._lost.wait(_BEAT_SECONDS):
            self.send(msgspec.msgpack.encode(Beat()))


class Workers:
    """Rank 0's view of the others, for any of its threads. One rank has none."""

    def __init__(
        self,
        ends: Mapping[int, socket.socket] | None = None,
        on_loss: Callable[[int], None] = lambda rank: None,
    ) -> None:
        self.ranks = sorted(ends or ())
        self._ids = count()
        self._waiting: dict[int, Future[Any]] = {}
        self._links = {
            rank: Link(end, self._hear, partial(on_loss, rank))
            for rank, end in (ends or {}).items()
        }

    def __bool__(self) -> bool:
        return bool(self.ranks)

    def tell(self, task: Task, rank: int | None = None) -> None:
        data = msgspec.msgpack.encode(Order(task))
        for one in self.ranks if rank is None else [rank]:
            self._links[one].send(data)

    def start(self, task: Task, rank: int) -> Future[Any]:
        result = self._waiting[number := next(self._ids)] = Future[Any]()
        self._links[rank].send(msgspec.msgpack.encode(Order(task, number)))
        return result

    def start_all(self, task: Task) -> list[Future[Any]]:
        return [self.start(task, rank) for rank in self.ranks]

    def ask(self, task: Task) -> list[Any]:
        return answers(self.start_all(task))

    def _hear(self, ack: Ack) -> None:
        result = self._waiting.pop(ack.id)
        if ack.refusal:
            result.set_exception(RefusedError(*ack.refusal))
        else:
            result.set_result(ack.value)


def answers(results: list[Future[Any]]) -> list[Any]:
    """Raises the first refusal, once all ranks have answered."""
    wait(results)
    return [result.result() for result in results]
