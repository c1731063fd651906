"""Control commands. The engine applies each between two steps, and then acknowledges it."""

from typing import Any, Literal

from msgspec import Struct

from appliance.protocol.request import Identity
from appliance.protocol.weights import TrainerAction

CacheTier = Literal["device", "host", "disk"]
PROFILE_DONE = "done"  # The file that the engine writes when a profile ends, with any error.


class FlushCache(Struct, frozen=True, tag=True):
    """Evicts prefixes from the cache. The acknowledgement carries the number of tokens.

    A field that is None matches everything.
    """

    tenant: str | None = None
    adapters: frozenset[str] | None = None  # Digests.
    tiers: frozenset[CacheTier] | None = None

    def covers(self, identity: Identity) -> bool:
        """Whether the prefixes cached under an identity are to be evicted."""
        matches_adapter = self.adapters is None or identity.adapter in self.adapters
        matches_tenant = self.tenant is None or identity.tenant == self.tenant
        return matches_adapter and matches_tenant

    def reaches(self, tier: CacheTier) -> bool:
        return self.tiers is None or tier in self.tiers


class PinAdapters(Struct, frozen=True, tag=True):
    """Replaces the set of pinned LoRA adapters."""

    digests: list[str]


class LocateAdapters(Struct, frozen=True, tag=True):
    """Asks where the adapters are loaded. The acknowledgement carries an `AdapterResidency`."""


class AdapterResidency(Struct, frozen=True):
    """The digests of the adapters in device memory, in host memory, and in use."""

    device: list[str] = []
    host: list[str] = []
    in_use: list[str] = []  # By a request that runs or waits.


class CompileGrammar(Struct, frozen=True, tag=True):
    """Compiles a grammar. The acknowledgement comes once it is in the cache."""

    tag: str  # As in `Constraint`.


class StartProfile(Struct, frozen=True, tag=True):
    """Starts the torch profiler, which writes to `folder`."""

    folder: str
    activities: list[str]
    num_steps: int | None = None
    duration_seconds: float | None = None
    by_stage: bool = False  # Profile prefill and decode steps separately.
    start_step: int = 0
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    """Stops the profile that writes to `folder`."""

    folder: str


class SetLogLevel(Struct, frozen=True, tag=True):
    """Changes the engine's log level."""

    level: str


class RecordExperts(Struct, frozen=True, tag=True):
    """Controls the expert distribution recorder. A dump is acknowledged with its files' names."""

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

# The command is invalid, conflicts with the engine's state, or timed out.
RefusalKind = Literal["bad", "conflict", "late"]


class RefusedError(Exception):
    """The engine refused a command, and changed nothing."""

    def __init__(self, message: str, kind: RefusalKind = "bad") -> None:
        super().__init__(message)
        self.kind = kind


class Command(Struct, frozen=True, tag=True):
    """An action on its way to the engine, with the id that its `Ack` will carry."""

    id: int
    action: Action
    nonce: str = ""  # So that all replicas give a weight version the same id.
    # This replica lacks the others' newest weights, so it cannot apply a partial update.
    has_stale_weights: bool = False


class Ack(Struct, frozen=True, tag=True):
    """The engine's answer to a command: its result, or why it was refused."""

    id: int
    value: Any = None  # As plain data, which `msgspec.convert` gives its type again.
    refusal: tuple[str, RefusalKind] | None = None
