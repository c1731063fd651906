"""The parser of a whole reply: its reasoning, then its answer with any tool calls."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from appliance.frontend.outputs.parsers.parts import ParsedMessage, Part, TextWriter
from appliance.frontend.outputs.parsers.reader import ParseStep, Reader
from appliance.frontend.outputs.parsers.syntax import (
    CallSyntax,
    ReasoningFormat,
    ToolFormat,
)
from appliance.frontend.outputs.parsers.tool_calls import ToolCallParser
from appliance.frontend.outputs.parsers.tools import Toolset

# Where a reply's first token stands: before any reasoning, inside it, or after it.
ReasoningStart = Literal["before", "inside", "after"]

# Where a reply is a run of messages, as gpt-oss's and Muse's are:
_HEADER_STARTS = ("<|channel|>", "<|start|>", "to=")
_HEADER_END = "<|message|>"
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


@dataclass(frozen=True, slots=True, kw_only=True)
class ParserConfig:
    """How to parse one request's replies."""

    reasoning_format: ReasoningFormat | None = None
    start: ReasoningStart = "before"
    tool_format: ToolFormat | None = None
    toolset: Toolset | None = None
    separates_reasoning: bool = True  # If not, reasoning stays in the text, with its markers.
    calls_come_first: bool = False  # Any other answer is constrained, and so holds no call.
    streams_arguments: bool = True  # If not, a malformed call can still be left as text.

    @property
    def is_needed(self) -> bool:
        """Whether a reply can hold anything but its answer."""
        reasoning = self.reasoning_format
        return bool(self.toolset or (reasoning and (self.start != "after" or reasoning.ignored)))

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """The reasoning's format: that which the tools' format brings, or else the one given."""
        return (self.tool_format and self.tool_format.reasoning_format) or self.reasoning_format


