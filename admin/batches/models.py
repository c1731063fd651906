"""The tables and request bodies of the Batch API."""

from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Text
from admin.files.models import KEPT_SECONDS, Lifetime
from appliance.web.fields import Metadata

Endpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/responses"]
UNFINISHED = ("validating", "in_progress", "finalizing", "cancelling")
_TIMED_STATUSES = (*UNFINISHED[1:], "completed", "failed", "expired", "cancelled")


class BatchRow(Table, table=True):
    """A batch, with its status and counts."""

    __tablename__ = "batches"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    tenant: str = Field(index=True)
    key_id: str
    endpoint: str
    input_file_id: str
    output_file_id: str | None = None
    error_file_id: str | None = None
    output_seconds: int
    status: str = Field(index=True)
    created_at: float = Field(sa_type=sa.Double)
    expires_at: float = Field(sa_type=sa.Double)
    reached: dict[str, int] = Field(sa_type=sa.JSON)  # When each status was reached.
    counts: dict[str, int] = Field(sa_type=sa.JSON)  # Of rows by outcome, and of tokens by kind.
    errors: list[dict[str, Any]] = Field(sa_type=sa.JSON)
    labels: dict[str, str] = Field(sa_type=sa.JSON)  # OpenAI's `metadata`.
    model: str | None = None  # That of the appliance that accepted it.
    runner: str | None = None  # The `start_id` of the one that runs it.

    def to_openai(self) -> dict[str, Any]:
        """The batch as OpenAI's `batch` object."""
        names = {"id", "endpoint", "input_file_id", "output_file_id", "error_file_id", "status"}
        input_tokens = self.counts.get("input_tokens", 0)
        cached_tokens = self.counts.get("cached_tokens", 0)
        output_tokens = self.counts.get("output_tokens", 0)
        reasoning_tokens = self.counts.get("reasoning_tokens", 0)
        return {
            **self.model_dump(include=names),
            **{f"{status}_at": self.reached.get(status) for status in _TIMED_STATUSES},
            "object": "batch",
            "completion_window": "24h",
            "created_at": int(self.created_at),
            "expires_at": int(self.expires_at),
            "errors": {"object": "list", "data": self.errors} if self.errors else None,
            "metadata": self.labels or None,
            "request_counts": {
                name: self.counts.get(name, 0) for name in ("total", "completed", "failed")
            },
            "usage": {
                "input_tokens": input_tokens,
                "input_tokens_details": {"cached_tokens": cached_tokens},
                "output_tokens": output_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": input_tokens + output_tokens,
            },
        }


class LineRow(Table, table=True):
    """One request of a batch that has not finished."""

    __tablename__ = "batch_lines"
    __table_args__ = (sa.Index("ix_batch_lines_turn", "batch_id", "outcome", "turn", "line"),)

    batch_id: str = Field(primary_key=True)
    line: int = Field(primary_key=True)
    turn: str  # The sort key, by which lines with a common prefix run together.
    outcome: str  # Empty, `completed`, `failed`, or `stopped` by a cancel or by expiry.
    custom_id: bytes  # As JSON, like the next.
    data: bytes  # The request's body; and once there is an outcome, the line to write.


class Expiry(Input):
    """How long a batch's output files are kept."""

    anchor: Literal["created_at"] = "created_at"
    seconds: Lifetime = KEPT_SECONDS


class NewBatch(Input):
    """OpenAI's request to create a batch."""

    input_file_id: Text
    endpoint: Endpoint
    completion_window: Literal["24h"] = "24h"
    metadata: Metadata | None = None
    output_expires_after: Annotated[Expiry, pydantic.BeforeValidator(lambda v: v or {})] = Expiry()
