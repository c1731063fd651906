"""The line between the supervisor and a child. Its closing tells each that the other is gone."""

import socket
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from appliance.config.admin import AdminConfig
from appliance.config.engine import EngineConfig
from appliance.config.front import FrontConfig
from appliance.config.places import Places
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.roster import Roster


class StartEngine(Struct, tag=True):
    config: EngineConfig
    address: str
    telemetry: TelemetryConfig


class StartFront(Struct, tag=True):
    config: FrontConfig
    places: Places
    listener: int  # An inherited, listening socket.
    telemetry: TelemetryConfig


class StartAdmin(Struct, tag=True):
    config: AdminConfig
    places: Places
    listener: int
    telemetry: TelemetryConfig


class Drain(Struct, tag=True):
    seconds: float


class Ready(Struct, tag=True):
    phases: dict[str, float] = {}


class Hung(Struct, tag=True):
    engine_address: str


class Failed(Struct, tag=True):
    message: str


Start = StartEngine | StartFront | StartAdmin
ToChild = Start | Roster | Drain
ToSupervisor = Ready | Hung | Failed
Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """Unbuffered, so that a socket that is not readable holds no message."""

    def __init__(self, end: socket.socket, decoder: msgspec.msgpack.Decoder[Incoming]) -> None:
        self._socket = end
        self._decoder = decoder

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: ToChild | ToSupervisor) -> None:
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
