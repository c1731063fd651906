"""The commands of trainers. The engine works on each in a thread, and may refuse it."""

from typing import Literal

from msgspec import Struct

# What becomes of the requests that have arrived when new weights are committed.
Running = Literal["wait", "abort", "recompute", "in_place"]
PauseMode = Literal["abort", "retract", "in_place"]
Memory = Literal["weights", "kv_cache", "cuda_graph"]
Backend = Literal["nccl", "gloo"]


class Version(Struct, frozen=True):
    id: str
    label: str
    origin: str  # A hash of what the appliance started with.
    source: str
    created_at: float
    checksum: str | None = None  # That of dummy weights is computed only on demand.
    # Sets of files, newest first, over the first weights. None if it cannot be read again.
    recipe: list[list[str]] | None = None


class Files(Struct, frozen=True, tag=True):
    name: str
    paths: list[str]


class Payload(Struct, frozen=True, tag=True):
    """A request's tensors, in a file that goes when the request ends."""

    path: str
    pickled: bool


class Broadcast(Struct, frozen=True, tag=True):
    """As the trainer announced it. Nothing is checked yet, since it will send in any case."""

    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    format: str | None = None


class Restore(Struct, frozen=True, tag=True):
    version: Version
    # With the id of the version that it is to replace, it yields to trainers: it is refused as a
    # conflict if another version is active by then, or if a trainer is at work.
    replaces: str | None = None


class UpdateWeights(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the `Version`, or None if it waits in a transaction."""

    source: Files | Payload | Broadcast | Restore | None  # None changes only the label.
    label: str | None = None
    # None is "wait", unless generation is stopped at the commit: then it is "in_place".
    running: Running | None = None
    then_pause: bool = False
    refusal: str | None = None  # It fails for this reason, once its broadcasts have been received.


class FailUpdate(Struct, frozen=True, tag=True):
    """A call has failed, perhaps before it got here. That fails the open transaction, if any."""

    reason: str


class BeginUpdate(Struct, frozen=True, tag=True):
    pass


class EndUpdate(Struct, frozen=True, tag=True):
    pass


class Pause(Struct, frozen=True, tag=True):
    mode: PauseMode


class Continue(Struct, frozen=True, tag=True):
    pass


class Hold(Struct, frozen=True, tag=True):
    is_on: bool


class Ping(Struct, frozen=True, tag=True):
    """A command that does nothing. Its acknowledgement shows that earlier messages have arrived."""


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the bytes."""

    tags: frozenset[Memory]


class ResumeMemory(Struct, frozen=True, tag=True):
    tags: frozenset[Memory]


class JoinGroup(Struct, frozen=True, tag=True):
    name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: Backend
    timeout_seconds: float


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class GroupState(Struct, frozen=True):
    status: Literal["joining", "ready", "failed", "lost"]
    error: str | None = None


class ListGroups(Struct, frozen=True, tag=True):
    """Its acknowledgement carries a `GroupState` for each name."""


class ListVersions(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the first `Version`, those not yet stored, and the latest."""

    with_checksum: bool = False


class ForgetVersions(Struct, frozen=True, tag=True):
    """A notice that these versions are in the database, so the engine need not keep them."""

    ids: list[str]


class ReadWeight(Struct, frozen=True, tag=True):
    name: str
    rows: int


class CheckWeights(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the checksum."""

    action: Literal["checksum", "snapshot", "compare"]


class State(Struct, frozen=True):
    """What these commands change."""

    weight_version: str = ""
    version_id: str = ""
    staged_version: str | None = None
    warning: str | None = None  # Set while it serves other weights than were active at its start.
    paused: bool = False
    released: frozenset[Memory] = frozenset()
    changed_at: float = 0  # When this version became the active one.
    aborted_before: float = 0  # Requests that arrived earlier must end. On the monotonic clock.


Change = (
    UpdateWeights | BeginUpdate | Pause | ReleaseMemory | JoinGroup
)  # For all replicas, or none.
TrainerAction = (
    UpdateWeights
    | FailUpdate
    | BeginUpdate
    | EndUpdate
    | Pause
    | Continue
    | Hold
    | Ping
    | ReleaseMemory
    | ResumeMemory
    | JoinGroup
    | LeaveGroup
    | ListGroups
    | ListVersions
    | ForgetVersions
    | ReadWeight
    | CheckWeights
)
