"""What parsers write: a message as a list of parts that only grows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from pydantic_core import from_json

from appliance.frontend.outputs.parsers.reader import Reader


class Part(NamedTuple):
    """A piece of a parsed reply.

    The text of a `call` is the tool's name, and `arguments` belong to the last call.
    """

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


@dataclass(slots=True)
class ParsedMessage:
    """A reply's parts, joined."""

    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # Names and arguments.

    @classmethod
    def from_parts(cls, parts: Iterable[Part]) -> Self:
        message = cls()
        for kind, text in merged(parts):
            if kind == "call":
                message.calls.append((text, ""))
            elif kind == "arguments":
                name, earlier = message.calls[-1]
                message.calls[-1] = name, earlier + text
            elif kind == "reasoning":
                message.reasoning += text
            else:
                message.text += text
        return message


def merged(parts: Iterable[Part]) -> list[Part]:
    """The parts, with neighbours of one kind joined. Each call stays a part of its own."""
    runs: list[list[Part]] = []
    for part in parts:
        if runs and part.kind != "call" and part.kind == runs[-1][0].kind:
            runs[-1].append(part)
        else:
            runs.append([part])
    return [Part(run[0].kind, "".join(part.text for part in run)) for run in runs]


class TextWriter:
    """Appends text or reasoning to a reply's parts.

    White space between a marker and either end of the text is dropped, so white space is held back
    until it is clear whether text or a marker follows.
    """

    def __init__(
        self, parts: list[Part], kind: Literal["reasoning", "text"], reader: Reader
    ) -> None:
        self.spans: list[range] = []  # Where the parts' text, and any held after it, was read.
        self._reader = reader
        self._parts = parts
        self._kind = kind
        self._held_space = ""
        self._is_empty = True
        self._is_after_marker = False

    def write(self, text: str) -> None:
        """Adds the text that the reader has just passed."""
        end = self._reader.position
        self.spans.append(range(end - len(text), end))
        stripped = text.rstrip()
        if not stripped:
            self._held_space += text
            return
        is_start = self._is_empty and self._is_after_marker
        if is_start:
            self.spans[:] = [range(end - len(text.lstrip()), end)]
        ready = stripped.lstrip() if is_start else self._held_space + stripped
        self._parts.append(Part(self._kind, ready))
        self._held_space = text[len(stripped) :]
        self._is_empty = False
        self._is_after_marker = False

    def note_marker(self) -> None:
        self._is_after_marker = True

    def close(self) -> None:
        if self._held_space and not self._is_after_marker:
            self._parts.append(Part(self._kind, self._held_space))


class CallWriter:
    """Appends one tool call to a reply's parts.

    The call is kept back until `commit` or `finish`, since what has been sent cannot become text
    again.
    """

    def __init__(self, parts: list[Part], is_streamed: bool) -> None:
        self.name = ""
        self.is_committed = self.is_complete = False
        self._parts = parts
        self._is_streamed = is_streamed
        self._arguments: list[str] = []

    def write(self, text: str) -> None:
        """Adds to the JSON of the arguments."""
        self._arguments.append(text)
        if self.is_committed:
            self._parts.append(Part("arguments", text))

    def commit(self) -> None:
        """Starts to stream the call, whose arguments have begun well, if its name is known."""
        if self._is_streamed and self.name:
            self._send()

    def stream(self, text: str) -> None:
        """Adds to arguments that have begun well."""
        self.write(text)
        self.commit()

    def finish(self) -> None:
        """Ends the call, which is complete if it has a name and an object for arguments."""
        try:
            arguments = from_json("".join(self._arguments), allow_inf_nan=False)
        except ValueError:
            return
        if self.name and isinstance(arguments, dict):
            self.is_complete = True
            self._send()

    def _send(self) -> None:
        if not self.is_committed:
            self.is_committed = True
            self._parts.append(Part("call", self.name))
            self._parts.append(Part("arguments", "".join(self._arguments)))
