"""JSON that takes one line: read from files as people save them, and written for any reader."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.json import encode
from pydantic_core import from_json

# If a file's first line looks like another format, reading gives up after so many with no object.
_MAX_LINES_WITHOUT_OBJECT = 1000
# JSON allows these in a string, but `str.splitlines` and httpx's `iter_lines` end a line at each.
_LINE_BREAK_ESCAPES = tuple(
    (chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)
)


class Line(NamedTuple):
    """One line of a file: its parsed value and its text, or else why it could not be parsed."""

    number: int
    value: Any
    error: str = ""
    text: str = ""


class NotJsonLinesError(ValueError):
    """The whole file is in another format, such as a JSON array or CSV."""


def encode_on_one_line(value: object) -> bytes:
    """Encodes JSON with no character that a reader could take for the end of a line."""
    data = encode(value)
    if not data.isascii():
        for line_break, escape in _LINE_BREAK_ESCAPES:
            data = data.replace(line_break, escape)
    return data


def read_lines(path: Path, max_length: int) -> Iterator[Line]:
    """Parses each line that is not blank. Raises NotJsonLinesError for a file of another kind."""
    other_format = None
    has_object = False
    for number, text in _numbered_lines(path, max_length):
        line = _parse_line(number, text, max_length)
        if other_format is None:
            other_format = _guess_other_format(text)
        has_object = has_object or isinstance(line.value, dict)
        # An array's last element, on a line of its own, would pass for a row.
        opens_array = text == "[" or text.startswith("[{")
        if other_format and not has_object and (opens_array or number > _MAX_LINES_WITHOUT_OBJECT):
            break
        yield line
    if other_format and not has_object:
        raise NotJsonLinesError(f"the file is {other_format}: write one JSON object on each line")


def _numbered_lines(path: Path, max_length: int) -> Iterator[tuple[int, str]]:
    """The stripped lines that are not blank. One that is too long is cut to `max_length`."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        file = io.TextIOWrapper(raw, encoding, errors)
        number = 0
        while text := file.readline(max_length):
            number += 1
            skipped = text
            while skipped and not skipped.endswith("\n"):
                skipped = file.readline(max_length)
            if stripped := text.strip("\ufeff \t\n\0"):
                yield number, text if len(text) == max_length else stripped


def _guess_other_format(first_line: str) -> str:
    """What a file with this first line may be, other than JSON Lines. "" if nothing suggests it."""
    if first_line.startswith("["):
        return "a JSON array"
    if first_line == "{":
        return "JSON that spans lines"
    if first_line.startswith(("PK\x03\x04", "\x1f\udc8b")):
        return "an archive or a spreadsheet"
    if not first_line.startswith("{") and any(mark in first_line for mark in ",;\t"):
        return "a CSV"
    return ""


def _parse_line(number: int, text: str, max_length: int) -> Line:
    if len(text) >= max_length:
        return Line(number, None, f"it is longer than {max_length:,} characters")
    try:
        return Line(number, from_json(text.encode(), allow_inf_nan=False), text=text)
    except UnicodeEncodeError:
        return Line(number, None, "it is not UTF-8 or UTF-16 text: save the file as UTF-8")
    except ValueError as error:
        return Line(number, None, f"it is not valid JSON: {str(error).replace('line 1 ', '')}")
