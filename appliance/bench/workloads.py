"""The standard workloads."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from appliance.bench.client import GREEDY, Decoding

_FIELDS_PER_SCHEMA = 80
_FIELD_TYPES = (
    {"type": "string", "maxLength": 60},
    {"type": "integer", "minimum": 0, "maximum": 100_000},
    {"type": "boolean"},
    {"enum": ["open", "closed", "unknown"]},
    {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A set of requests with fixed lengths, and how they are sent."""

    requests: int
    input_tokens: int
    output_tokens: int
    concurrency: int | None = None  # Of requests, so sessions take turns. None: no limit.
    request_rate: float | None = None  # Of Poisson arrivals, each second. None: all at once.
    group_size: int = 1  # The number of consecutive requests that have the same prompt.
    decoding: Decoding = GREEDY
    shared_prefix: int = 0  # Tokens, which are cached before the clock starts.
    adapters: tuple[str, ...] = ()
    zipf: float | None = None  # The Zipf exponent by which adapters are chosen. None: round robin.
    schemas: int = 0  # The number of JSON schemas that constrain the requests, round robin.
    # Each request begins a session. A later turn adds the last reply and `turn_tokens` more.
    turns: int = 1
    turn_tokens: int = 0

    @property
    def num_prompt_tokens(self) -> int:
        """Of all turns of all sessions, with those that are cached."""
        first = self.shared_prefix + self.input_tokens
        growth = self.output_tokens + self.turn_tokens
        return self.requests * sum(first + turn * growth for turn in range(self.turns))

    def schema(self, request_index: int) -> dict[str, Any] | None:
        """A request's JSON schema, which is too long to finish: a field takes 4 tokens or more."""
        if not self.schemas:
            return None
        number = request_index % self.schemas
        choices = random.Random(number).choices(_FIELD_TYPES, k=_FIELDS_PER_SCHEMA)
        properties = {f"field_{number}_{index}": kind for index, kind in enumerate(choices)}
        return {"type": "object", "properties": properties, "required": [*properties]}

    def adapter(self, request_index: int) -> str | None:
        """The name of a request's adapter, or None for the base model."""
        if not self.adapters:
            return None
        if self.zipf is None:
            return self.adapters[request_index % len(self.adapters)]
        weights = [(rank + 1) ** -self.zipf for rank in range(len(self.adapters))]
        return random.choices(self.adapters, weights)[0]


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "W1": Workload(requests=1, input_tokens=128, output_tokens=256),
        "W2": Workload(requests=256, input_tokens=1024, output_tokens=256),
        "W3": Workload(requests=128, input_tokens=64, output_tokens=256, shared_prefix=4096),
        "W4": Workload(requests=5, input_tokens=4096, output_tokens=1, concurrency=1),
        "W5": Workload(requests=256, input_tokens=1024, output_tokens=256, concurrency=64),
        "W9": Workload(
            requests=256, input_tokens=1024, output_tokens=256, concurrency=64, schemas=20
        ),
        "W10": Workload(
            requests=16,
            input_tokens=6000,
            output_tokens=200,
            shared_prefix=10_000,
            turns=6,
            turn_tokens=2000,
        ),
        "W11": Workload(requests=32, input_tokens=8192, output_tokens=1024, concurrency=16),
        "W12": Workload(
            requests=256,
            input_tokens=1024,
            output_tokens=256,
            concurrency=64,
            decoding=Decoding(
                {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
            ),
        ),
        "W13": Workload(requests=32, input_tokens=1024, output_tokens=256, concurrency=8),
        "W14": Workload(
            requests=256,
            input_tokens=512,
            output_tokens=1024,
            group_size=8,
            decoding=Decoding({"temperature": 1.0}, has_logprobs=True, is_streamed=False),
        ),
    }
)
