"""Parses a whole reply: its thought, then its answer with any tool calls."""

import re
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

from appliance.frontend.outputs.parsers.formats import (
    HARMONY,
    TOOL_FORMATS,
    CallSyntax,
    ReasoningFormat,
    ToolFormat,
)
from appliance.frontend.outputs.parsers.parts import ParsedMessage, Part, TextWriter
from appliance.frontend.outputs.parsers.reader import Reader, Sink, Step
from appliance.frontend.outputs.parsers.tool_calls import CallParser
from appliance.frontend.outputs.parsers.tools import Toolset

ReasoningStart = Literal[
    "before", "inside", "after"
]  # Where the prompt left off, against the thought.

_HEADINGS, _BODY_ENDS = ("<|channel|>", "<|start|>", "to="), ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """How to read one request's replies."""

    reasoning_format: ReasoningFormat | None = None
    start: ReasoningStart = "before"
    tool_format: ToolFormat | None = None
    toolset: Toolset | None = None
    separates_reasoning: bool = True  # If not, it stays in the text, with its markers.
    calls_come_first: bool = False  # Any other answer is constrained, and so holds no call.
    streams_arguments: bool = True  # If not, a malformed call can still be left as text.

    @property
    def is_needed(self) -> bool:
        """If not, all of the text is the answer."""
        return bool(self.toolset or (self.reasoning_format and self.start != "after"))

    @property
    def has_channels(self) -> bool:
        return self.reasoning_format is HARMONY or self.tool_format is TOOL_FORMATS["gpt-oss"]


class MessageParser:
    def __init__(self, parser_config: ParserConfig) -> None:
        self.parts: list[Part] = []
        self._parser_config = parser_config
        self._reader = Reader()
        self._text, self._reasoning = (
            TextWriter(self.parts, "text"),
            TextWriter(self.parts, "reasoning"),
        )
        tools = parser_config.toolset.tools if parser_config.toolset else {}
        self._calls = CallParser(self._reader, self.parts, tools, parser_config.streams_arguments)
        self._thought_edges: list[int] = []  # Where each thought begins and ends.
        self._steps = self._channels() if parser_config.has_channels else self._thought_and_answer()

    def advance(self, text: str, ended: bool) -> None:
        """Takes all the text so far."""
        self._reader.text, self._reader.ended = text, ended
        next(self._steps, None)
        if ended:
            self._text.close()

    @property
    def called_tools(self) -> bool:
        """There are calls, and none was left unfinished."""
        return bool(self._calls.calls) and all(call.is_whole for call in self._calls.calls)

    def num_reasoning_tokens(self, offsets: list[int]) -> int:
        """Of the tokens that begin at these offsets. Markers count."""
        edges = [bisect_left(offsets, edge) for edge in self._thought_edges]
        edges += [len(offsets)] * (len(edges) % 2)
        return sum(edges[1::2]) - sum(edges[::2])

    def _thought_and_answer(self) -> Step[None]:
        reader, parser_config = self._reader, self._parser_config
        if (reasoning_format := parser_config.reasoning_format) and parser_config.start != "after":
            is_opened = yield from reader.maybe(reasoning_format.opening)
            if is_opened or parser_config.start == "inside":
                if not parser_config.separates_reasoning:
                    self._text(reader.text[: reader.at])
                yield from self._think(0, [reasoning_format.closing], reasoning_format.ended_by)
        syntaxes = (
            parser_config.tool_format.syntaxes
            if parser_config.tool_format and parser_config.toolset
            else ()
        )
        start = reader.at
        if not (yield from self._section(syntaxes)):
            reader.at = start
        marked = [] if parser_config.calls_come_first else [s for s in syntaxes if not s.is_bare]
        triggers = {syntax.trigger for syntax in marked}
        # Where a call is forced, text can only be the start of one that was cut short.
        text: Sink = (
            len if parser_config.toolset and parser_config.toolset.is_required else self._text
        )
        while (yield from reader.until(triggers, text)):
            start = reader.at
            if not (yield from self._section(tuple(marked))):
                text(reader.text[start : reader.at])

    def _think(self, start: int, closings: list[str], ended_by: str = "") -> Step[None]:
        reader, is_separate = self._reader, self._parser_config.separates_reasoning
        self._thought_edges.append(start)
        self._reasoning.marker()
        ends = [*closings, ended_by] if ended_by else closings
        found = yield from reader.until(ends, self._reasoning if is_separate else self._text)
        if found in closings:
            reader.at += len(found)
            if not is_separate:
                self._text(found)
        if found:
            self._thought_edges.append(reader.at)
        if is_separate:
            self._text.marker()

    def _section(self, syntaxes: tuple[CallSyntax, ...]) -> Step[bool]:
        """What fails is never read again from within, so that the time stays linear."""
        reader = self._reader
        start = furthest = reader.at
        for syntax in syntaxes:
            reader.at = start
            if (yield from self._calls.section(syntax)):
                self._text.marker()
                return True
            furthest = max(furthest, reader.at)
        reader.at = furthest
        return False

    def _channels(self) -> Step[None]:
        """Harmony: messages whose heading says what each is. Text with no heading is an answer."""
        reader = self._reader
        if self._parser_config.start == "inside":
            yield from self._think(0, [*_BODY_ENDS])
        while True:
            start, heading = reader.at, list[str]()
            yield from reader.space()
            if not (yield from reader.peek(*_HEADINGS)):
                reader.at = start
            elif not (yield from reader.through(["<|message|>"], heading.append)):
                if heading[0] != "<":
                    self._text(reader.text[start:])
                return
            yield from self._channel(start, "".join(heading))
            if reader.at == start:
                return

    def _channel(self, start: int, heading: str) -> Step[None]:
        reader, body = self._reader, self._reader.at
        if recipient := _RECIPIENT.search(heading):
            if (yield from self._calls.call(CallSyntax(), recipient[1])):
                self._text.marker()
            else:
                reader.at = body
        elif "analysis" in heading:
            yield from self._think(start, [*_BODY_ENDS])
            return
        ends = _BODY_ENDS if not self._parser_config.calls_come_first else ()
        yield from reader.through(ends, self._text)


def parse(text: str, parser_config: ParserConfig) -> ParsedMessage:
    parser = MessageParser(parser_config)
    parser.advance(text, ended=True)
    return ParsedMessage.of(parser.parts)
