"""Typed, length-prefixed messages over a stream socket."""

import socket
import struct
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

Incoming = TypeVar("Incoming")
_LENGTH_BYTES = 4


def set_socket_timeout(sock: socket.socket, seconds: float) -> None:
    """Sets the kernel's send and receive timeouts, and turns Nagle's algorithm off.

    Unlike Python's timeout, this leaves the socket blocking, so one call moves a whole message.
    """
    sock.settimeout(None)
    whole_seconds, microseconds = divmod(int(seconds * 1e6), 10**6)
    timeval = struct.pack("ll", whole_seconds, microseconds)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeval)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, timeval)
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def split_address(address: str) -> tuple[str, int]:
    """The host and port of `HOST:PORT` or `[IPV6]:PORT`."""
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


class Channel(Generic[Incoming]):
    """One end of a connection that carries msgspec messages. Its closing shows a peer's death.

    Nothing is buffered, so a socket that is not readable holds no message.
    """

    def __init__(
        self, sock: socket.socket, decoder: msgspec.msgpack.Decoder[Incoming], limit: int = 2**32
    ) -> None:
        """An incoming message of more than `limit` bytes counts as a closed connection."""
        self._socket = sock
        self._decoder = decoder
        self._max_message_bytes = limit

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Struct) -> None:
        """Sends a message. A peer that has gone raises nothing here: `receive` reports it."""
        self.send_encoded(msgspec.msgpack.encode(message))

    def send_encoded(self, data: bytes) -> None:
        try:
            self._socket.sendall(len(data).to_bytes(_LENGTH_BYTES) + data)
        except OSError:
            return

    def receive(self) -> Incoming | None:
        """The next message, or None once the peer has closed or the socket has timed out."""
        try:
            size = int.from_bytes(self._socket.recv(_LENGTH_BYTES, socket.MSG_WAITALL))
            if not 0 < size <= self._max_message_bytes:
                return None
            data = self._socket.recv(size, socket.MSG_WAITALL)
        except OSError:
            return None
        if len(data) < size:
            return None
        try:
            return self._decoder.decode(data)
        except (RecursionError, UnicodeDecodeError) as error:
            raise msgspec.DecodeError(str(error)) from None

    def close(self) -> None:
        self._socket.close()
