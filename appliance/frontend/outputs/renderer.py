"""Sends a generation, whole or as events, and ends it when the client leaves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.json import encode

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError, conflict

MAX_INLINE_VALUES = 2048  # A reply with more logprobs than this is put together in a thread.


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


class NamedEventRenderer(Renderer):
    """Each event is sent under its `type`, and the last needs no marker after it."""

    ending = b""

    def frames(self, events: Iterable[Any]) -> bytes:
        return b"".join(
            [b"event: %b\ndata: %b\n\n" % (e["type"].encode(), encode(e)) for e in events]
        )


class NonStreamingRenderer(Renderer):
    def __init__(self, render: Callable[[Generation], object]) -> None:
        self._render = render

    def whole(self, generation: Generation) -> object:
        return self._render(generation)


def require_finished(generation: Generation) -> None:
    """For a reply that has no partial form."""
    if any(choice.finish_reason is FinishReason.ABORT for choice in generation.choices):
        raise conflict("the request was aborted")


class StreamCursor:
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


def num_reply_values(choice: Choice) -> int:
    """The numbers that its reply holds."""
    logprob_options = choice.request.logprob_options
    hidden = (
        len(choice.hidden) // 4 + len(choice.routed_experts) // 256 if choice.finish_reason else 0
    )
    positions = (
        len(choice.logprobs)
        + len(choice.first_sample.prompt_logprobs)
        + bool(choice.next_token_logprobs)
    )
    return hidden + (positions * (1 + logprob_options.width) if logprob_options else 0)
