"""Responses that go on without their caller."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.json import encode
from starlette.types import Message, Scope

from appliance.frontend.api.responses.events import ResponseEvents
from appliance.frontend.api.responses.records import ResponseRecord
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import ApiError
from appliance.web.peers import Peers

_SAVE_SECONDS = 5  # It shows that the run lives, and learns of a cancel from another appliance.
_KEPT_BYTES = 64 << 20  # Of the events of runs that have ended.


class BackgroundRun:
    """It plays the client of its own stream, and keeps the events for any real one."""

    def __init__(self, events: ResponseEvents, record: ResponseRecord) -> None:
        self.size = 0
        self.tenant = record.tenant
        self.task: asyncio.Task[None] | None = None
        self._events = events
        self._record = record
        self._frames: list[bytes] = []  # By sequence number.
        self._news, self._cancelled = asyncio.Event(), asyncio.Event()
        self._storing: asyncio.Task[None] | None = None
        self._is_over = False

    async def start(self, stream: GenerationResponse, scope: Scope) -> None:
        """Raises what a plain request would have been refused with."""
        await self._record.start(self._events.response("queued"))
        news, self.task = self._news, asyncio.create_task(self._run(stream, scope))
        await news.wait()
        if not self._frames:
            with suppress(ApiError):
                await self._record.delete()
            await self.task

    async def cancel(self) -> None:
        self._cancelled.set()
        if self.task:
            await asyncio.wait([self.task])

    async def save_last(self, response: dict[str, Any]) -> bool:
        """Returns once it is safe. The first call decides what is stored."""
        if self._storing is None:
            self._storing = asyncio.create_task(self._store_patiently(response))
        await asyncio.shield(self._storing)
        return True

    def progress(self) -> dict[str, Any] | None:
        """The response so far, until its end is safe."""
        return None if self._is_over else self._events.response("in_progress")

    async def read(self, start: int) -> list[bytes] | None:
        """The events from that number on, after a short wait for one. None after the last."""
        if start >= len(self._frames) and not self._is_over:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _SAVE_SECONDS)
        return self._frames[start:] or (None if self._is_over else [])

    async def _run(self, stream: GenerationResponse, scope: Scope) -> None:
        try:
            await stream(scope, self._receive, self._send)
            await self.save_last(self._events.response("cancelled"))  # Unless it has concluded.
        finally:
            self._is_over = True
            self._news.set()

    async def _receive(self) -> Message:
        while not self._cancelled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._cancelled.wait(), _SAVE_SECONDS)
            if self._storing is None and not self._cancelled.is_set():
                await self._report_progress()
        return {"type": "http.disconnect"}

    async def _store_patiently(self, response: dict[str, Any]) -> None:
        """Keeps it in memory while neither the database nor the disk takes it."""
        while not await self._record.finish(response):
            await self._report_progress()
            await asyncio.sleep(_SAVE_SECONDS)

    async def _report_progress(self) -> None:
        status = await self._record.report_progress(self._events.response("in_progress"))
        if status == "cancelled":
            self._cancelled.set()

    async def _send(self, message: Message) -> None:
        if body := message.get("body"):
            self._frames += [frame + b"\n\n" for frame in body.split(b"\n\n")[:-1]]
            self.size += len(body)
            self._news.set()
            self._news = asyncio.Event()


class BackgroundRuns:
    """Those of all fronts."""

    def __init__(self, peers: Peers) -> None:
        self._runs: dict[str, BackgroundRun] = {}
        self._holds, self._read = peers.register(self._holds_own), peers.register(self._read_own)
        self._cancel = peers.register(self._cancel_own)
        self._progress = peers.register(self._own_progress)

    def add(self, name: str, run: BackgroundRun) -> None:
        room = _KEPT_BYTES
        for other, earlier in reversed([*self._runs.items()]):
            if earlier.task and earlier.task.done() and (room := room - earlier.size) < 0:
                del self._runs[other]
        self._runs[name] = run

    async def cancel(self, name: str, forget: bool = False) -> None:
        await self._cancel.broadcast(name, forget)

    async def progress(self, name: str, tenant: str) -> bytes | None:
        """The JSON of a response of this tenant that is still running here."""
        answers = await self._progress.broadcast(name, tenant)
        return next(filter(None, answers.values()), None)

    async def follow(self, name: str, start: int) -> AsyncIterator[bytes] | None:
        """None if no front has its events."""
        if run := self._runs.get(name):
            return _events(run.read, start)
        for frontend, holds in (await self._holds.broadcast(name)).items():
            if holds:
                return _events(partial(self._read.call, frontend, name), start)
        return None

    async def _own_progress(self, name: str, tenant: str) -> bytes | None:
        run = self._runs.get(name)
        response = run.progress() if run and run.tenant == tenant else None
        return encode(response) if response else None

    async def _holds_own(self, name: str) -> bool:
        return name in self._runs

    async def _read_own(self, name: str, start: int) -> list[bytes] | None:
        return await run.read(start) if (run := self._runs.get(name)) else None

    async def _cancel_own(self, name: str, forget: bool) -> None:
        if run := self._runs.get(name):
            await run.cancel()
        if forget:
            self._runs.pop(name, None)


async def _events(
    read: Callable[[int], Awaitable[list[bytes] | None]], start: int
) -> AsyncIterator[bytes]:
    try:
        while (frames := await read(start)) is not None:
            start += len(frames)
            yield b"".join(frames)
    except ApiError as error:  # Its front has died.
        event = {"type": "error", "code": "server_error", "message": error.message, "param": None}
        yield b"event: error\ndata: %b\n\n" % encode(event | {"sequence_number": start})
