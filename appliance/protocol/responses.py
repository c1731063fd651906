"""A stored response or chat completion, as it passes between a frontend and admin."""

from typing import Literal

from msgspec import Raw, Struct

OPEN_STATUSES = ("queued", "in_progress")
Kind = Literal["response", "chat completion"]  # The routes of one kind never find the other.
RESPONSE: Kind = "response"
COMPLETION: Kind = "chat completion"


class ResponseState(Struct, frozen=True):
    """A response and its input, as encoded JSON that is passed on without parsing."""

    status: str
    response: Raw  # A JSON object.
    items: Raw  # A JSON list: all its input, that of earlier responses included, or its messages.


class SavedResponse(Struct, frozen=True):
    """One save of a response. A report of progress leaves out the items, and no other save does."""

    id: str
    tenant: str
    state: ResponseState
    is_first: bool  # Any later save is dropped if the response has gone meanwhile.
    kind: Kind = RESPONSE
    created_at: float | None = None  # A chat completion's `created`, with its fraction.


class CompletionQuery(Struct, frozen=True, kw_only=True):
    """Which of a tenant's chat completions to list or export, and in which order."""

    model: str | None = None
    metadata: dict[str, str] = {}  # A completion must have all of these pairs.
    after: str | None = None
    order: Literal["asc", "desc"] = "asc"
