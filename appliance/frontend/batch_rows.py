"""Runs the batch rows that admin sends, through the application that serves any request."""

import asyncio
import logging
import socket
from contextlib import closing, suppress

from starlette.types import ASGIApp, Message, Scope

from appliance.access.batch_rows import RowReply, RowRequest, read_message, write_message
from appliance.frontend.generation.metering import Meter
from appliance.web.auth import PROXIED
from appliance.web.exchange import exchange_of

log = logging.getLogger(__name__)


class BatchRowServer:
    """The frontend's end of the connections that `appliance.access.batch_rows` describes."""

    def __init__(self, app: ASGIApp, meter: Meter) -> None:
        self._app = app
        self._meter = meter
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self, listener: socket.socket) -> asyncio.AbstractServer:
        return await asyncio.start_unix_server(
            self._accept, sock=listener, backlog=socket.SOMAXCONN
        )

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        task = asyncio.create_task(self._serve(reader, writer))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):  # Admin has died.
            row = await read_message(reader, RowRequest)
            stopped = asyncio.Event()
            disconnect = asyncio.create_task(_until_disconnect(reader, stopped))
            scope = _scope(row)
            body = await self._call(scope, row.body, stopped)
            exchange = exchange_of(scope)
            async with self._meter.row_usage(exchange) as usages:
                if not disconnect.done():
                    headers = exchange.reply_headers | exchange.ignored.headers()
                    reply = RowReply(
                        status=exchange.status,
                        request_id=exchange.id,
                        body=body,
                        usages=usages,
                        headers=headers,
                    )
                    write_message(writer, reply)
                await disconnect

    async def _call(self, scope: Scope, body: bytes, stopped: asyncio.Event) -> bytes:
        """Runs a row, and returns its response's body.

        To the application, a stop looks like a client that has disconnected.
        """
        unread: list[Message] = [{"type": "http.request", "body": body}]
        response = bytearray()

        async def receive() -> Message:
            if unread:
                return unread.pop()
            await stopped.wait()
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            response.extend(message.get("body", b""))

        try:
            await self._app(scope, receive, send)
        except Exception:  # The application has answered with 500, and leaves the log to us.
            log.exception("A batch's row failed")
        return bytes(response)


async def _until_disconnect(reader: asyncio.StreamReader, stopped: asyncio.Event) -> None:
    """Waits for admin to close the connection. That, or any byte before it, stops the row."""
    with suppress(OSError):
        while await reader.read(1):
            stopped.set()
    stopped.set()


def _scope(row: RowRequest) -> Scope:
    return {
        "type": "http",
        "method": "POST",
        "path": row.path,
        "query_string": b"",
        "headers": [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(row.body)),
        ],
        PROXIED: row.key_id,
    }
