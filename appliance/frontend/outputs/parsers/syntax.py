"""The terms in which a format of tool calls or of reasoning is described.

White space in a syntax is what a grammar writes there. A parser takes any amount, or none.
"""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from typing import Any

from appliance.frontend.inputs.constraints.references import json_type

_NOT_STRINGS = "number", "boolean", "null", "array", "object"


@dataclass(frozen=True, slots=True)
class TagArguments:
    """Arguments in XML-like tags: each is `before` KEY `between` VALUE `after`.

    A string is raw text, and any other value is JSON.
    """

    before: str
    between: str
    after: str
    pad: str = ""  # On both sides of a value.
    # Replaces `between` where the value is not a string. Its TYPE stands for the value's.
    between_json: str = ""

    def betweens_for(self, kind: str | None) -> list[str]:
        """What may follow the key of a JSON value of this type, or of any type but string."""
        kinds = ["number" if kind == "integer" else kind] if kind else _NOT_STRINGS
        between = self.between_json or self.between
        return sorted({between.replace("TYPE", each) for each in kinds})

    def format(self, arguments: dict[str, Any]) -> str:
        tags = []
        for key, value in arguments.items():
            if isinstance(value, str):
                between = self.between
            else:
                (between,) = self.betweens_for(json_type(value))
                value = as_json(value)
            tags.append(f"{self.before}{key}{between}{self.pad}{value}{self.pad}{self.after}")
        return "".join(tags)


@dataclass(frozen=True, slots=True)
class LiteralArguments:
    """Arguments as in a programming language: `opening` KEY `assign` VALUE, ... `closing`."""

    opening: str
    assign: str
    closing: str
    quote: str = ""  # Around a string's raw text. Python's quotes always count too.

    def format(self, arguments: dict[str, Any]) -> str:
        members = []
        for key, value in arguments.items():
            is_raw = isinstance(value, str) and self.quote
            literal = f"{self.quote}{value}{self.quote}" if is_raw else as_json(value)
            members.append(key + self.assign + literal)
        return self.opening + ",".join(members) + self.closing


@dataclass(frozen=True, slots=True)
class ElementArguments:
    """Arguments as XML elements that are named by their keys, with `prefix` before every tag.

    An object's members and an array's `item`s are elements too. Any other value is raw text.
    """

    prefix: str

    def format(self, arguments: dict[str, Any]) -> str:
        return "".join(self._element(key, value) for key, value in arguments.items())

    def _element(self, key: str, value: Any) -> str:
        if isinstance(value, dict):
            content = self.format(value)
        elif isinstance(value, list):
            content = "".join(self._element("item", item) for item in value)
        else:
            content = value if isinstance(value, str) else as_json(value)
        return f"{self.prefix}<{key}>{content}{self.prefix}</{key}>"


@dataclass(frozen=True, slots=True)
class CallLabel:
    """A number or an id that the model gives each call. It follows `marker`, and is dropped."""

    marker: str
    pattern: str = r"\d{1,6}"
    first_number: int = 0  # Of those that we write.


@dataclass(frozen=True, slots=True, kw_only=True)
class CallSyntax:
    """One way to write tool calls: `opening`, the calls with `separator` between, and `closing`.

    A call is `header` `before` NAME `label` `between` ARGUMENTS `after`.
    """

    opening: str = ""
    header: str = ""  # Where each call is a message. Its NAME stands for the tool's.
    before: str = ""
    label: CallLabel | None = None
    between: str = ""
    arguments: TagArguments | LiteralArguments | ElementArguments | None = None  # None is JSON.
    after: str = ""
    separator: str = ""
    closing: str = ""
    arguments_key: str = ""  # If set, a call is a JSON object with "name" and this key.
    is_bare: bool = False  # It has no marker, and so counts only where the answer begins.

    @property
    def trigger(self) -> str:
        """The marker that shows, in free text, that calls begin."""
        return (self.opening or self.before).split()[0]

    def head(self, name: str) -> str:
        """A call's text up to its label, if it has one, or else up to `between`."""
        if self.arguments_key:
            return f'{self.before}{{"name": {json.dumps(name)}, "{self.arguments_key}": '
        return self.header.replace("NAME", name) + self.before + name

    @property
    def tail(self) -> str:
        """A call's text after its arguments."""
        return "}" + self.after if self.arguments_key else self.after

    def format_calls(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """The text of these (name, arguments) calls, as the model would write it."""
        format_arguments = self.arguments.format if self.arguments else as_json
        texts = []
        for index, (name, arguments) in enumerate(calls):
            label = f"{self.label.marker}{self.label.first_number + index}" if self.label else ""
            start = self.head(name) + label + self.between
            texts.append(start + format_arguments(arguments) + self.tail)
        return self.opening + self.separator.join(texts) + self.closing


@dataclass(frozen=True, slots=True)
class ToolFormat:
    """What --tool-call-parser names. Where we write a call ourselves, we use the first syntax."""

    syntaxes: tuple[CallSyntax, ...]
    template_marker: str  # Words that all show in a chat template that uses this format.
    id_length: int = 0  # If set, its template accepts only call ids of this length.
    is_single: bool = False  # A reply ends with its first call.
    numbers_ids: bool = False  # The model expects call ids that count through the conversation.
    reasoning_format: "ReasoningFormat | None" = None  # If its calls cannot be read without one.


@dataclass(frozen=True, slots=True)
class ReasoningFormat:
    """What --reasoning-parser names: the markers around a reply's reasoning."""

    opening: str
    closing: str
    starts_inside: bool = False  # A reply reasons even if the prompt has no `opening`.
    ended_by: str = ""  # The answer may also begin with this, in place of `closing`.
    may_skip_opening: bool = False  # A reply with no reasoning may begin with `closing`.
    ignored: tuple[str, ...] = ()  # Markers in or after the answer, which are no part of it.
    # Where a reply is a run of messages, each with a header that says what it is:
    message_ends: tuple[str, ...] = ()
    reasoning_header: str = ""  # A part of one.
    answer_header: str = ""


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def markers(output_format: ToolFormat | ReasoningFormat) -> str:
    """All of a format's fixed text, joined by spaces."""

    def texts(value: object) -> Iterator[str]:
        if isinstance(value, tuple):
            for item in value:
                yield from texts(item)
        elif isinstance(value, str):
            yield value

    return " ".join(texts(astuple(output_format)))
