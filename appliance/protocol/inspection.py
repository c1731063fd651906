"""The frontends' reports on their requests, for admin. None holds a prompt or an output."""

from typing import Literal

from msgspec import Struct

# The names of the functions that admin can call in each frontend.
LIVE = "live"
SLOWEST = "slowest"
LATENCIES = "latencies"
ABORT = "abort one"
RECENT_SECONDS = 900  # How far back `SLOWEST` and `LATENCIES` look.


class RequestView(Struct, frozen=True):
    """One request as the admin API shows it: who sent it, its size, and where its time went."""

    id: str
    request_id: str  # In its header, its log line and its trace. The client may have chosen it.
    state: Literal["queued", "running", "done", "aborted"]
    route: str
    offline: bool
    key_id: str
    key_name: str
    tenant: str
    model: str
    arrived_at: float
    sequences: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    total_ms: float
    tokenize_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float
