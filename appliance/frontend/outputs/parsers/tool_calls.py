"""The parser of tool calls, for any `CallSyntax`."""

import re

from appliance.frontend.outputs.parsers import arguments, elements
from appliance.frontend.outputs.parsers.parts import CallWriter, Part
from appliance.frontend.outputs.parsers.reader import ParseStep, Reader
from appliance.frontend.outputs.parsers.syntax import (
    CallSyntax,
    ElementArguments,
    LiteralArguments,
    TagArguments,
)
from appliance.frontend.outputs.parsers.tools import Tool

_NAME = re.compile(r"[\w.-]*")
_LABEL = re.compile(r"[A-Za-z0-9]*")
_ARGUMENT_KEYS = ('"arguments"', '"parameters"')
_IGNORED_KEYS = ('"type"', '"id"')


class ToolCallParser:
    """Parses the tool calls of one reply, and appends them to its parts."""

    def __init__(
        self, reader: Reader, parts: list[Part], tools: dict[str, Tool], is_streamed: bool
    ) -> None:
        self.calls: list[CallWriter] = []
        self._reader = reader
        self._parts = parts
        self._tools = tools
        self._is_streamed = is_streamed

    def section(self, syntax: CallSyntax) -> ParseStep[bool]:
        """Parses a run of calls, and returns whether there was one.

        If there was none, the reader is left where that became clear.
        """
        reader = self._reader
        if not (yield from reader.take_words(syntax.opening)):
            return False
        if not (yield from self.call(syntax)):
            return False
        while not (syntax.closing and (yield from reader.try_words(syntax.closing))):
            start = reader.position
            yield from reader.try_words(syntax.separator)
            if not (yield from self.call(syntax)):
                reader.position = start
                break
        return True

    def call(self, syntax: CallSyntax, name: str = "") -> ParseStep[bool]:
        """Parses one call, and returns whether it was sent. A `name` skips to the arguments."""
        reader = self._reader
        call = CallWriter(self._parts, self._is_streamed)
        is_closed = False
        if syntax.arguments_key:
            if (yield from reader.take_words(syntax.before)):
                is_closed = yield from self._json_call(call)
        else:
            call.name = name or (yield from self._name(syntax))
            if call.name in self._tools:
                is_closed = yield from self._arguments(syntax, call)
        if is_closed:
            call.finish()
        if call.is_committed:
            self.calls.append(call)
            for word in syntax.after.split():
                yield from reader.try_words(word)
        return call.is_committed

    def _name(self, syntax: CallSyntax) -> ParseStep[str]:
        """Parses a call up to its arguments, and returns the tool's name, or "" if it fails."""
        reader = self._reader
        if not (yield from reader.take_words(syntax.before)):
            return ""
        yield from reader.take_space()
        name = yield from reader.take_while(_NAME)
        if syntax.label and (yield from reader.try_words(syntax.label.marker)):
            yield from reader.take_while(_LABEL)
        return name if (yield from reader.take_words(syntax.between)) else ""

    def _arguments(self, syntax: CallSyntax, call: CallWriter) -> ParseStep[bool]:
        reader = self._reader
        style = syntax.arguments
        if isinstance(style, LiteralArguments):
            return (yield from arguments.literal_arguments(reader, call, style))
        end = next(iter(syntax.after.split()), "")
        tool = self._tools[call.name]
        if isinstance(style, TagArguments):
            return (yield from arguments.tag_arguments(reader, call, tool, style, end))
        if isinstance(style, ElementArguments):
            return (yield from elements.element_arguments(reader, call, tool, style, end))
        yield from reader.take_space()
        if end and (yield from reader.peek(end)):
            call.write("{}")
            return True
        return (yield from arguments.json_arguments(reader, call))

    def _json_call(self, call: CallWriter) -> ParseStep[bool]:
        """Parses a call that is one JSON object, whose keys may come in any order."""
        reader = self._reader
        has_arguments = False
        mark = "," if (yield from reader.take_words("{")) else None
        while mark == ",":
            yield from reader.take_space()
            key = yield from reader.take('"name"', *_ARGUMENT_KEYS, *_IGNORED_KEYS)
            if not key or not (yield from reader.take_words(":")):
                break
            yield from reader.take_space()
            if key in _ARGUMENT_KEYS:
                if has_arguments or not (yield from self._json_call_arguments(call)):
                    break
                has_arguments = True
            elif not (yield from self._json_call_string(key, call)):
                break
            yield from reader.take_space()
            mark = yield from reader.take(",", "}")
        if mark == "}" and not has_arguments:
            call.write("{}")
        return mark == "}" or call.is_committed

    def _json_call_string(self, key: str, call: CallWriter) -> ParseStep[bool]:
        """Parses the value of the name, which must be a known tool's, or of an ignored key."""
        text = yield from arguments.json_string(self._reader)
        if text is None:
            return False
        if key == '"name"':
            if call.name or text not in self._tools:
                return False
            call.name = text
        return True

    def _json_call_arguments(self, call: CallWriter) -> ParseStep[bool]:
        """Parses arguments that are an object, null, or JSON inside a string."""
        reader = self._reader
        if (yield from reader.peek("{")):
            return (yield from arguments.json_arguments(reader, call))
        if (yield from reader.take("null")):
            call.write("{}")
            return True
        text = yield from arguments.json_string(reader)
        if text is None:
            return False
        call.write(text or "{}")
        return True
