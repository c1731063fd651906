"""From a batch's file to its lines, and from each answer to a line of results."""

import secrets
from collections.abc import Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Raw
from msgspec.json import decode, encode

from admin.batches.models import TOKENS, LineRow
from appliance.access.batch_rows import RowReply
from appliance.access.journal import Usage
from appliance.web.jsonl import Line, NotJsonLinesError, read_lines

MAX_LINES = 50_000
_LONGEST = 16 << 20
_PROMPT_FIELDS = "model lora_path tools instructions messages input prompt"
_PREFIXES = tuple(int(48 * 1.5**step) for step in range(20))


class BadFileError(Exception):
    def __init__(self, code: str, message: str, line: int | None = None) -> None:
        self.entry = {"code": code, "message": message, "line": line, "param": None}


class Result(NamedTuple):
    line: int
    outcome: str
    data: bytes
    tokens: dict[str, int]  # For the batch's `usage`.
    usages: Sequence[Usage] = ()  # For the ledger.


def read_requests(path: Path, endpoint: str) -> Iterator[dict[str, Any]]:
    """The columns of each line. A bad one has its outcome already."""
    seen: dict[bytes, int] = {}
    count, first_fault, has_good = 0, None, False
    try:
        for count, line in enumerate(read_lines(path, _LONGEST), 1):
            if count > MAX_LINES:
                raise BadFileError("too_many_rows", f"a batch takes {MAX_LINES:,} rows: split it")
            given = line.value.get("custom_id") if isinstance(line.value, dict) else None
            custom_id = encode(given if isinstance(given, str) else None)
            key = blake2b(custom_id, digest_size=12).digest()
            if (
                isinstance(given, str)
                and (earlier := seen.setdefault(key, line.number)) != line.number
            ):
                message = f"the custom_id {given[:80]!r} is a duplicate of line {earlier}'s"
                raise BadFileError("duplicate_custom_id", message, line.number)
            columns = {"line": line.number, "custom_id": custom_id}
            if fault := _fault(line, endpoint):
                first_fault = first_fault or (fault, line.number)
                data = unanswered(line.number, custom_id, "invalid_request", fault).data
                yield columns | {"turn": "", "outcome": "failed", "data": data}
            else:
                has_good, body = True, line.value["body"]
                data = bytes(decode(line.text, type=dict[str, Raw])["body"])  # As it was written.
                yield columns | {"turn": _turn(body), "outcome": "", "data": data}
    except NotJsonLinesError as error:
        raise BadFileError("invalid_file_format", str(error)) from None
    if not has_good:
        message, number = first_fault or ("the file is empty", None)
        raise BadFileError("invalid_file_format", f"no row is valid: {message}", number)


def answered(row: LineRow, reply: RowReply) -> Result:
    """The result of a row that has a response. An aborted row has failed, whatever its status."""
    response = {
        "status_code": reply.status,
        "request_id": reply.request_id,
        "body": Raw(reply.body),
    }
    if reply.headers:
        response["headers"] = reply.headers
    error = None
    if reply.status < 400 and any(usage.aborted for usage in reply.usages):
        error = _error(row.line, "request_aborted", "the row was aborted before it had finished")
    outcome = "failed" if error or reply.status >= 400 else "completed"
    data = _spelt(row.line, row.custom_id, response, error)
    return Result(row.line, outcome, data, _tokens(reply), reply.usages)


def stopped(row: LineRow, state: str, reply: RowReply) -> Result:
    """The result of a row that was running when its batch reached `state`."""
    error = _error(row.line, f"batch_{state}", f"the batch was {state} while this row ran")
    data = _spelt(row.line, row.custom_id, None, error)
    return Result(row.line, "stopped", data, _tokens(reply), reply.usages)


def unanswered(line: int, custom_id: bytes, code: str, message: str) -> Result:
    return Result(line, "failed", _spelt(line, custom_id, None, _error(line, code, message)), {})


def _error(line: int, code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": f"line {line}: {message}"}


def _tokens(reply: RowReply) -> dict[str, int]:
    """What the row is charged. Only its response tells how much of that was reasoning."""
    shown = decode(reply.body or b"{}").get("usage") or {}
    output = shown.get("completion_tokens_details") or shown.get("output_tokens_details") or {}
    counts = (
        sum(usage.prompt_tokens for usage in reply.usages),
        sum(usage.cached_tokens for usage in reply.usages),
        sum(usage.completion_tokens for usage in reply.usages),
        output.get("reasoning_tokens", 0),
    )
    return dict(zip(TOKENS, counts, strict=True))


def _spelt(line: int, custom_id: bytes, response: object, error: object) -> bytes:
    head = {"id": f"batch_req_{secrets.token_hex(12)}", "custom_id": Raw(custom_id), "line": line}
    return encode(head | {"response": response, "error": error}) + b"\n"


def _fault(line: Line, endpoint: str) -> str:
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


def _turn(body: dict[str, Any]) -> str:
    """Hashes of ever longer starts of the prompt: as good as sorting by it, and far shorter."""
    text = encode([body.get(name) for name in _PROMPT_FIELDS.split()])
    sizes = [size for size in _PREFIXES if size < len(text)]
    return "".join(blake2b(text[:size], digest_size=2).hexdigest() for size in sizes)
