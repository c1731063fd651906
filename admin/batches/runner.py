"""Runs the batches that are ours, by sending each line to the front as its key would."""

import asyncio
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import aiohttp
import sqlalchemy as sa

from admin.batches.claims import Claims
from admin.batches.lines import Result, answered, unanswered
from admin.batches.models import BatchRow, LineRow
from admin.batches.service import Batches
from admin.db import cause
from appliance.protocol.client import EngineClient
from appliance.web.errors import ApiError
from appliance.web.exchange import ID_HEADER
from appliance.web.gate import RELAY_HEADER

T = TypeVar("T")
log = logging.getLogger(__name__)
_SAVE_SECONDS = 0.25
_RETRY_SECONDS = 1
_ORPHAN_SECONDS = 600
_MAX_UNSAVED = 1024
_MAX_CRASHES = 8  # With a line in flight. It may be what brings the engine down.


class BatchRunner:
    def __init__(
        self, batches: Batches, claims: Claims, engine: EngineClient, socket: Path
    ) -> None:
        self._batches = batches
        self._claims = claims
        self._engine = engine
        self._socket = socket
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._seats: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._validating = asyncio.Lock()

    async def reconcile(self) -> None:
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        unfinished = await asyncio.to_thread(self._batches.unfinished)
        ours = await asyncio.to_thread(self._claims.take, unfinished)
        for batch in unfinished:
            if batch.id in self._tasks:
                continue
            if batch.id in ours:
                self._tasks[batch.id] = asyncio.create_task(self._advance(batch))
            elif time.time() > batch.reached.get("cancelling", batch.expires_at) + _ORPHAN_SECONDS:
                await asyncio.to_thread(self._batches.conclude, batch)  # No appliance has ended it.

    async def _advance(self, batch: BatchRow) -> None:
        """By one state or more. `reconcile` starts it again for what is left."""
        batches = self._batches
        try:
            batch = await _patiently(batches.get, batch.tenant, batch.id)
            if not self._is_ours(batch):
                return
            if batch.status in ("validating", "cancelling") and not batch.counts:
                async with self._validating:
                    await _patiently(batches.validate, batch)
                batch = await _patiently(batches.get, batch.tenant, batch.id)
            if batch.status == "in_progress" and self._is_ours(batch) and self._engine.info:
                batch = await self._run(batch, self._engine.info.max_running_requests)
            if batch.status in ("in_progress", "finalizing", "cancelling") and self._is_ours(batch):
                await _patiently(batches.conclude, batch)
        except ApiError:  # A restore has removed it, or another appliance has taken it.
            return

    def _is_ours(self, batch: BatchRow) -> bool:
        return batch.runner == self._claims.start_id

    async def _run(self, batch: BatchRow, seats: int) -> BatchRow:
        results: list[Result] = []
        sending = asyncio.create_task(self._send_all(batch, seats, results))
        try:
            while (
                not sending.done()
                and batch.status == "in_progress"
                and self._is_ours(batch)
                and time.time() < batch.expires_at
            ):
                await asyncio.wait([sending], timeout=_SAVE_SECONDS)
                count = len(results)
                batch = await _patiently(self._batches.record, batch, results[:count])
                del results[:count]
        finally:
            sending.cancel()
        await asyncio.wait([sending])
        if not sending.cancelled():
            sending.result()
        return await _patiently(self._batches.record, batch, results)

    async def _send_all(self, batch: BatchRow, size: int, results: list[Result]) -> None:
        seats = self._seats.setdefault(batch.tenant, asyncio.Semaphore(size))

        async def send(line: int) -> None:
            if row := await _patiently(self._batches.request, batch, line):
                results.append(await self._answer(http, batch, row))

        async with (
            aiohttp.ClientSession(
                connector=aiohttp.UnixConnector(str(self._socket), limit=0),
                headers={RELAY_HEADER: batch.key_id, "Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(),
            ) as http,
            asyncio.TaskGroup() as tasks,
        ):
            place = "", 0
            while places := await _patiently(self._batches.waiting, batch, place):
                for place in places:
                    while len(results) > _MAX_UNSAVED:  # noqa: ASYNC110 (the database is down)
                        await asyncio.sleep(_SAVE_SECONDS)
                    await seats.acquire()
                    tasks.create_task(send(place[1])).add_done_callback(lambda _: seats.release())

    async def _answer(self, http: aiohttp.ClientSession, batch: BatchRow, row: LineRow) -> Result:
        """It waits out a restart, a full queue, and a budget that running requests hold."""
        crashes = 0
        while crashes < _MAX_CRASHES:
            try:
                async with http.post(f"http://front{batch.endpoint}", data=row.data) as reply:
                    body, status = await reply.read(), reply.status
            except aiohttp.ClientError:
                pass
            else:
                is_passing = status == 503 or (status == 429 and b"insufficient_quota" not in body)
                if not is_passing and reply.content_type == "application/json":
                    return answered(row.line, row.custom_id, status, reply.headers[ID_HEADER], body)
                crashes += not is_passing or b"during this request" in body
            await asyncio.sleep(_RETRY_SECONDS)
        return unanswered(row.line, row.custom_id, "server_error", "the server failed at each try")


async def _patiently(work: Callable[..., T], *args: object) -> T:
    """Waits for the database to come back, or for room on the disk."""
    has_warned = False
    while True:
        try:
            return await asyncio.to_thread(work, *args)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            if not has_warned:
                log.error("A batch waits until it can be stored: %s", cause(error))
            has_warned = True
            await asyncio.sleep(_RETRY_SECONDS)
