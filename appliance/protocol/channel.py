"""Typed messages over a stream socket. Its closing tells each end that the other is gone."""

import socket
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Unbuffered, so that a socket that is not readable holds no message."""

    def __init__(self, end: socket.socket, decoder: msgspec.msgpack.Decoder[Incoming]) -> None:
        self._socket = end
        self._decoder = decoder

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Struct) -> None:
        """A peer that has gone is noticed by `receive`."""
        data = msgspec.msgpack.encode(message)
        try:
            self._socket.sendall(len(data).to_bytes(4) + data)
        except ConnectionError:
            return

    def receive(self) -> Incoming | None:
        """None once the other end has closed."""
        try:
            size = int.from_bytes(self._socket.recv(4, socket.MSG_WAITALL))
            data = self._socket.recv(size, socket.MSG_WAITALL) if size else b""
        except ConnectionError:
            return None
        return self._decoder.decode(data) if size and len(data) == size else None

    def close(self) -> None:
        self._socket.close()
