"""What parsers write: a message as a list of parts that only grows."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

from pydantic_core import from_json


class Part(NamedTuple):
    """The text of a `call` is the tool's name, and `arguments` belong to the last call."""

    kind: Literal["reasoning", "text", "call", "arguments"]
    text: str


@dataclass(slots=True)
class ParsedMessage:
    """The fold of its parts."""

    reasoning: str = ""
    text: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)  # Names and arguments.

    @classmethod
    def of(cls, parts: Iterable[Part]) -> Self:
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
    runs: list[list[Part]] = []
    for part in parts:
        if runs and part.kind == runs[-1][0].kind != "call":
            runs[-1].append(part)
        else:
            runs.append([part])
    return [Part(run[0].kind, "".join(part.text for part in run)) for run in runs]


class TextWriter:
    """Holds white space back until it knows whether text or a marker follows."""

    def __init__(self, parts: list[Part], kind: Literal["reasoning", "text"]) -> None:
        self._parts = parts
        self._kind = kind
        self._held = ""
        self._is_empty, self._has_marker = True, False

    def __call__(self, text: str) -> None:
        if kept := text.rstrip():
            ready = kept.lstrip() if self._is_empty and self._has_marker else self._held + kept
            self._parts.append(Part(self._kind, ready))
            self._held, self._is_empty, self._has_marker = text[len(kept) :], False, False
        else:
            self._held += text

    def marker(self) -> None:
        """White space between a marker and either end of the text is dropped."""
        self._has_marker = True

    def close(self) -> None:
        if self._held and not self._has_marker:
            self._parts.append(Part(self._kind, self._held))


class CallWriter:
    """A call is kept back until `commit`, since what has been sent cannot become text again."""

    def __init__(self, parts: list[Part], is_streamed: bool) -> None:
        self.name = ""
        self.is_committed = self.is_whole = False
        self._parts = parts
        self._is_streamed = is_streamed
        self._arguments: list[str] = []

    def write(self, text: str) -> None:
        self._arguments.append(text)
        if self.is_committed:
            self._parts.append(Part("arguments", text))

    def commit(self) -> None:
        """The name is known, and the arguments have begun as they should."""
        if self._is_streamed and self.name:
            self._send()

    def finish(self) -> None:
        try:
            arguments = from_json("".join(self._arguments), allow_inf_nan=False)
        except ValueError:
            return
        if self.name and isinstance(arguments, dict):
            self.is_whole = True
            self._send()

    def _send(self) -> None:
        if not self.is_committed:
            self.is_committed = True
            self._parts += Part("call", self.name), Part("arguments", "".join(self._arguments))
