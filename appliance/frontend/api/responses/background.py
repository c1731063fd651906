"""Background responses, which go on without their caller."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.json import encode
from starlette.types import Message, Scope

from appliance.frontend.api.responses.events import ResponseRenderer
from appliance.frontend.api.responses.records import ResponseRecord
from appliance.frontend.outputs.renderer import encode_named_event
from appliance.frontend.outputs.response import KEEP_ALIVE, GenerationResponse
from appliance.web.errors import ApiError
from appliance.web.peers import Peers

_SAVE_SECONDS = 5  # A save shows that the run lives, and learns of a cancel on another server.
_KEPT_BYTES = 64 << 20  # Of the events of runs that have ended.


class BackgroundRun:
    """One background response, which acts as the ASGI client of its own stream.

    It keeps the stream's events for any real client, and stores its progress as it goes.
    """

    def __init__(self, renderer: ResponseRenderer, record: ResponseRecord) -> None:
        self.num_bytes = 0
        self.tenant = record.tenant
        self.task: asyncio.Task[None] | None = None
        self._renderer = renderer
        self._record = record
        self._frames: list[bytes] = []  # By sequence number.
        self._new_frames = asyncio.Event()
        self._cancelled = asyncio.Event()
        self._storing: asyncio.Task[None] | None = None
        self._has_ended = False

    async def start(self, stream: GenerationResponse, scope: Scope) -> None:
        """Starts the run, or raises what a plain request would have been refused with."""
        await self._record.start(self._renderer.response("queued"))
        self.task = asyncio.create_task(self._run(stream, scope))
        await self._new_frames.wait()
        if not self._frames:
            with suppress(ApiError):
                await self._record.delete()
            await self.task

    async def cancel(self) -> None:
        self._cancelled.set()
        if self.task:
            await asyncio.wait([self.task])

    async def save_final(self, response: dict[str, Any]) -> bool:
        """Stores the ended response, and waits until it is safe. The first call decides."""
        if self._storing is None:
            self._storing = asyncio.create_task(self._store_with_retries(response))
        await asyncio.shield(self._storing)
        return True

    def progress(self) -> dict[str, Any] | None:
        """The response so far, or None once its end is stored."""
        return None if self._has_ended else self._renderer.response("in_progress")

    async def read(self, start: int) -> list[bytes] | None:
        """The events from that number on, after a short wait for one. None after the last."""
        if start >= len(self._frames) and not self._has_ended:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._new_frames.wait(), _SAVE_SECONDS)
        return self._frames[start:] or (None if self._has_ended else [])

    async def _run(self, stream: GenerationResponse, scope: Scope) -> None:
        try:
            await stream(scope, self._receive, self._send)
            await self.save_final(self._renderer.response("cancelled"))  # Unless it has concluded.
        finally:
            self._has_ended = True
            self._new_frames.set()

    async def _receive(self) -> Message:
        while not self._cancelled.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._cancelled.wait(), _SAVE_SECONDS)
            if self._storing is None and not self._cancelled.is_set():
                await self._report_progress()
        return {"type": "http.disconnect"}

    async def _store_with_retries(self, response: dict[str, Any]) -> None:
        """Retries for as long as neither the database nor the disk takes the response."""
        while not await self._record.finish(response):
            await self._report_progress()
            await asyncio.sleep(_SAVE_SECONDS)

    async def _report_progress(self) -> None:
        status = await self._record.report_progress(self._renderer.response("in_progress"))
        if status == "cancelled":
            self._cancelled.set()

    async def _send(self, message: Message) -> None:
        body = message.get("body")
        if body and body != KEEP_ALIVE:  # A frame's index is its event's sequence number.
            self._frames += [frame + b"\n\n" for frame in body.split(b"\n\n")[:-1]]
            self.num_bytes += len(body)
            self._new_frames.set()
            self._new_frames = asyncio.Event()


class BackgroundRuns:
    """The background runs of this frontend, and the way to those of the others."""

    def __init__(self, peers: Peers) -> None:
        self._runs: dict[str, BackgroundRun] = {}  # By response id, oldest first.
        self._has_run = peers.register(self._has_run_here)
        self._read = peers.register(self._read_here)
        self._cancel = peers.register(self._cancel_here)
        self._progress = peers.register(self._progress_here)

    def add(self, response_id: str, run: BackgroundRun) -> None:
        """Adds a run, and forgets the oldest ended ones whose events are past the limit."""
        ended_bytes = 0
        for other_id, other in reversed([*self._runs.items()]):
            if other.task and other.task.done():
                ended_bytes += other.num_bytes
                if ended_bytes > _KEPT_BYTES:
                    del self._runs[other_id]
        self._runs[response_id] = run

    async def cancel(self, response_id: str, forget: bool = False) -> None:
        await self._cancel.broadcast(response_id, forget)

    async def progress(self, response_id: str, tenant: str) -> bytes | None:
        """The JSON of a response of this tenant that is still running here."""
        answers = await self._progress.broadcast(response_id, tenant)
        return next(filter(None, answers.values()), None)

    async def follow(self, response_id: str, start: int) -> AsyncIterator[bytes] | None:
        """A run's events from number `start` on, or None if no frontend has them."""
        if run := self._runs.get(response_id):
            return _stream(run.read, start)
        for frontend, has_run in (await self._has_run.broadcast(response_id)).items():
            if has_run:
                return _stream(partial(self._read.call, frontend, response_id), start)
        return None

    async def _progress_here(self, response_id: str, tenant: str) -> bytes | None:
        run = self._runs.get(response_id)
        response = run.progress() if run and run.tenant == tenant else None
        return encode(response) if response else None

    async def _has_run_here(self, response_id: str) -> bool:
        return response_id in self._runs

    async def _read_here(self, response_id: str, start: int) -> list[bytes] | None:
        run = self._runs.get(response_id)
        return await run.read(start) if run else None

    async def _cancel_here(self, response_id: str, forget: bool) -> None:
        if run := self._runs.get(response_id):
            await run.cancel()
        if forget:
            self._runs.pop(response_id, None)


async def _stream(
    read: Callable[[int], Awaitable[list[bytes] | None]], start: int
) -> AsyncIterator[bytes]:
    try:
        while (frames := await read(start)) is not None:
            start += len(frames)
            yield b"".join(frames) or KEEP_ALIVE
    except ApiError as error:  # The run's frontend has died.
        event = {"type": "error", "code": "server_error", "message": error.message, "param": None}
        yield encode_named_event(event | {"sequence_number": start})
