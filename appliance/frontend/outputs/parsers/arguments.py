"""The three ways to spell arguments. Each parser writes JSON, and says if it reached their end."""

import ast
import re
import warnings
from collections.abc import Callable
from functools import partial
from types import MappingProxyType

from pydantic_core import from_json

from appliance.frontend.inputs.constraints.references import kind_of
from appliance.frontend.outputs.parsers.formats import LiteralArguments, TagArguments, as_json
from appliance.frontend.outputs.parsers.parts import CallWriter
from appliance.frontend.outputs.parsers.reader import Reader, Sink, Step
from appliance.frontend.outputs.parsers.tools import Tool

_OUTSIDE_STRINGS = re.compile(r"[\s\w,:.+-]*")
_INSIDE = MappingProxyType({quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"})
_TAG_KEY = re.compile(r'[^<>"\n]*')
_WORD = re.compile(r"[\w.+$-]*")
_PYTHON = MappingProxyType({"True": "true", "False": "false", "None": "null"})
_MAX_DEPTH = 64


def json_arguments(reader: Reader, call: CallWriter) -> Step[bool]:
    yield from reader.space()
    if not (yield from reader.take("{")):
        return False
    call.write("{" + (yield from reader.space()))
    if not (yield from reader.peek('"', "}")):
        return False
    call.commit()
    depth = 1
    while depth:
        yield from reader.run(_OUTSIDE_STRINGS, call.write)
        if not (mark := (yield from reader.take(*'"{}[]'))):
            return False
        call.write(mark)
        if mark != '"':
            depth += 1 if mark in "{[" else -1
        elif not (yield from _rest_of_string(reader, mark, call.write)):
            return False
    return True


def json_string(reader: Reader) -> Step[str | None]:
    pieces = ['"']
    if (yield from reader.take('"')) and (yield from _rest_of_string(reader, '"', pieces.append)):
        return _unquoted("".join(pieces))
    return None


def tag_arguments(
    reader: Reader, call: CallWriter, tool: Tool, tags: TagArguments, end: str
) -> Step[bool]:
    """`end` is the word that follows the last argument."""
    lead = "{"
    while (yield from reader.maybe(tags.before)):
        key = (yield from reader.run(_TAG_KEY)).strip()
        if tags.between_json and (yield from reader.maybe(tags.between_json)):
            kinds: set[str] = set()
        elif key and (yield from reader.loosely(tags.between)):
            kinds = {"string"} if tags.between_json else tool.kinds(key)
        else:
            return False
        call.write(f"{lead}{as_json(key)}: ")
        call.commit()
        if not (yield from _tag_value(reader, call, tags, kinds, partial(tool.refuses, key))):
            return False
        lead = ", "
    yield from reader.space()
    if not (yield from reader.peek(end)):
        return False
    call.write("{}" if lead == "{" else "}")
    return True


def literal_arguments(reader: Reader, call: CallWriter, style: LiteralArguments) -> Step[bool]:
    """Any value could yet turn out to be an expression, so nothing is sent before the end."""
    if not (yield from reader.take(style.opening)):
        return False
    members = yield from _items(reader, style, style.closing, style.assign, _MAX_DEPTH)
    if members is not None:
        call.write(f"{{{members}}}")
    return members is not None


def _rest_of_string(reader: Reader, quote: str, sink: Sink) -> Step[bool]:
    while True:
        yield from reader.run(_INSIDE[quote], sink)
        if not (mark := (yield from reader.character())):
            return False
        sink(mark)
        if mark == quote:
            return True
        sink((yield from reader.character()))


def _tag_value(
    reader: Reader,
    call: CallWriter,
    tags: TagArguments,
    kinds: set[str],
    refuses: Callable[[str], bool],
) -> Step[bool]:
    ends = {tags.pad + tags.after.strip(), tags.after.strip()}
    yield from reader.take(tags.pad)
    if kinds == {"string"}:
        call.write('"')
        if found := (yield from reader.through(ends, lambda t: call.write(as_json(t)[1:-1]))):
            call.write('"')
    else:
        pieces: list[str] = []
        if found := (yield from reader.through(ends, pieces.append)):
            call.write(_typed("".join(pieces), kinds, refuses))
    return bool(found)


def _typed(text: str, kinds: set[str], refuses: Callable[[str], bool]) -> str:
    """Raw text is JSON if it parses as a value that the schema allows, and otherwise a string."""
    spelt = _PYTHON.get(text.strip(), text.strip())
    try:
        kind = kind_of(from_json(spelt, allow_inf_nan=False))
    except ValueError:
        return as_json(text)
    if "string" not in kinds:
        return spelt
    string = as_json(text)
    fits = kind != "string" and (kind in kinds or (kind == "integer" and "number" in kinds))
    if not fits or (refuses(spelt) and not refuses(string)):
        return string
    return spelt


def _items(
    reader: Reader, style: LiteralArguments, closing: str, assign: str, depth: int
) -> Step[str | None]:
    """Values, with keys if there is an `assign`, up to and with `closing`."""
    items: list[str] = []
    while not (yield from reader.maybe(closing)):
        key = ""
        if assign:
            yield from reader.space()
            name = (yield from reader.run(_WORD)) or (yield from _string(reader, style))
            if not name or not (yield from reader.loosely(assign)):
                return None
            key = f"{as_json(name)}: "
        if not depth or (value := (yield from _literal(reader, style, depth - 1))) is None:
            return None
        items.append(key + value)
        if not (yield from reader.loosely(",")) and not (yield from reader.peek(closing)):
            return None
    return ", ".join(items)


def _literal(reader: Reader, style: LiteralArguments, depth: int) -> Step[str | None]:
    yield from reader.space()
    if opening := (yield from reader.take(*"{[(")):
        closing, assign = "}])"["{[(".index(opening)], ":" if opening == "{" else ""
        items = yield from _items(reader, style, closing, assign, depth)
        return None if items is None else f"{{{items}}}" if assign else f"[{items}]"
    if word := (yield from reader.run(_WORD)):
        return _PYTHON.get(word, word)  # What is no JSON either fails with the whole call.
    text = yield from _string(reader, style)
    return None if text is None else as_json(text)


def _string(reader: Reader, style: LiteralArguments) -> Step[str | None]:
    quote = yield from reader.take('"', "'", style.quote)
    if not quote:
        return None
    pieces: list[str] = []
    if quote == style.quote:
        return "".join(pieces) if (yield from reader.through([quote], pieces.append)) else None
    if not (yield from _rest_of_string(reader, quote, pieces.append)):
        return None
    return _unquoted(quote + "".join(pieces))


def _unquoted(literal: str) -> str | None:
    """Of one string, as JSON or Python writes it."""
    try:
        text: str = from_json(literal)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # Of an unknown escape.
                text = ast.literal_eval(literal.replace("\n", "\\n"))
            text.encode()  # A lone surrogate.
        except (ValueError, SyntaxError):
            return None
    return text
