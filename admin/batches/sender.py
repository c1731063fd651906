"""Sends a batch's rows to the frontend, and keeps their results until they are stored."""

import asyncio
from contextlib import ExitStack, suppress
from pathlib import Path

from admin.batches.models import BatchRow, LineRow
from admin.batches.results import Result, answered, stopped, unanswered
from admin.batches.retries import RETRY_SECONDS, retry_until_stored
from admin.batches.service import FIRST_POSITION, Batches
from appliance.access.batch_rows import STOP, RowReply, RowRequest, read_message, write_message

_MAX_UNSTORED = 1024
_STOP_SECONDS = 10  # For rows that are stopped to report their usage.
_MAX_CRASHES = 8  # With a line in flight. It may be what brings the engine down.


class RowSender:
    """One run over the rows of a batch that have no result yet."""

    def __init__(
        self, batches: Batches, batch: BatchRow, socket: Path, slots: asyncio.Semaphore
    ) -> None:
        self.results: list[Result] = []  # Those that are not stored yet.
        self._batches = batches
        self._batch = batch
        self._socket = socket
        self._slots = slots
        self._tasks: set[asyncio.Task[None]] = set()
        self._running: set[asyncio.StreamWriter] = set()
        self._answered: dict[int, ExitStack] = {}  # By line. Each closes the row's connection.
        self._final_status = ""

    async def run(self) -> None:
        """Sends the rows in order, each when a slot is free, and waits for them all."""
        async with asyncio.TaskGroup() as tasks:
            last = FIRST_POSITION
            while page := await retry_until_stored(self._batches.pending_lines, self._batch, last):
                last = page[-1]
                for position in page:
                    while len(self.results) > _MAX_UNSTORED:  # noqa: ASYNC110 (the database is down)
                        await asyncio.sleep(RETRY_SECONDS)
                    await self._slots.acquire()
                    if self._final_status:
                        self._slots.release()
                        return
                    task = tasks.create_task(self._send(position.line))
                    self._tasks.add(task)
                    task.add_done_callback(self._on_row_done)

    async def stop(self, final_status: str) -> None:
        """Ends the rows that run and sends no more, since the batch is cancelled or expired."""
        self._final_status = final_status
        for writer in self._running:
            if not writer.is_closing():
                writer.write(STOP)
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_STOP_SECONDS)

    def release(self, count: int) -> None:
        """Drops the first `count` results, and so frees what their rows have reserved."""
        for result in self.results[:count]:
            if connection := self._answered.pop(result.line, None):
                connection.close()
        del self.results[:count]

    def _on_row_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._slots.release()

    async def _send(self, line: int) -> None:
        """Runs one row, and waits out a restart, a full queue, or a budget that is reserved."""
        row = await retry_until_stored(self._batches.pending_row, self._batch, line)
        num_crashes = 0
        while row and not self._final_status:
            with ExitStack() as connection, suppress(OSError, EOFError):
                reply = await self._exchange(row, connection)
                if result := self._result(row, reply):
                    self._answered[line] = connection.pop_all()
                    self.results.append(result)
                    return
                if not reply.body or b"during this request" in reply.body:
                    num_crashes += 1
            if num_crashes >= _MAX_CRASHES:
                message = "the server failed at each try"
                self.results.append(unanswered(line, row.custom_id, "server_error", message))
                return
            await asyncio.sleep(RETRY_SECONDS)

    async def _exchange(self, row: LineRow, connection: ExitStack) -> RowReply:
        """Sends a row and reads its reply, on a new connection that `connection` closes."""
        reader, writer = await asyncio.open_unix_connection(str(self._socket))
        connection.callback(writer.close)
        write_message(writer, RowRequest(self._batch.key_id, self._batch.endpoint, row.data))
        if self._final_status:  # It was stopped while it connected.
            writer.write(STOP)
        self._running.add(writer)
        try:
            return await read_message(reader, RowReply)
        finally:
            self._running.discard(writer)

    def _result(self, row: LineRow, reply: RowReply) -> Result | None:
        """The result that a reply means, or None if the row should be tried again."""
        if not reply.body or reply.status == 499:  # The latter was stopped before its preparation.
            return stopped(row, self._final_status, reply) if self._final_status else None
        is_budget_reserved = reply.status == 429 and b"insufficient_quota" not in reply.body
        if reply.status == 503 or is_budget_reserved:
            return None
        return answered(row, reply)
