"""The parser for arguments that are nested XML elements, whose types only their schemas give."""

import re

from appliance.frontend.outputs.parsers.arguments import by_alternative, raw_text, raw_text_as_json
from appliance.frontend.outputs.parsers.parts import CallWriter
from appliance.frontend.outputs.parsers.reader import ParseStep, Reader, Sink
from appliance.frontend.outputs.parsers.syntax import ElementArguments, as_json
from appliance.frontend.outputs.parsers.tools import Tool, ValueSchemas

_KEY = re.compile(r"[^<>\n]*")
_MAX_DEPTH = 64


def element_arguments(
    reader: Reader, call: CallWriter, tool: Tool, style: ElementArguments, end: str
) -> ParseStep[bool]:
    """Writes the arguments to their call as JSON, and returns whether `end` followed them."""

    def parse(schemas: ValueSchemas, write: Sink) -> ParseStep[bool]:
        return _ElementParser(reader, style.prefix, write).arguments(schemas, end)

    return (yield from by_alternative(reader, tool.schemas, call.stream, parse))


class _ElementParser:
    """Passes on elements as JSON, while they are read."""

    def __init__(self, reader: Reader, prefix: str, write: Sink) -> None:
        self._reader = reader
        self._prefix = prefix
        self._opening = f"{prefix}<"
        self._closing = f"{prefix}</"
        self._write = write

    def arguments(self, schemas: ValueSchemas, end: str) -> ParseStep[bool]:
        separator = "{"
        while key := (yield from self.opening_tag()):
            self._write(f"{separator}{as_json(key)}: ")
            if not (yield from self.value(schemas.member(key), _MAX_DEPTH)):
                return False
            separator = ", "
        yield from self._reader.take_space()
        if not (yield from self._reader.peek(end)):
            return False
        self._write("{}" if separator == "{" else "}")
        return True

    def opening_tag(self) -> ParseStep[str]:
        """Takes an opening tag, and returns its name. If none comes next, it takes nothing."""
        reader = self._reader
        start = reader.position
        yield from reader.take_space()
        if (yield from reader.take(self._opening, self._closing)) == self._opening:
            key = yield from reader.take_while(_KEY)
            if key and (yield from reader.take(">")):
                return key
        reader.position = start
        return ""

    def value(self, schemas: ValueSchemas, depth_left: int) -> ParseStep[bool]:
        """Parses an element's content and its closing tag."""
        reader = self._reader
        types = schemas.types
        if types == {"string"}:
            self._write('"')
            if not (yield from reader.take_until([self._closing], self._write_escaped)):
                return False
            self._write('"')
        elif key := (yield from self.opening_tag()):

            def parse(reading: ValueSchemas, write: Sink) -> ParseStep[bool]:
                parser = _ElementParser(reader, self._prefix, write)
                return parser.children(key, reading, depth_left - 1)

            if not (
                depth_left and (yield from by_alternative(reader, schemas, self._write, parse))
            ):
                return False
        else:
            text = yield from raw_text(reader, types, schemas.refuse, [self._closing])
            if text is None:
                return False
            empty = None if text.strip() else _empty_container(schemas)
            self._write(empty or raw_text_as_json(text, types, schemas.refuse))
        if not (yield from reader.take_words(self._closing)):
            return False
        yield from reader.take_while(_KEY)
        return bool((yield from reader.take(">")))

    def children(self, key: str, schemas: ValueSchemas, depth_left: int) -> ParseStep[bool]:
        """Parses an array or an object, from after its first child's opening tag."""
        kinds = schemas.types & {"array", "object"}
        is_array = "array" in kinds if len(kinds) == 1 else key == "item"
        separator = "[" if is_array else "{"
        index = 0
        while key:
            self._write(separator if is_array else f"{separator}{as_json(key)}: ")
            child = schemas.item(index) if is_array else schemas.member(key)
            if not (yield from self.value(child, depth_left)):
                return False
            separator = ", "
            index += 1
            key = yield from self.opening_tag()
        self._write("]" if is_array else "}")
        return True

    def _write_escaped(self, text: str) -> None:
        self._write(as_json(text)[1:-1])


def _empty_container(schemas: ValueSchemas) -> str | None:
    """The array or object that an element without children stands for, unless it is a string."""
    types = schemas.types
    empties = [text for kind, text in (("array", "[]"), ("object", "{}")) if kind in types]
    fallback = None if "string" in types else next(iter(empties), None)
    return next((text for text in empties if not schemas.refuse(text)), fallback)