class MessageParser:
    """Parses one reply as its text grows, and appends what it finds to `parts`."""

    def __init__(self, config: ParserConfig) -> None:
        self.parts: list[Part] = []
        self._config = config
        self._reader = Reader()
        self._text = TextWriter(self.parts, "text", self._reader)
        self.text_spans = self._text.spans
        self._reasoning = TextWriter(self.parts, "reasoning", self._reader)
        tools = config.toolset.tools if config.toolset else {}
        self._calls = ToolCallParser(self._reader, self.parts, tools, config.streams_arguments)
        self._reasoning_edges: list[int] = []  # Where each stretch of reasoning begins and ends.
        self._failed_until = 0  # The end of the last text that turned out to be no call.
        reasoning = config.reasoning
        has_messages = reasoning and reasoning.message_ends
        self._steps = (
            self._parse_messages(reasoning) if reasoning and has_messages else self._parse_reply()
        )

    def advance(self, text: str, is_final: bool) -> None:
        """Parses what is new in `text`, which is all of the reply so far."""
        self._reader.text = text
        self._reader.is_final = is_final
        next(self._steps, None)
        if is_final:
            self._text.close()

    @property
    def called_tools(self) -> bool:
        """Whether there are tool calls, and none was left unfinished."""
        calls = self._calls.calls
        return bool(calls) and all(call.is_complete for call in calls)

    def num_reasoning_tokens(self, offsets: list[int]) -> int:
        """How many of the tokens at these text offsets are reasoning, or its markers."""
        edges = [bisect_left(offsets, edge) for edge in self._reasoning_edges]
        if len(edges) % 2:  # The last stretch is still open.
            edges.append(len(offsets))
        return sum(edges[1::2]) - sum(edges[::2])

    def _parse_reply(self) -> ParseStep[None]:
        reader = self._reader
        config = self._config
        reasoning = config.reasoning
        if reasoning and config.start != "after":
            is_opened = yield from reader.try_words(reasoning.opening)
            is_skipped = reasoning.may_skip_opening and (yield from reader.peek(reasoning.closing))
            if is_opened or is_skipped or config.start == "inside":
                if not config.separates_reasoning:
                    self._text.write(reader.text[: reader.position])
                yield from self._parse_reasoning(0, [reasoning.closing], reasoning.ended_by)
        yield from self._parse_answer()

    def _parse_answer(self) -> ParseStep[None]:
        reader = self._reader
        config = self._config
        syntaxes = config.tool_format.syntaxes if config.tool_format and config.toolset else ()
        start = reader.position
        if not (yield from self._parse_calls(syntaxes)):
            reader.position = start
        # Past the answer's start, only a marker can begin a call.
        marked = [] if config.calls_come_first else [s for s in syntaxes if not s.is_bare]
        ignored = (
            config.reasoning.ignored if config.reasoning and not config.calls_come_first else ()
        )
        triggers = {*ignored, *(syntax.trigger for syntax in marked)}
        # Where a call is forced, text can only be the start of one that was cut short.
        is_forced = config.toolset and config.toolset.is_required
        write_text = _discard if is_forced else self._text.write
        while trigger := (yield from reader.take_until(triggers, write_text)):
            start = reader.position
            if trigger in ignored:
                reader.position += len(trigger)
            elif not (yield from self._parse_calls(marked)):
                write_text(reader.text[start : reader.position])

    def _parse_reasoning(
        self, start: int, closings: Sequence[str], ended_by: str = ""
    ) -> ParseStep[None]:
        """Parses reasoning that began at `start`, through a closing or up to `ended_by`."""
        reader = self._reader
        is_separate = self._config.separates_reasoning
        self._reasoning_edges.append(start)
        self._reasoning.note_marker()
        ends = [*closings, ended_by] if ended_by else closings
        writer = self._reasoning if is_separate else self._text
        end = yield from reader.take_until(ends, writer.write)
        if end and end in closings:
            reader.position += len(end)
            if not is_separate:
                self._text.write(end)
        if end:
            self._reasoning_edges.append(reader.position)
        if is_separate:
            self._text.note_marker()

    def _parse_calls(self, syntaxes: Sequence[CallSyntax]) -> ParseStep[bool]:
        """Parses calls in the first syntax that fits, and returns whether one did.

        Text that failed is never parsed again from within, so that the time stays linear.
        """
        reader = self._reader
        start = furthest = reader.position
        for syntax in syntaxes:
            reader.position = start
            if (yield from self._calls.section(syntax)):
                self._text.note_marker()
                return True
            furthest = max(furthest, reader.position)
        reader.position = furthest
        return False

    def _parse_messages(self, reasoning: ReasoningFormat) -> ParseStep[None]:
        """Parses messages whose header says what each is. Text with no header is an answer."""
        reader = self._reader
        if self._config.start == "inside":
            yield from self._parse_reasoning(0, reasoning.message_ends)
        while True:
            start = reader.position
            header: list[str] = []
            yield from reader.take_space()
            if not (yield from reader.peek(*_HEADER_STARTS)):
                reader.position = start
            elif not (yield from reader.take_through([_HEADER_END], header.append)):
                if header[0] != "<":  # It was text that begins with "to=", and no header.
                    self._text.write(reader.text[start:])
                return
            yield from self._parse_body(reasoning, start, "".join(header))
            if reader.position == start:
                return

    def _parse_body(
        self, reasoning: ReasoningFormat, message_start: int, header: str
    ) -> ParseStep[None]:
        recipient = _RECIPIENT.search(header)
        if recipient and (yield from self._parse_calls_to(recipient[1])):
            self._text.note_marker()
        elif reasoning.reasoning_header in (recipient[0] if recipient else header):
            yield from self._parse_reasoning(message_start, reasoning.message_ends)
            return
        ends = (
            ()
            if self._config.calls_come_first and not self._calls.calls
            else reasoning.message_ends
        )
        yield from self._reader.take_through(ends, self._text.write)

    def _parse_calls_to(self, recipient: str) -> ParseStep[bool]:
        """Parses the body of a message to a tool. It takes nothing unless that holds a call."""
        reader = self._reader
        start = reader.position
        if start < self._failed_until:  # So that the time stays linear.
            return False
        tool_format = self._config.tool_format
        if tool_format and (syntax := tool_format.syntaxes[0]).header:
            opening = syntax.header.partition(_HEADER_END)[2]
            is_found = yield from self._calls.section(
                replace(syntax, opening=opening, separator="")
            )
        else:
            is_found = yield from self._calls.call(CallSyntax(), name=recipient)
        if not is_found:
            self._failed_until = reader.position
            reader.position = start
        return is_found


def parse(text: str, config: ParserConfig) -> ParsedMessage:
    """Parses a reply that is complete."""
    parser = MessageParser(config)
    parser.advance(text, is_final=True)
    return ParsedMessage.from_parts(parser.parts)


def _discard(text: str) -> None:
    pass
