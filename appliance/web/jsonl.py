"""Reads JSON Lines as people save them, a line at a time."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json

_PATIENCE = 1000  # Lines with no object among them, after one that looked like another format.


class Line(NamedTuple):
    number: int
    value: Any
    error: str = ""
    text: str = ""


class NotJsonLinesError(ValueError):
    pass


def read_lines(path: Path, longest: int) -> Iterator[Line]:
    """Skips blank lines. Raises NotJsonLinesError if the whole file is of another kind."""
    other_kind, has_object = None, False
    for number, text in _texts(path, longest):
        too_long = Line(number, None, f"it is longer than {longest:,} characters")
        line = too_long if len(text) >= longest else _parsed(number, text)
        other_kind = _kind(text) if other_kind is None else other_kind
        has_object = has_object or isinstance(line.value, dict)
        # An array's last element, on a line of its own, would pass for a row.
        if (
            other_kind
            and not has_object
            and (text == "[" or text.startswith("[{") or number > _PATIENCE)
        ):
            break
        yield line
    if other_kind and not has_object:
        raise NotJsonLinesError(f"the file is {other_kind}: write one JSON object on each line")


def _texts(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    """Of a line that is too long, only the start."""
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
        raw.seek(0)
        errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        file, number = io.TextIOWrapper(raw, encoding, errors), 0
        while text := file.readline(longest):
            number, rest = number + 1, text
            while rest and not rest.endswith("\n"):
                rest = file.readline(longest)
            if kept := text.strip("\ufeff \t\n\0"):
                yield number, text if len(text) == longest else kept


def _kind(first: str) -> str:
    """What a file that begins so may be, other than JSON Lines."""
    if first.startswith("["):
        return "a JSON array"
    if first == "{":
        return "JSON that spans lines"
    if first.startswith(("PK\x03\x04", "\x1f\udc8b")):
        return "an archive or a spreadsheet"
    return "a CSV" if not first.startswith("{") and any(mark in first for mark in ",;\t") else ""


def _parsed(number: int, text: str) -> Line:
    try:
        return Line(number, from_json(text.encode(), allow_inf_nan=False), text=text)
    except UnicodeEncodeError:
        return Line(number, None, "it is not UTF-8 or UTF-16 text: save the file as UTF-8")
    except ValueError as error:
        return Line(number, None, f"it is not valid JSON: {str(error).replace('line 1 ', '')}")
