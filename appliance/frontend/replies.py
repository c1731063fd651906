"""Sends a generation, whole or as events, and ends it when the client leaves."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from appliance.frontend.generation import Call, Choice, Generation
from appliance.frontend.service import GenerationService
from appliance.protocol.output import Finish
from appliance.web.errors import ApiError, conflict

_STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)
_INLINE_SCORES = 2048  # A reply with more logprobs than this is put together in a thread.


class Renderer(Protocol):
    """A route's wire format."""

    def whole(self, generation: Generation) -> object: ...

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        """What the choice has gained since the last call."""

    def closing(self, generation: Generation) -> Iterable[object]: ...


@dataclass(frozen=True, slots=True)
class WholeReply:
    """The renderer of a route that does not stream."""

    render: Callable[[Generation], object]

    def whole(self, generation: Generation) -> object:
        return self.render(generation)

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        return ()

    def closing(self, generation: Generation) -> Iterable[object]:
        return ()


def require_finished(generation: Generation) -> None:
    """For a reply that has no partial form."""
    if any(choice.finish is Finish.ABORT for choice in generation.choices):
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

        def render() -> bytes:
            return encode(self._renderer.whole(generation))

        is_large = sum(map(_scores, generation.choices)) > _INLINE_SCORES
        body = await asyncio.to_thread(render) if is_large else render()
        await Response(body, 200, generation.headers, "application/json")(scope, receive, send)

    async def _stream(self, generation: Generation, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in generation.headers.items()]
        await send(
            {"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS, *headers]}
        )
        sent: Counter[int] = Counter()  # Logprobs, by choice.

        def render(choices: list[Choice]) -> bytes:
            return _frames(
                e for choice in choices for e in self._renderer.events(generation, choice)
            )

        try:
            while changed := await generation.changes():
                news = 0
                for choice in changed:
                    if choice.request.scoring or choice.hidden:
                        news += _scores(choice) - sent[choice.index]
                        sent[choice.index] = _scores(choice)
                if news > _INLINE_SCORES:
                    body = await asyncio.to_thread(
                        render, [choice.snapshot() for choice in changed]
                    )
                else:
                    body = render(changed)
                if body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
            last = _frames(self._renderer.closing(generation))
        except ApiError as error:
            last = _frames([{"error": error.body()["error"] | {"object": "error"}}])
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})


def _frames(events: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % encode(event) for event in events])


def _scores(choice: Choice) -> int:
    """The numbers that its reply holds."""
    scoring, hidden = choice.request.scoring, len(choice.hidden) // 4 if choice.finish else 0
    positions = len(choice.scores) + len(choice.leader.prompt_scores) + bool(choice.next_score)
    return hidden + (positions * (1 + scoring.width) if scoring else 0)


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
