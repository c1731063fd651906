"""Reads JSON Lines as people save them, a line at a time."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import from_json


class Line(NamedTuple):
    number: int
    value: Any
    fault: str = ""


class NotJsonLinesError(ValueError):
    pass


def read_lines(path: Path, longest: int) -> Iterator[Line]:
    """Skips blank lines. Raises NotJsonLinesError if the whole file is of another kind."""
    with path.open("rb") as raw:
        encoding = _encoding(raw.read(4))
        raw.seek(0)
        errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
        file, number, is_first = io.TextIOWrapper(raw, encoding, errors), 0, True
        try:
            while text := file.readline(longest):
                number += 1
                is_cut = len(text) == longest and not text.endswith("\n")
                if text := text.strip("\ufeff \t\n\0"):
                    if is_first:
                        _check_kind(text)
                    is_first = False
                    too_long = Line(number, None, f"it is longer than {longest:,} characters")
                    yield too_long if is_cut else _parsed(number, text)
                while is_cut and (rest := file.readline(longest)):
                    is_cut = not rest.endswith("\n")
        except UnicodeDecodeError:
            raise NotJsonLinesError(f"the file ends inside a {encoding} character") from None


def _encoding(start: bytes) -> str:
    if start[:2] == b"\xff\xfe" or start[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if start[:2] == b"\xfe\xff" or start[:1] == b"\0" else "utf-8"


def _check_kind(first: str) -> None:
    mend = "write one JSON object on each line (JSONL)"
    if first.startswith("["):
        raise NotJsonLinesError(f"the file is a JSON array: {mend}")
    if first == "{":
        raise NotJsonLinesError(f"the file is JSON that spans lines: {mend}")
    if first.startswith(("PK\x03\x04", "\x1f\udc8b")):
        raise NotJsonLinesError(f"the file is an archive or a spreadsheet: {mend}")
    if not first.startswith("{") and "{" not in first[:20] and any(s in first for s in ",;\t"):
        raise NotJsonLinesError(f"the file is a CSV: {mend}")


def _parsed(number: int, text: str) -> Line:
    try:
        return Line(number, from_json(text.encode(), allow_inf_nan=False))
    except UnicodeEncodeError:
        return Line(number, None, "it is not UTF-8 or UTF-16 text: save the file as UTF-8")
    except ValueError as error:
        return Line(number, None, f"it is not valid JSON: {str(error).replace('line 1 ', '')}")
