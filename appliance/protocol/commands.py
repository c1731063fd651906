"""Control commands. The engine applies each between two steps, and then acknowledges it."""

from typing import Any, Literal

from msgspec import Struct

from appliance.protocol.request import Identity
from appliance.protocol.weights import TrainerAction

CacheTier = Literal["device", "host", "disk"]
PROFILE_DONE = "done"  # The file that the engine leaves when a session ends, with any error.


class FlushCache(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the number of tokens."""

    tenant: str | None = None
    adapters: frozenset[str] | None = None  # Digests.
    tiers: frozenset[CacheTier] | None = None

    def covers(self, identity: Identity) -> bool:
        is_adapter = self.adapters is None or identity.adapter in self.adapters
        return is_adapter and self.tenant in (None, identity.tenant)

    def reaches(self, tier: CacheTier) -> bool:
        return self.tiers is None or tier in self.tiers


class PinAdapters(Struct, frozen=True, tag=True):
    """All that are pinned, by digest."""

    digests: list[str]


class LocateAdapters(Struct, frozen=True, tag=True):
    """Its acknowledgement carries a `Residency`."""


class AdapterResidency(Struct, frozen=True):
    device: list[str] = []
    host: list[str] = []
    in_use: list[str] = []  # By a request that runs or waits.


class CompileGrammar(Struct, frozen=True, tag=True):
    """It is acknowledged once the grammar is in the cache."""

    tag: str


class StartProfile(Struct, frozen=True, tag=True):
    folder: str
    activities: list[str]
    num_steps: int | None = None
    duration_seconds: float | None = None
    by_stage: bool = False
    start_step: int = 0
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    folder: str


class SetLogLevel(Struct, frozen=True, tag=True):
    level: str


class RecordExperts(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the names of the files that a dump wrote."""

    action: Literal["start", "stop", "dump"]


Action = (
    FlushCache
    | PinAdapters
    | LocateAdapters
    | CompileGrammar
    | StartProfile
    | StopProfile
    | SetLogLevel
    | RecordExperts
    | TrainerAction
)


RefusalKind = Literal["bad", "conflict", "late"]


class RefusedError(Exception):
    """The command has changed nothing."""

    def __init__(self, message: str, kind: RefusalKind = "bad") -> None:
        super().__init__(message)
        self.kind = kind


class Command(Struct, frozen=True, tag=True):
    id: int
    action: Action
    nonce: str = ""  # So that all replicas give a weight version the same id.
    has_stale_weights: bool = (
        False  # This replica lacks the others' weights, so no part can go on top.
    )


class Ack(Struct, frozen=True, tag=True):
    id: int
    value: Any = None  # As plain data, which `msgspec.convert` gives its type again.
    refusal: tuple[str, RefusalKind] | None = None
