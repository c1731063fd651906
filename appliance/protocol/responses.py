"""A stored response of the Responses API, as it passes between a frontend and admin."""

from msgspec import Raw, Struct

OPEN_STATUSES = ("queued", "in_progress")


class ResponseState(Struct, frozen=True):
    """A response and its input, as encoded JSON that is passed on without parsing."""

    status: str
    response: Raw  # A JSON object.
    items: Raw  # A JSON list: all its input, that of earlier responses included.


class SavedResponse(Struct, frozen=True):
    """One save of a response. A report of progress leaves out the items, and no other save does."""

    id: str
    tenant: str
    state: ResponseState
    is_first: bool  # Any later save is dropped if the response has gone meanwhile.
