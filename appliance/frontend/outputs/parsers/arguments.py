"""Parsers for a tool call's arguments: as JSON, as tags, or as literals.

Each writes them to its call as JSON, and returns whether it reached their end.
"""

import ast
import re
import warnings
from collections.abc import Callable, Collection
from functools import partial
from types import MappingProxyType

from pydantic_core import from_json

from appliance.frontend.inputs.constraints.references import json_type
from appliance.frontend.outputs.parsers.parts import CallWriter
from appliance.frontend.outputs.parsers.reader import ParseStep, Reader, Sink
from appliance.frontend.outputs.parsers.syntax import LiteralArguments, TagArguments, as_json
from appliance.frontend.outputs.parsers.tools import Tool, ValueSchemas

_OUTSIDE_STRINGS = re.compile(r"[\s\w,:.+-]*")
_BETWEEN_STRINGS = re.compile(r"[\s\w,:.+\[\]{}-]*")
_INSIDE_STRING = MappingProxyType({quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"})
_TAG_KEY = re.compile(r'[^<>"\n]*')
_WORD = re.compile(r"[\w.+$-]*")
_PYTHON_CONSTANTS = MappingProxyType({"True": "true", "False": "false", "None": "null"})
_CLOSING_BRACKETS = MappingProxyType({"{": "}", "[": "]", "(": ")"})
_JSON_TYPES = "array", "object", "number", "boolean", "null"  # Those that are never raw text.
_MAX_DEPTH = 64


def json_arguments(reader: Reader, call: CallWriter) -> ParseStep[bool]:
    """Parses a JSON object, whose text is passed on as it comes."""
    yield from reader.take_space()
    if not (yield from reader.take("{")):
        return False
    space = yield from reader.take_space()
    call.write("{" + space)
    if not (yield from reader.peek('"', "}")):
        return False
    call.commit()
    depth = 1
    while depth:
        yield from reader.take_while(_OUTSIDE_STRINGS, call.write)
        mark = yield from reader.take('"', "{", "}", "[", "]")
        if not mark:
            return False
        call.write(mark)
        if mark != '"':
            depth += 1 if mark in "{[" else -1
        elif not (yield from _rest_of_string(reader, mark, call.write)):
            return False
    return True


def json_string(reader: Reader) -> ParseStep[str | None]:
    """Parses one JSON string, and returns its value."""
    pieces = ['"']
    if (yield from reader.take('"')) and (yield from _rest_of_string(reader, '"', pieces.append)):
        return _unquoted("".join(pieces))
    return None


def tag_arguments(
    reader: Reader, call: CallWriter, tool: Tool, tags: TagArguments, end: str
) -> ParseStep[bool]:
    """Parses arguments that each stand in a tag. `end` is the word that follows the last."""
    parse = partial(_tag_members, reader, tags, end)
    if tags.between_json:  # The tags say which values are strings.
        return (yield from parse(tool.schemas, call.stream))
    return (yield from by_alternative(reader, tool.schemas, call.stream, parse))


def by_alternative(
    reader: Reader,
    schemas: ValueSchemas,
    write: Sink,
    parse: Callable[[ValueSchemas, Sink], ParseStep[bool]],
) -> ParseStep[bool]:
    """Parses an object or array with the types of the first alternative that it then satisfies.

    Any member may settle which that is, so nothing is sent before the end if there are several.
    """
    start = reader.position
    *alternatives, whole = schemas.readings()
    for alternative in alternatives:
        pieces: list[str] = []
        if (yield from parse(alternative, pieces.append)):
            text = "".join(pieces)
            if not alternative.refuse(text):
                write(text)
                return True
        reader.position = start
    return (yield from parse(whole, write))


def literal_arguments(reader: Reader, call: CallWriter, style: LiteralArguments) -> ParseStep[bool]:
    """Parses arguments that are written as a programming language's literals.

    Any value could yet turn out to be an expression, so nothing is sent before the end.
    """
    if not (yield from reader.take(style.opening)):
        return False
    members = yield from _literal_items(reader, style, style.closing, style.assign, _MAX_DEPTH)
    if members is None:
        return False
    call.write(f"{{{members}}}")
    return True


def _try_any(reader: Reader, literals: list[str]) -> ParseStep[bool]:
    for literal in literals:
        if (yield from reader.try_words(literal)):
            return True
    return False


def _rest_of_string(reader: Reader, quote: str, sink: Sink) -> ParseStep[bool]:
    """Passes on a string's text from after its opening quote through its closing one."""
    while True:
        yield from reader.take_while(_INSIDE_STRING[quote], sink)
        mark = yield from reader.take_character()
        if not mark:
            return False
        sink(mark)
        if mark == quote:
            return True
        escaped = yield from reader.take_character()
        sink(escaped)


def _tag_members(
    reader: Reader, tags: TagArguments, end: str, parameters: ValueSchemas, write: Sink
) -> ParseStep[bool]:
    separator = "{"
    while (yield from reader.try_words(tags.before)):
        key = (yield from reader.take_while(_TAG_KEY)).strip()
        schemas = parameters.member(key)
        if tags.between_json and (yield from _try_any(reader, tags.betweens_for(None))):
            types = {*_JSON_TYPES}
        elif key and (yield from reader.take_words(tags.between)):
            types = {"string"} if tags.between_json else schemas.types
        else:
            return False
        write(f"{separator}{as_json(key)}: ")
        if not (yield from _tag_value(reader, write, tags, types, schemas.refuse)):
            return False
        separator = ", "
    yield from reader.take_space()
    if not (yield from reader.peek(end)):
        return False
    write("{}" if separator == "{" else "}")
    return True


def _tag_value(
    reader: Reader,
    write: Sink,
    tags: TagArguments,
    types: set[str],
    refuses: Callable[[str], bool],
) -> ParseStep[bool]:
    """Parses the raw text of one value. Only one that must be a string is streamed."""

    def write_escaped(text: str) -> None:
        write(as_json(text)[1:-1])

    ends = {tags.pad + tags.after.strip(), tags.after.strip()}
    yield from reader.take(tags.pad)
    if types == {"string"}:
        write('"')
        if not (yield from reader.take_through(ends, write_escaped)):
            return False
        write('"')
        return True
    text = yield from raw_text(reader, types, refuses, ends)
    if text is None:
        return False
    yield from reader.take(*ends)
    write(raw_text_as_json(text, types, refuses))
    return True


def raw_text(
    reader: Reader, types: set[str], refuses: Callable[[str], bool], ends: Collection[str]
) -> ParseStep[str | None]:
    """A value's text, up to an end marker. In a value that is JSON, a string may hold one."""
    start = reader.position
    yield from _skip_json_strings(reader, ends)
    pieces = [reader.text[start : reader.position]]
    may_be_text = not types or "string" in types
    is_in_doubt = may_be_text and any(end in pieces[0] for end in ends)
    text = "".join(pieces) if (yield from reader.take_until(ends, pieces.append)) else None
    if is_in_doubt and (text is None or raw_text_as_json(text, types, refuses) == as_json(text)):
        reader.position = start
        pieces.clear()
        return "".join(pieces) if (yield from reader.take_until(ends, pieces.append)) else None
    return text


def _skip_json_strings(reader: Reader, ends: Collection[str]) -> ParseStep[None]:
    """Moves past the last string of a text that reads as JSON so far, if it has one."""
    after_strings = reader.position
    while True:
        yield from reader.take_while(_BETWEEN_STRINGS)
        if (yield from json_string(reader)) is None:
            break
        after_string = reader.position
        yield from reader.take_space()
        if not (yield from reader.peek(",", ":", "]", "}", *ends)):
            break
        after_strings = after_string
    reader.position = after_strings


def raw_text_as_json(text: str, types: set[str], refuses: Callable[[str], bool]) -> str:
    """The text itself if it is JSON of a value that the schema allows, and otherwise a string."""
    as_value = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        value_type = json_type(from_json(as_value, allow_inf_nan=False))
    except ValueError:
        return as_json(text)
    if "string" not in types:
        return as_value
    as_string = as_json(text)
    is_allowed = value_type in types or (value_type == "integer" and "number" in types)
    if value_type == "string" or not is_allowed:
        return as_string
    return as_string if refuses(as_value) and not refuses(as_string) else as_value


def _literal_items(
    reader: Reader, style: LiteralArguments, closing: str, assign: str, depth_left: int
) -> ParseStep[str | None]:
    """The JSON of the values through `closing`, with keys if there is an `assign`."""
    items: list[str] = []
    while not (yield from reader.try_words(closing)):
        key = ""
        if assign:
            yield from reader.take_space()
            name: str | None = yield from reader.take_while(_WORD)
            if not name:
                name = yield from _literal_string(reader, style)
            if not name or not (yield from reader.take_words(assign)):
                return None
            key = f"{as_json(name)}: "
        if not depth_left:
            return None
        value = yield from _literal(reader, style, depth_left - 1)
        if value is None:
            return None
        items.append(key + value)
        if not (yield from reader.take_words(",")) and not (yield from reader.peek(closing)):
            return None
    return ", ".join(items)


def _literal(reader: Reader, style: LiteralArguments, depth_left: int) -> ParseStep[str | None]:
    """The JSON of one literal. A tuple becomes an array."""
    yield from reader.take_space()
    opening = yield from reader.take(*_CLOSING_BRACKETS)
    if opening:
        is_object = opening == "{"
        assign = ":" if is_object else ""
        closing = _CLOSING_BRACKETS[opening]
        items = yield from _literal_items(reader, style, closing, assign, depth_left)
        if items is None:
            return None
        return f"{{{items}}}" if is_object else f"[{items}]"
    word = yield from reader.take_while(_WORD)
    if word:
        return _PYTHON_CONSTANTS.get(word, word)  # A word that is not JSON fails the whole call.
    text = yield from _literal_string(reader, style)
    return None if text is None else as_json(text)


def _literal_string(reader: Reader, style: LiteralArguments) -> ParseStep[str | None]:
    quote = yield from reader.take('"', "'", style.quote)
    if not quote:
        return None
    pieces: list[str] = []
    if quote == style.quote:
        is_closed = yield from reader.take_through([quote], pieces.append)
        return "".join(pieces) if is_closed else None
    if not (yield from _rest_of_string(reader, quote, pieces.append)):
        return None
    return _unquoted(quote + "".join(pieces))


def _unquoted(literal: str) -> str | None:
    """The value of a string as JSON or Python writes it, or None if it is invalid."""
    try:
        text: str = from_json(literal)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of an unknown escape.
                text = ast.literal_eval(literal.replace("\n", "\\n"))
            text.encode()  # Raises for a lone surrogate.
        except (ValueError, SyntaxError):
            return None
    return text
