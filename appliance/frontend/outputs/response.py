"""The HTTP response that runs a generation, and aborts it when the client disconnects."""

import asyncio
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
        if body := renderer.encode_events(renderer.first_events(generation)):
            await send({"type": "http.response.body", "body": body, "more_body": True})
        with suppress(ApiError):  # It is `generation.error`, which the last events tell.
            await self._send_changes(generation, send)
        await renderer.finalize(generation)
        error = generation.error
        events = renderer.error_events(error) if error else renderer.last_events(generation)
        body = renderer.encode_events(events) + renderer.terminator
        await send({"type": "http.response.body", "body": body})

    async def _send_changes(self, generation: Generation, send: Send) -> None:
        renderer = self._renderer
        num_values_sent: Counter[int] = Counter()  # By choice.

        def render(choices: list[Choice]) -> bytes:
            return renderer.encode_events(
                event for choice in choices for event in renderer.events(generation, choice)
            )

        async def keep_alive() -> None:
            await send({"type": "http.response.body", "body": b": wait\n\n", "more_body": True})

        while changed := await generation.changes(keep_alive):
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
                await send({"type": "http.response.body", "body": body, "more_body": True})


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
