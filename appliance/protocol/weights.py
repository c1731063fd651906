"""The commands of trainers, and weight versions.

The engine works on each command in a thread, and may refuse it.
"""

from typing import Literal

from msgspec import Struct

# What becomes of the requests that have arrived when new weights are committed.
RunningPolicy = Literal["wait", "abort", "recompute", "in_place"]
PauseMode = Literal["abort", "retract", "in_place"]
Memory = Literal["weights", "kv_cache", "cuda_graph"]  # SGLang's tags for what can be released.
Backend = Literal["nccl", "gloo"]
FileSets = list[list[str]]  # The paths of several updates' files, newest update first.


class Version(Struct, frozen=True, kw_only=True):
    """One state of the weights. This is a stored format, in the data folder and in the database."""

    id: str
    label: str
    origin: str  # A hash of what the appliance started with.
    source: str  # Where its tensors came from, in words.
    created_at: float
    checksum: str | None = None  # That of dummy weights is computed only on demand.
    # The files that make it, when laid over the first weights. None if it cannot be read again.
    recipe: FileSets | None = None


class Files(Struct, frozen=True, tag=True):
    """Tensors in safetensors files that stay, so that the version can be read again."""

    name: str
    paths: list[str]


class Payload(Struct, frozen=True, tag=True):
    """A request's tensors, in a file that goes when the request ends."""

    path: str
    pickled: bool  # It is a pickle of CUDA IPC handles, and not safetensors.


class Broadcast(Struct, frozen=True, tag=True):
    """Tensors that a trainer is about to broadcast in a group, as it has announced them.

    Nothing is checked yet, since the trainer will send in any case.
    """

    group: str
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]
    format: str | None = None


class Restore(Struct, frozen=True, tag=True):
    """The tensors of an earlier version, to be read again from its files."""

    version: Version
    # With the id of the version that it is to replace, it yields to trainers: it is refused as a
    # conflict if another version is active by then, or if a trainer is at work.
    replaces: str | None = None


UpdateSource = Files | Payload | Broadcast | Restore


class UpdateWeights(Struct, frozen=True, tag=True):
    """Stages new tensors, and commits them unless a transaction is open.

    Its acknowledgement carries the `Version`, or None if it waits in a transaction.
    """

    source: UpdateSource | None  # None changes only the label.
    label: str | None = None
    # None is "wait", unless generation is stopped at the commit: then it is "in_place".
    running: RunningPolicy | None = None
    then_pause: bool = False
    refusal: str | None = None  # It fails for this reason, once its broadcasts have been received.


class FailUpdate(Struct, frozen=True, tag=True):
    """Fails the open transaction, if any, for a call that failed before it reached the engine."""

    reason: str
    is_restore: bool = False


class WithdrawUpdate(Struct, frozen=True, tag=True):
    """Drops the pending update with this label, or with no label, all that are pending."""

    label: str | None = None


class BeginUpdate(Struct, frozen=True, tag=True):
    """Opens a transaction, whose updates are committed together."""


class EndUpdate(Struct, frozen=True, tag=True):
    """Ends what `BeginUpdate` began. Its acknowledgement carries the `Version`, if it commits."""


class Pause(Struct, frozen=True, tag=True):
    """Pauses generation. Until `Continue`, updates gather in a transaction."""

    mode: PauseMode


class Continue(Struct, frozen=True, tag=True):
    """Ends a pause. Its acknowledgement carries the `Version`, if it commits."""


class Hold(Struct, frozen=True, tag=True):
    """Keeps new requests waiting while the running ones go on, or lets them start."""

    is_on: bool


class Ping(Struct, frozen=True, tag=True):
    """A command that does nothing. Its acknowledgement shows that earlier messages have arrived."""


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Frees device memory, and puts the engine to sleep. Its acknowledgement carries the bytes."""

    tags: frozenset[Memory]


class ResumeMemory(Struct, frozen=True, tag=True):
    """Takes released memory again. The engine wakes once it has all."""

    tags: frozenset[Memory]


class JoinGroup(Struct, frozen=True, tag=True):
    """Makes all ranks join a trainer's process group."""

    name: str
    master_address: str
    master_port: int
    rank_offset: int  # The rank in that group of the engine's rank 0.
    world_size: int
    backend: Backend
    timeout_seconds: float


class LeaveGroup(Struct, frozen=True, tag=True):
    """Makes all ranks leave a trainer's process group."""

    name: str


class GroupState(Struct, frozen=True):
    """How a trainer's process group is doing. Admin says "lost" after an engine's restart."""

    status: Literal["joining", "ready", "failed", "lost"]
    error: str | None = None


class ListGroups(Struct, frozen=True, tag=True):
    """Asks for the `GroupState` of each group, by name."""


class ListVersions(Struct, frozen=True, tag=True):
    """Asks for the first `Version`, those that are not in the database yet, and the latest."""

    with_checksum: bool = False


class ForgetVersions(Struct, frozen=True, tag=True):
    """A notice that these versions are in the database, so the engine need not keep them."""

    ids: list[str]


class ReadWeight(Struct, frozen=True, tag=True):
    """Asks for the first rows of one tensor."""

    name: str
    num_rows: int


class CheckWeights(Struct, frozen=True, tag=True):
    """Asks for the weights' checksum, which the engine can also remember or compare."""

    action: Literal["checksum", "snapshot", "compare"]


class Pending(Struct, frozen=True):
    """An update that has not been committed yet.

    It is `staged` until its transaction ends, and then `waiting` for the running requests.
    """

    label: str | None
    status: Literal["loading", "staged", "waiting"]


class State(Struct, frozen=True, kw_only=True):
    """All of an engine's state that these commands change."""

    weight_version: str = ""
    version_id: str = ""
    staged_version: str | None = None
    pending: Pending | None = None
    warning: str | None = None  # Set while it serves other weights than were active at its start.
    paused: bool = False
    released: frozenset[Memory] = frozenset()  # By a trainer.
    is_asleep: bool = False  # Other models have the device. A request wakes it.
    changed_at: float = 0  # When this version became the active one.
    aborted_before: float = 0  # Requests that arrived earlier must end. On the monotonic clock.


# These go to all replicas, or to none.
AllReplicasAction = UpdateWeights | BeginUpdate | Pause | ReleaseMemory | JoinGroup
TrainerAction = (
    UpdateWeights
    | FailUpdate
    | WithdrawUpdate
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
