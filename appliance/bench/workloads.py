"""The standard workloads."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

_SCHEMA_FIELDS = 80
_FIELDS = (
    {"type": "string", "maxLength": 60},
    {"type": "integer", "minimum": 0, "maximum": 100_000},
    {"type": "boolean"},
    {"enum": ["open", "closed", "unknown"]},
    {"type": "array", "items": {"type": "string", "maxLength": 20}, "maxItems": 3},
)


@dataclass(frozen=True)
class Workload:
    requests: int
    input_tokens: int
    output_tokens: int
    concurrency: int | None = None  # None: all at once.
    shared_prefix: int = 0  # Cached before the clock starts.
    adapters: tuple[str, ...] = ()
    zipf: float | None = None  # The exponent by which they are chosen. None: in turn.
    schemas: int = 0  # Requests are constrained by so many, in turn.

    def schema(self, request: int) -> dict[str, Any] | None:
        """It is too long to finish: a field takes at least four tokens."""
        if not self.schemas:
            return None
        number = request % self.schemas
        choices = random.Random(number).choices(_FIELDS, k=_SCHEMA_FIELDS)
        properties = {f"field_{number}_{index}": kind for index, kind in enumerate(choices)}
        return {"type": "object", "properties": properties, "required": [*properties]}

    def adapter(self, request: int) -> str | None:
        if not self.adapters:
            return None
        if self.zipf is None:
            return self.adapters[request % len(self.adapters)]
        weights = [(rank + 1) ** -self.zipf for rank in range(len(self.adapters))]
        return random.choices(self.adapters, weights)[0]


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "W1": Workload(1, 128, 256),
        "W2": Workload(256, 1024, 256),
        "W3": Workload(128, 64, 256, shared_prefix=4096),
        "W4": Workload(5, 4096, 1, concurrency=1),
        "W5": Workload(256, 1024, 256, concurrency=64),
        "W9": Workload(256, 1024, 256, concurrency=64, schemas=20),
    }
)
