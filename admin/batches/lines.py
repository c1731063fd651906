"""Reads and validates the lines of a batch's input file."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any

from msgspec import Raw
from msgspec.json import decode, encode

from admin.batches.results import unanswered
from appliance.web.jsonl import Line, NotJsonLinesError, read_lines

MAX_LINES = 50_000
_MAX_LINE_BYTES = 16 << 20
_PROMPT_FIELDS = "model lora_path tools instructions messages input prompt"
_PREFIX_LENGTHS = tuple(int(48 * 1.5**step) for step in range(20))


class BadFileError(Exception):
    """An error that fails a whole batch. `entry` goes into the batch's `errors`."""

    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        self.entry = {"code": code, "message": message, "line": line, "param": None}


def read_requests(path: Path, endpoint: str) -> Iterator[dict[str, Any]]:
    """Yields the `LineRow` columns of each line. An invalid line has its outcome already."""
    line_by_custom_id: dict[bytes, int] = {}  # By hash, since an id may be long.
    first_error = None
    has_valid_row = False
    try:
        for count, line in enumerate(read_lines(path, _MAX_LINE_BYTES), 1):
            if count > MAX_LINES:
                raise BadFileError("too_many_rows", f"a batch takes {MAX_LINES:,} rows: split it")
            custom_id = _unique_custom_id(line, line_by_custom_id)
            columns = {"line": line.number, "custom_id": custom_id}
            if message := _line_error(line, endpoint):
                first_error = first_error or (message, line.number)
                data = unanswered(line.number, custom_id, "invalid_request", message).data
                yield columns | {"turn": "", "outcome": "failed", "data": data}
            else:
                has_valid_row = True
                data = bytes(decode(line.text, type=dict[str, Raw])["body"])  # As it was written.
                yield columns | {"turn": _sort_key(line.value["body"]), "outcome": "", "data": data}
    except NotJsonLinesError as error:
        raise BadFileError("invalid_file_format", str(error)) from None
    if not has_valid_row:
        message, number = first_error or ("the file is empty", None)
        raise BadFileError("invalid_file_format", f"no row is valid: {message}", number)


def first_model(path: Path) -> str:
    """The `model` of a file's first row, or nothing. Faults are left for `read_requests`."""
    with suppress(NotJsonLinesError, FileNotFoundError):
        match next(iter(read_lines(path, _MAX_LINE_BYTES)), None):
            case Line(value={"body": {"model": str(model)}}) if model.isprintable():
                return model
    return ""


def _unique_custom_id(line: Line, line_by_custom_id: dict[bytes, int]) -> bytes:
    """A line's `custom_id` as JSON, or null. A duplicate fails the whole file."""
    given = line.value.get("custom_id") if isinstance(line.value, dict) else None
    if not isinstance(given, str):
        return b"null"
    custom_id = encode(given)
    hashed = blake2b(custom_id, digest_size=12).digest()
    first_line = line_by_custom_id.setdefault(hashed, line.number)
    if first_line != line.number:
        message = f"the custom_id {given[:80]!r} is a duplicate of line {first_line}'s"
        raise BadFileError("duplicate_custom_id", message, line.number)
    return custom_id


def _line_error(line: Line, endpoint: str) -> str:
    """Why a line is not a valid request, or an empty string if it is one."""
    row = line.value
    if line.error or not isinstance(row, dict):
        return line.error or "it is not a JSON object"
    if not (isinstance(row.get("custom_id"), str) and row["custom_id"]):
        return "it needs a custom_id, as a string"
    if row.get("method", "POST") not in ("POST", "post") or row.get("url", endpoint) != endpoint:
        return f"its method and url must be POST and {endpoint}, the batch's endpoint"
    if not isinstance(row.get("body"), dict):
        return "it needs a body, as an object"
    if row["body"].get("stream") or row["body"].get("background"):
        return "a row can be neither streamed nor run in the background"
    return ""


def _sort_key(body: dict[str, Any]) -> str:
    """A key under which prompts with a common prefix sort together, for the prefix cache.

    It joins hashes of ever longer prefixes: as good as sorting by the prompt, and far shorter.
    """
    text = encode([body.get(name) for name in _PROMPT_FIELDS.split()])
    sizes = [size for size in _PREFIX_LENGTHS if size < len(text)]
    return "".join(blake2b(text[:size], digest_size=2).hexdigest() for size in sizes)
