"""The API models of live and recent requests."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from admin.fields import Output, Page


class RequestOut(Output):
    """A request's counts and timings. None of its text is shown."""

    id: str
    request_id: str
    state: Literal["queued", "running", "paused", "done", "aborted"]
    route: str
    offline: bool
    key_id: str
    key_name: str
    tenant: str
    model: str
    arrived_at: datetime
    sequences: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    total_ms: float
    tokenize_ms: float
    queue_ms: float
    prefill_ms: float
    decode_ms: float


class RequestPage(Page[RequestOut]):
    """The longest requests, and the `total` that they were chosen from."""

    total: int


class Quantiles(BaseModel):
    """The median and the 95th percentile."""

    p50: float
    p95: float


class Latency(BaseModel):
    """The latency of the requests that ended in the last minute, up to 4,096 per frontend."""

    requests: int
    first_token_ms: Quantiles | None
    total_ms: Quantiles | None
