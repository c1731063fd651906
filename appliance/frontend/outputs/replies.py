"""Sends a generation, whole or as events, and ends it when the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from appliance.frontend.generation.service import GenerationService
from appliance.frontend.generation.state import Call, Choice, Generation
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError, conflict

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
INLINE_SCORES = 2048  # A reply with more logprobs than this is put together in a thread.


class Renderer(ABC):
    """A route's wire format. One that does not stream needs only `whole`."""

    ending = b"data: [DONE]\n\n"

    @abstractmethod
    def whole(self, generation: Generation) -> object: ...

    def opening(self, generation: Generation) -> Iterable[object]:
        return ()

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        """What the choice has gained since the last call."""
        return ()

    async def conclude(self, generation: Generation) -> None:
        """Comes before `whole`, `closing` or `failure`."""
        return

    def closing(self, generation: Generation) -> Iterable[object]:
        return ()

    def failure(self, error: ApiError) -> Iterable[object]:
        return [{"error": error.body()["error"] | {"object": "error"}}]

    def frames(self, events: Iterable[Any]) -> bytes:
        return b"".join([b"data: %b\n\n" % encode(event) for event in events])


class NamedEvents(Renderer):
    """Each event is sent under its `type`, and the last needs no marker after it."""

    ending = b""

    def frames(self, events: Iterable[Any]) -> bytes:
        return b"".join(
            [b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events]
        )


class WholeReply(Renderer):
    def __init__(self, render: Callable[[Generation], object]) -> None:
        self._render = render

    def whole(self, generation: Generation) -> object:
        return self._render(generation)


def require_finished(generation: Generation) -> None:
    """For a reply that has no partial form."""
    if any(choice.finish is FinishReason.ABORT for choice in generation.choices):
        raise conflict("the request was aborted")


class Cursor:
    """How much of a choice has been sent."""

    __slots__ = ("characters", "started", "tokens")

    def __init__(self) -> None:
        self.started = False
        self.characters = self.tokens = 0

    def advance(self, choice: Choice) -> tuple[bool, str, slice]:
        """Whether this is the first news, the new text, and the range of the new tokens."""
        text, count = choice.text, len(choice.tokens)
        news = not self.started, text[self.characters :], slice(self.tokens, count)
        self.started, self.characters, self.tokens = True, len(text), count
        return news


class GenerationResponse(Response):
    """Owns the generation: it starts when this is sent, and cannot outlive the sending."""

    def __init__(self, service: GenerationService, call: Call, renderer: Renderer) -> None:
        super().__init__()
        self._service = service
        self._call = call
        self._renderer = renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._service.compile(self._call)
        with self._service.generate(self._call) as generation:
            if self._call.interval:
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

        is_large = sum(map(count_scores, generation.choices)) > INLINE_SCORES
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
                        news += count_scores(choice) - sent[choice.index]
                        sent[choice.index] = count_scores(choice)
                if news > INLINE_SCORES:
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


def count_scores(choice: Choice) -> int:
    """The numbers that its reply holds."""
    logprob_options = choice.request.logprob_options
    hidden = len(choice.hidden) // 4 + len(choice.routed_experts) // 256 if choice.finish else 0
    positions = len(choice.logprobs) + len(choice.leader.prompt_logprobs) + bool(choice.next_score)
    return hidden + (positions * (1 + logprob_options.width) if logprob_options else 0)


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
