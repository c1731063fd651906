"""The standard workloads."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class Workload:
    requests: int
    input_tokens: int
    output_tokens: int
    concurrency: int | None = None  # None: all at once.
    shared_prefix: int = 0  # Cached before the clock starts.
    adapters: tuple[str, ...] = ()
    zipf: float | None = None  # The exponent by which they are chosen. None: in turn.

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
    }
)
