"""The interface through which each API turns a generation into its own replies and events."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from appliance.frontend.generation.choice import Choice
from appliance.frontend.generation.generation import Generation
from appliance.protocol.output import FinishReason
from appliance.web.errors import ApiError, conflict
from appliance.web.jsonl import encode_on_one_line

MAX_INLINE_VALUES = 2048  # A reply with more logprobs than this is rendered in a thread.


class Renderer(ABC):
    """A route's wire format. One that does not stream needs only `full_reply`."""

    terminator = b"data: [DONE]\n\n"  # The last bytes of a stream.

    @abstractmethod
    def full_reply(self, generation: Generation) -> object:
        """The body of a reply that is not streamed."""

    def first_events(self, generation: Generation) -> Iterable[object]:
        """The events that open a stream, before any token."""
        return ()

    def events(self, generation: Generation, choice: Choice) -> Iterable[object]:
        """The events for what the choice has gained since the last call."""
        return ()

    async def finalize(self, generation: Generation) -> None:
        """Runs when the generation is over, before its full reply or its closing events."""
        return

    def last_events(self, generation: Generation) -> Iterable[object]:
        """The events that close a stream that has succeeded."""
        return ()

    def error_events(self, error: ApiError) -> Iterable[object]:
        """The events that close a stream that has failed."""
        return [{"error": error.body()["error"] | {"object": "error"}}]

    def encode_events(self, events: Iterable[Any]) -> bytes:
        """The events as server-sent events."""
        return b"".join([b"data: %b\n\n" % encode_on_one_line(event) for event in events])


class NamedEventRenderer(Renderer):
    """A renderer whose events are each sent under their `type`, with no terminator."""

    terminator = b""

    def encode_events(self, events: Iterable[Any]) -> bytes:
        return b"".join([encode_named_event(event) for event in events])


class NonStreamingRenderer(Renderer):
    """A renderer for a route that never streams."""

    def __init__(self, render: Callable[[Generation], object]) -> None:
        self._render = render

    def full_reply(self, generation: Generation) -> object:
        return self._render(generation)


class Delta(Struct, gc=False):
    """What a choice has gained since it was last sent."""

    is_first: bool
    text: str
    token_range: slice  # Of the choice's tokens, logprobs and offsets.


class StreamCursor:
    """How much of a choice has been sent."""

    __slots__ = ("has_started", "num_characters", "num_tokens")

    def __init__(self) -> None:
        self.has_started = False
        self.num_characters = 0
        self.num_tokens = 0

    def advance(self, choice: Choice) -> Delta:
        """Moves to the choice's end, and returns what lay between."""
        text = choice.text
        num_tokens = len(choice.tokens)
        new_tokens = slice(self.num_tokens, num_tokens)
        delta = Delta(not self.has_started, text[self.num_characters :], new_tokens)
        self.has_started = True
        self.num_characters = len(text)
        self.num_tokens = num_tokens
        return delta


def encode_named_event(event: dict[str, Any]) -> bytes:
    """One server-sent event, under the name in its `type`."""
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode_on_one_line(event))


def require_finished(generation: Generation) -> None:
    """Raises 409 if a choice was aborted, for a reply that has no partial form."""
    if any(choice.finish_reason is FinishReason.ABORT for choice in generation.choices):
        raise conflict("the request was aborted")


def num_reply_values(choice: Choice) -> int:
    """About how many numbers a choice's reply holds, as a measure of the time to render it."""
    num_values = 0
    if choice.finish_reason:  # Routed experts go as base64, which is far quicker than numbers.
        num_values += len(choice.hidden) // 4 + len(choice.routed_experts) // 256
    if options := choice.request.logprob_options:
        num_positions = len(choice.logprobs) + len(choice.first_sample.prompt_logprobs)
        if choice.next_token_logprobs:
            num_positions += 1
        num_values += num_positions * (1 + options.width)
    return num_values
