"""What admin asks the fronts about their requests. None of it holds a prompt or an output."""

from typing import Literal

from msgspec import Struct

# The names under which each front shares a function.
LIVE, SLOWEST, LATENCIES, ABORT = "live", "slowest", "latencies", "abort one"
RECENT_SECONDS = 900


class RequestView(Struct, frozen=True):
    id: str
    request_id: str  # Of its header, its log line and its trace. Its caller may have chosen it.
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
