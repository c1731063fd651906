"""Cuts off a client that trickles its request, or that does not read its reply."""

import asyncio
import fcntl
import termios
from array import array
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LEAST_BYTES = 16 << 10  # In each period, while we wait for the client.
_HEAD_BYTES = 64 << 10


def impatient_protocol(seconds: float) -> type[HttpToolsProtocol]:
    """It looks once in each period, so a client has between one and two."""

    class Impatient(HttpToolsProtocol):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            self._received = 0
            self._head_bytes: int | None = 0  # None once the head is whole.
            self._is_receiving = True
            # At the last look, if we have waited for the client ever since:
            self._had_received: int | None = None
            self._had_unsent: int | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._timer = self.loop.call_later(seconds, self._look)

        def connection_lost(self, exc: Exception | None) -> None:
            self._timer.cancel()
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            self._received += len(data)
            self._is_receiving = True  # Blank lines begin no message, yet end the keep-alive.
            if self._head_bytes is not None:
                self._head_bytes += len(data)
            super().data_received(data)
            if (self._head_bytes or 0) > _HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The head is larger than {_HEAD_BYTES:,} bytes.")

        def on_message_begin(self) -> None:
            self._is_receiving = True
            super().on_message_begin()

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._is_receiving, self._had_received, self._head_bytes = False, None, 0
            super().on_message_complete()

        def resume_writing(self) -> None:
            self._had_unsent = None
            super().resume_writing()

        def _look(self) -> None:
            unsent, received = _unsent(self.transport), self._received
            # A request that is being served may be followed by stray bytes.
            is_served = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
            awaits_bytes = self._is_receiving and not (self.flow.read_paused or is_served)
            awaits_room = self.flow.write_paused or self.transport.is_closing()
            got = _LEAST_BYTES if self._had_received is None else received - self._had_received
            sent = _LEAST_BYTES if self._had_unsent is None else self._had_unsent - unsent
            if (awaits_bytes and got < _LEAST_BYTES) or (awaits_room and sent < _LEAST_BYTES):
                self.transport.abort()
                return
            self._had_received = received if awaits_bytes else None
            self._had_unsent = unsent if awaits_room else None
            self._timer = self.loop.call_later(seconds, self._look)

    return Impatient


def _unsent(transport: asyncio.Transport) -> int:
    """With the kernel's buffer, of which megabytes may drain before ours moves."""
    queued = array("i", [0])
    with suppress(OSError, ValueError):
        fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, queued)
    return transport.get_write_buffer_size() + queued[0]
