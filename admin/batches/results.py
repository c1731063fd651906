"""Builds the lines of a batch's output and error files."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Raw
from msgspec.json import decode

from admin.batches.models import LineRow
from appliance.access.batch_rows import RowReply
from appliance.access.journal import Usage
from appliance.web.jsonl import encode_on_one_line


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of one row, with the line to write for it and what it is charged."""

    line: int
    outcome: str
    data: bytes
    tokens: dict[str, int] = field(default_factory=dict)  # For the batch's `usage`.
    usages: Sequence[Usage] = ()  # For the usage ledger.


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
    return Result(
        line=row.line,
        outcome="failed" if error or reply.status >= 400 else "completed",
        data=_encode_line(row.line, row.custom_id, response=response, error=error),
        tokens=_tokens(reply),
        usages=reply.usages,
    )


def stopped(row: LineRow, status: str, reply: RowReply) -> Result:
    """The result of a row that was running when its batch was `cancelled` or `expired`."""
    error = _error(row.line, f"batch_{status}", f"the batch was {status} while this row ran")
    return Result(
        line=row.line,
        outcome="stopped",
        data=_encode_line(row.line, row.custom_id, error=error),
        tokens=_tokens(reply),
        usages=reply.usages,
    )


def unanswered(line: int, custom_id: bytes, code: str, message: str) -> Result:
    """The result of a row that has failed with no response, and is charged nothing."""
    data = _encode_line(line, custom_id, error=_error(line, code, message))
    return Result(line=line, outcome="failed", data=data)


def _error(line: int, code: str, message: str) -> dict[str, str]:
    return {"code": code, "message": f"line {line}: {message}"}


def _tokens(reply: RowReply) -> dict[str, int]:
    """What the row is charged. Only its response tells how much of that was reasoning."""
    reported = decode(reply.body or b"{}").get("usage") or {}
    details = (
        reported.get("completion_tokens_details") or reported.get("output_tokens_details") or {}
    )
    return {
        "input_tokens": sum(usage.prompt_tokens for usage in reply.usages),
        "cached_tokens": sum(usage.cached_tokens for usage in reply.usages),
        "output_tokens": sum(usage.completion_tokens for usage in reply.usages),
        "reasoning_tokens": details.get("reasoning_tokens", 0),
    }


def _encode_line(line: int, custom_id: bytes, *, response: object = None, error: object) -> bytes:
    fields = {
        "id": f"batch_req_{secrets.token_hex(12)}",
        "custom_id": Raw(custom_id),
        "line": line,
        "response": response,
        "error": error,
    }
    return encode_on_one_line(fields) + b"\n"
