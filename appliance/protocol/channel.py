"""Typed messages over a stream socket. Its closing tells each end that the other is gone."""

import socket
import struct
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

Incoming = TypeVar("Incoming")


def set_socket_timeout(end: socket.socket, seconds: float) -> None:
    """Unlike Python's timeout, this leaves the socket blocking: one call moves a whole message."""
    end.setblocking(True)
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        end.setsockopt(
            socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
        )
    if end.family != socket.AF_UNIX:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Channel(Generic[Incoming]):
    """Unbuffered, so that a socket that is not readable holds no message."""

    def __init__(
        self, end: socket.socket, decoder: msgspec.msgpack.Decoder[Incoming], limit: int = 2**32
    ) -> None:
        """A message of more than `limit` bytes counts as the end."""
        self._socket = end
        self._decoder = decoder
        self._limit = limit

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Struct) -> None:
        """A peer that has gone is noticed by `receive`."""
        self.send_encoded(msgspec.msgpack.encode(message))

    def send_encoded(self, data: bytes) -> None:
        try:
            self._socket.sendall(len(data).to_bytes(4) + data)
        except OSError:
            return

    def receive(self) -> Incoming | None:
        """None once the other end has closed, or has been silent for the socket's patience."""
        try:
            size = int.from_bytes(self._socket.recv(4, socket.MSG_WAITALL))
            data = self._socket.recv(size, socket.MSG_WAITALL) if 0 < size <= self._limit else b""
        except OSError:
            return None
        try:
            return self._decoder.decode(data) if size and len(data) == size else None
        except (RecursionError, UnicodeDecodeError) as error:
            raise msgspec.DecodeError(str(error)) from None

    def close(self) -> None:
        self._socket.close()
