"""Parses the tool calls of any spelling."""

import re

from appliance.frontend.outputs.parsers import arguments
from appliance.frontend.outputs.parsers.formats import CallSyntax, LiteralArguments, TagArguments
from appliance.frontend.outputs.parsers.parts import CallWriter, Part
from appliance.frontend.outputs.parsers.reader import Reader, Step
from appliance.frontend.outputs.parsers.tools import Tool

NAME = re.compile(r"[\w.-]*")
_DIGITS = re.compile(r"\d*")
_ARGUMENT_KEYS, _OTHER_KEYS = ('"arguments"', '"parameters"'), ('"type"', '"id"')


class CallParser:
    def __init__(
        self, reader: Reader, parts: list[Part], tools: dict[str, Tool], is_streamed: bool
    ) -> None:
        self.calls: list[CallWriter] = []
        self._reader = reader
        self._parts = parts
        self._tools = tools
        self._is_streamed = is_streamed

    def section(self, syntax: CallSyntax) -> Step[bool]:
        """Says if it held a call. If not, the reader is where that became clear."""
        reader = self._reader
        if not (yield from reader.loosely(syntax.opening)) or not (yield from self.call(syntax)):
            return False
        while not (syntax.closing and (yield from reader.maybe(syntax.closing))):
            start = reader.at
            yield from reader.maybe(syntax.separator)
            if not (yield from self.call(syntax)):
                reader.at = start
                break
        return True

    def call(self, syntax: CallSyntax, name: str = "") -> Step[bool]:
        """Given a `name`, it begins at the arguments."""
        reader, call = self._reader, CallWriter(self._parts, self._is_streamed)
        if syntax.envelope:
            is_closed = (yield from reader.loosely(syntax.before)) and (
                yield from self._envelope(call)
            )
        else:
            call.name = name or (yield from self._heading(syntax))
            is_closed = call.name in self._tools and (yield from self._arguments(syntax, call))
        if is_closed:
            call.finish()
        if call.is_committed:
            self.calls.append(call)
            for word in syntax.after.split():
                yield from reader.maybe(word)
        return call.is_committed

    def _heading(self, syntax: CallSyntax) -> Step[str]:
        reader = self._reader
        if not (yield from reader.loosely(syntax.before)):
            return ""
        yield from reader.space()
        name = yield from reader.run(NAME)
        if syntax.is_numbered and (yield from reader.take(":")):
            yield from reader.run(_DIGITS)
        return name if (yield from reader.loosely(syntax.between)) else ""

    def _arguments(self, syntax: CallSyntax, call: CallWriter) -> Step[bool]:
        reader, style = self._reader, syntax.arguments
        if isinstance(style, LiteralArguments):
            return (yield from arguments.literal_arguments(reader, call, style))
        end = (syntax.after.split() or [""])[0]
        if isinstance(style, TagArguments):
            tool = self._tools[call.name]
            return (yield from arguments.tag_arguments(reader, call, tool, style, end))
        yield from reader.space()
        if end and (yield from reader.peek(end)):
            call.write("{}")
            return True
        return (yield from arguments.json_arguments(reader, call))

    def _envelope(self, call: CallWriter) -> Step[bool]:
        """The keys may come in any order, and the arguments may be missing, null or a string."""
        reader, has_arguments = self._reader, False
        mark = "," if (yield from reader.loosely("{")) else None
        while mark == ",":
            yield from reader.space()
            key = yield from reader.take('"name"', *_ARGUMENT_KEYS, *_OTHER_KEYS)
            if not key or not (yield from reader.loosely(":")):
                break
            yield from reader.space()
            if key in _ARGUMENT_KEYS:
                if has_arguments or not (yield from self._enveloped_arguments(call)):
                    break
                has_arguments = True
            elif (text := (yield from arguments.json_string(reader))) is None:
                break
            elif key == '"name"':
                if call.name or text not in self._tools:
                    break
                call.name = text
            yield from reader.space()
            mark = yield from reader.take(",", "}")
        if mark == "}" and not has_arguments:
            call.write("{}")
        return mark == "}" or call.is_committed

    def _enveloped_arguments(self, call: CallWriter) -> Step[bool]:
        reader = self._reader
        if (yield from reader.peek("{")):
            return (yield from arguments.json_arguments(reader, call))
        text = (
            "" if (yield from reader.take("null")) else (yield from arguments.json_string(reader))
        )
        if text is not None:
            call.write(text or "{}")
        return text is not None
