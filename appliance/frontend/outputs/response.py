"""The HTTP response that runs a generation, and aborts it when the client disconnects."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.service import GenerationService
from appliance.frontend.outputs.renderer import MAX_INLINE_VALUES, Renderer, num_reply_values
from appliance.web.errors import ApiError

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
KEEP_ALIVE = b": wait\n\n"
MAX_SILENT_SECONDS = 10  # Clients and proxies give up on a stream that is silent for long.


class _Stream:
    """The body of a stream of events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._sent_at = time.monotonic()

    async def send(self, body: bytes) -> None:
        self._sent_at = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def keep_alive(self) -> None:
        await self.send(KEEP_ALIVE)

    async def keep_alive_when_silent(self) -> None:
        """A request may be queued or paused, or write what its reply does not show."""
        while True:
            seconds_left = self._sent_at + MAX_SILENT_SECONDS - time.monotonic()
            await (asyncio.sleep(seconds_left) if seconds_left > 0 else self.keep_alive())


class GenerationResponse(Response):
    """A response that owns its generation, which starts when this is sent and cannot outlive it."""

    def __init__(self, service: GenerationService, call: ApiCall, renderer: Renderer) -> None:
        super().__init__()
        self._service = service
        self._call = call
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.compile_grammars(self._call)
        with self._service.generate(self._call) as generation:
            if self._call.stream_interval:
                sending = self._send_stream(generation, send)
            else:
                sending = self._send_full(generation, scope, receive, send)
            await _unless_disconnected(receive, sending)

    async def _send_full(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        await generation.changes()
        await self._renderer.finalize(generation)

        def render() -> bytes:
            return encode(self._renderer.full_reply(generation))

        is_large = sum(map(num_reply_values, generation.choices)) > MAX_INLINE_VALUES
        body = await asyncio.to_thread(render) if is_large else render()
        await Response(body, 200, generation.headers, "application/json")(scope, receive, send)

    async def _send_stream(self, generation: Generation, send: Send) -> None:
        renderer = self._renderer
        headers = [(name.encode(), value.encode()) for name, value in generation.headers.items()]
        await send(
            {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, *headers]}
        )
        stream = _Stream(send)
        if body := renderer.encode_events(renderer.first_events(generation)):
            await stream.send(body)
        keeping_alive = asyncio.create_task(stream.keep_alive_when_silent())
        try:
            with suppress(ApiError):  # It is `generation.error`, which the last events tell.
                await self._send_changes(generation, stream)
        finally:
            keeping_alive.cancel()
        await renderer.finalize(generation)
        error = generation.error
        events = renderer.error_events(error) if error else renderer.last_events(generation)
        body = renderer.encode_events(events) + renderer.terminator
        await send({"type": "http.response.body", "body": body})

    async def _send_changes(self, generation: Generation, stream: _Stream) -> None:
        renderer = self._renderer
        num_values_sent: Counter[int] = Counter()  # By choice.

        def render(choices: list[Choice]) -> bytes:
            return renderer.encode_events(
                event for choice in choices for event in renderer.events(generation, choice)
            )

        while changed := await generation.changes(stream.keep_alive):
            num_new_values = 0
            for choice in changed:
                if choice.request.logprob_options or choice.hidden or choice.routed_experts:
                    num_values = num_reply_values(choice)
                    num_new_values += num_values - num_values_sent[choice.index]
                    num_values_sent[choice.index] = num_values
            if num_new_values > MAX_INLINE_VALUES:
                body = await asyncio.to_thread(render, [choice.snapshot() for choice in changed])
            else:
                body = render(changed)
            if body:
                await stream.send(body)


async def _unless_disconnected(receive: Receive, reply: Coroutine[Any, Any, None]) -> None:
    """Runs `reply`, and cancels it if the client disconnects first."""

    async def wait_for_disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    sending = asyncio.create_task(reply)
    disconnect = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
    finally:
        sending.cancel()
        disconnect.cancel()
