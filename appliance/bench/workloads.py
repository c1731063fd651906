"""The standard workloads."""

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


WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "W1": Workload(1, 128, 256),
        "W2": Workload(256, 1024, 256),
        "W3": Workload(128, 64, 256, shared_prefix=4096),
        "W4": Workload(5, 4096, 1, concurrency=1),
        "W5": Workload(256, 1024, 256, concurrency=64),
    }
)
