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
    """Owns the generation: it starts when this is sent, and cannot outlive the sending."""

    def __init__(self, service: GenerationService, call: ApiCall, renderer: Renderer) -> None:
        super().__init__()
        self._service = service
        self._call = call
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.compile(self._call)
        with self._service.generate(self._call) as generation:
            if self._call.stream_interval:
                await _unless_disconnected(receive, self._stream(generation, send))
            else:
                await _unless_disconnected(receive, self._whole(generation, scope, receive, send))

    async def _whole(
        self, generation: Generation, scope: Scope, receive: Receive, send: Send
    ) -> None:
        await generation.changes()
        await self._renderer.conclude(generation)

        def render() -> bytes:
            return encode(self._renderer.whole(generation))

        is_large = sum(map(num_reply_values, generation.choices)) > MAX_INLINE_VALUES
        body = await asyncio.to_thread(render) if is_large else render()
        await Response(body, 200, generation.headers, "application/json")(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in generation.headers.items()]
        await send(
            {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, *headers]}
        )
        renderer, sent = self._renderer, Counter[int]()  # Logprobs, by choice.
        if body := renderer.frames(renderer.opening(generation)):
            await send({"type": "http.response.body", "body": body, "more_body": True})

        def render(choices: list[Choice]) -> bytes:
            return renderer.frames(
                e for choice in choices for e in renderer.events(generation, choice)
            )

        async def keep_alive() -> None:
            await send({"type": "http.response.body", "body": b": wait\n\n", "more_body": True})

        with suppress(ApiError):  # It is the generation's own.
            while changed := await generation.changes(keep_alive):
                news = 0
                for choice in changed:
                    if choice.request.logprob_options or choice.hidden or choice.routed_experts:
                        news += num_reply_values(choice) - sent[choice.index]
                        sent[choice.index] = num_reply_values(choice)
                if news > MAX_INLINE_VALUES:
                    body = await asyncio.to_thread(
                        render, [choice.snapshot() for choice in changed]
                    )
                else:
                    body = render(changed)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        await renderer.conclude(generation)
        error = generation.error
        last = renderer.frames(renderer.failure(error) if error else renderer.closing(generation))
        await send({"type": "http.response.body", "body": last + renderer.ending})


async def _unless_disconnected(receive: Receive, reply: Coroutine[Any, Any, None]) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    sending, leaving = asyncio.create_task(reply), asyncio.create_task(disconnect())
    try:
        await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
        if sending.done():
            sending.result()
    finally:
        sending.cancel()
        leaving.cancel()
