"""The sockets on which rank 0, the driver, sends tasks to the worker ranks.

A socket also tells of a rank's death, which a collective may not. A rank that loses one must end
its process.
"""

import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any

import msgspec
from msgspec.msgpack import encode

from appliance.protocol.channel import Channel, set_socket_timeout
from appliance.protocol.commands import Ack, RefusedError
from appliance.protocol.workers import LinkHeartbeat, LinkMessage, Task, TaskMessage

# A machine can vanish without closing its sockets, so a long silence counts as a death.
_HEARTBEAT_SECONDS = 5
_SILENCE_SECONDS = 60


class _Link:
    """One end of a socket between two ranks, with a thread that receives and one for heartbeats."""

    def __init__(
        self, sock: socket.socket, on_message: Callable[[Any], None], on_loss: Callable[[], None]
    ) -> None:
        set_socket_timeout(sock, _SILENCE_SECONDS)
        self._channel: Channel[LinkMessage] = Channel(sock, msgspec.msgpack.Decoder(LinkMessage))
        self._on_message = on_message
        self._on_loss = on_loss
        self._send_lock = threading.Lock()  # The bytes of two threads' messages must not mix.
        self._lost = threading.Event()
        threading.Thread(target=self._receive_all, daemon=True).start()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def send(self, encoded: bytes) -> None:
        with self._send_lock:
            self._channel.send_encoded(encoded)

    def _receive_all(self) -> None:
        try:
            while message := self._channel.receive():
                if not isinstance(message, LinkHeartbeat):
                    self._on_message(message)
        finally:
            self._lost.set()
            self._on_loss()

    def _send_heartbeats(self) -> None:
        while not self._lost.wait(_HEARTBEAT_SECONDS):
            self.send(encode(LinkHeartbeat()))


class Workers:
    """Rank 0's links to the worker ranks, for any of its threads. A single rank has none."""

    def __init__(
        self,
        sockets: Mapping[int, socket.socket] | None = None,
        on_loss: Callable[[int], None] = lambda rank: None,
    ) -> None:
        sockets = sockets or {}
        self.ranks = sorted(sockets)
        self._task_ids = count()
        self._pending: dict[int, Future[Any]] = {}
        self._links = {
            rank: _Link(sock, self._on_ack, partial(on_loss, rank))
            for rank, sock in sockets.items()
        }

    def __bool__(self) -> bool:
        return bool(self.ranks)

    def send(self, task: Task, rank: int | None = None) -> None:
        """Sends a task that needs no acknowledgement, to one rank or to all."""
        encoded = encode(TaskMessage(task))
        for receiver in self.ranks if rank is None else [rank]:
            self._links[receiver].send(encoded)

    def submit(self, task: Task, rank: int) -> Future[Any]:
        """Sends a task to one rank. The future gets its result, or a `RefusedError`."""
        task_id = next(self._task_ids)
        result: Future[Any] = Future()
        self._pending[task_id] = result
        self._links[rank].send(encode(TaskMessage(task, task_id)))
        return result

    def submit_all(self, task: Task) -> list[Future[Any]]:
        return [self.submit(task, rank) for rank in self.ranks]

    def call_all(self, task: Task) -> list[Any]:
        """Runs a task on all worker ranks, and returns their results in the order of the ranks."""
        return wait_for_all(self.submit_all(task))

    def _on_ack(self, ack: Ack) -> None:
        result = self._pending.pop(ack.id)
        if ack.refusal:
            result.set_exception(RefusedError(*ack.refusal))
        else:
            result.set_result(ack.value)


class DriverLink:
    """A worker rank's link to rank 0.

    It listens from the rendezvous on, and so notices rank 0's death while the model loads.
    """

    def __init__(self, sock: socket.socket, rank: int, on_loss: Callable[[], None]) -> None:
        self._rank = rank
        self._tasks: SimpleQueue[TaskMessage] = SimpleQueue()
        self._link = _Link(sock, self._tasks.put, on_loss)

    def next_task(self) -> TaskMessage:
        return self._tasks.get()

    def acknowledge(self, task_id: int | None, value: object) -> None:
        """Sends a task's result, if rank 0 has asked for it."""
        if task_id is not None:
            self._link.send(encode(Ack(task_id, value)))

    def refuse(self, task_id: int | None, error: RefusedError) -> None:
        if task_id is not None:
            refusal = f"rank {self._rank}: {error}", error.kind
            self._link.send(encode(Ack(task_id, refusal=refusal)))


def wait_for_all(results: list[Future[Any]]) -> list[Any]:
    """The results of submitted tasks. A refusal is raised only once all ranks have answered."""
    wait(results)
    return [result.result() for result in results]
