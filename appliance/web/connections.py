"""Drops a client that trickles its request, or that does not read its reply."""

import asyncio
import fcntl
import termios
from array import array
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MIN_BYTES_PER_PERIOD = 16 << 10  # Either way, while we wait for the client.
_MAX_HEAD_BYTES = 64 << 10  # Of the request line and the headers.


def slow_client_protocol(seconds: float) -> type[HttpToolsProtocol]:
    """The protocol class for uvicorn, which checks each client once in every `seconds`.

    So a client that stalls is dropped after between one and two such periods.
    """

    class Protocol(_SlowClientProtocol):
        """The protocol with its period bound, since uvicorn passes only its own arguments."""

        period_seconds = seconds

    return Protocol


class _SlowClientProtocol(HttpToolsProtocol):
    """An HTTP connection that is aborted once its client keeps it waiting for a whole period."""

    period_seconds: float

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._num_received = 0
        self._head_bytes: int | None = 0  # None once the head is complete.
        self._is_receiving = True
        # The byte counts at the last check, if we have waited for the client ever since.
        self._last_num_received: int | None = None
        self._last_num_unsent: int | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._num_received += len(data)
        self._is_receiving = True  # Blank lines begin no message, yet end the keep-alive.
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The head is larger than {_MAX_HEAD_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._is_receiving = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_receiving = False
        self._last_num_received = None
        self._head_bytes = 0
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._last_num_unsent = None
        super().resume_writing()

    def _schedule_check(self) -> None:
        self._timer = self.loop.call_later(self.period_seconds, self._check_progress)

    def _check_progress(self) -> None:
        num_unsent = _num_unsent_bytes(self.transport)
        # A request that is being served may be followed by stray bytes.
        is_served = self.cycle and not (self.cycle.more_body or self.cycle.response_complete)
        waits_to_read = self._is_receiving and not (self.flow.read_paused or is_served)
        waits_to_write = self.flow.write_paused or self.transport.is_closing()
        sends_slowly = (
            waits_to_read
            and self._last_num_received is not None
            and self._num_received - self._last_num_received < _MIN_BYTES_PER_PERIOD
        )
        reads_slowly = (
            waits_to_write
            and self._last_num_unsent is not None
            and self._last_num_unsent - num_unsent < _MIN_BYTES_PER_PERIOD
        )
        if sends_slowly or reads_slowly:
            self.transport.abort()
            return
        self._last_num_received = self._num_received if waits_to_read else None
        self._last_num_unsent = num_unsent if waits_to_write else None
        self._schedule_check()


def _num_unsent_bytes(transport: asyncio.Transport) -> int:
    """The bytes in our buffer and the kernel's, from which megabytes may drain before ours do."""
    queued = array("i", [0])
    with suppress(OSError, ValueError):
        fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, queued)
    return transport.get_write_buffer_size() + queued[0]
