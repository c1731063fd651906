"""A transaction: update calls that are committed together, or not at all."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from appliance.protocol.weights import (
    Broadcast,
    Files,
    FileSets,
    Payload,
    Pending,
    Restore,
    RunningPolicy,
    UpdateWeights,
)
from appliance.weight_sync.staging import StagedTensor, Staging, combine
from appliance.weight_sync.trainer_group import TrainerGroup

# A pair of commands that holds a transaction open: begin and end, or pause and continue.
Scope = Literal["begin", "pause"]
# The way by which a call's tensors come. It is all that tells one trainer's calls from another's.
Transport = TrainerGroup | Literal["tensors", "files", "unknown"]

_WEAKEST_FIRST: tuple[RunningPolicy, ...] = ("wait", "in_place", "recompute", "abort")
_MAX_SOURCE_LENGTH = 1024
WITHDRAWN = "the version was withdrawn"


def _label_of(action: UpdateWeights) -> str | None:
    return action.source.version.label if isinstance(action.source, Restore) else action.label


class StagedCall(NamedTuple):
    """An update call whose tensors have all been received and checked."""

    action: UpdateWeights
    staging: Staging


@dataclass(kw_only=True, eq=False)
class Transaction:
    """The update calls that will make one weight version. The updater's lock guards it."""

    scopes: set[Scope] = field(default_factory=set)  # It ends with the last of them.
    transports: set[Transport] = field(default_factory=set)
    calls: list[StagedCall] = field(default_factory=list)
    num_receiving: int = 0  # Calls that have begun, and are not among `calls` yet.
    error: str | None = None  # Why it has failed. It then has no calls, and takes none.
    # A restore has all tensors, so no trainer is midway through a transaction of restores alone.
    has_only_restores: bool = True
    # These two are for the engine's loop, which never takes the lock.
    pending: Pending | None = None
    is_withdrawn: bool = False

    def begin_call(self, action: UpdateWeights, transport: Transport) -> None:
        """Counts a call that begins to receive. A restore may follow one that has failed."""
        if not isinstance(action.source, Restore):
            self.has_only_restores = False
        elif not (self.transports or self.num_receiving):
            self.error = None
        self.transports.add(transport)
        self.num_receiving += 1
        if not self.error:
            self.pending = Pending(_label_of(action) or self.label, "loading")

    def is_pending(self, label: str | None = None) -> bool:
        """Whether it can still be withdrawn. With a label, it must also have that."""
        pending = self.pending
        return pending is not None and not self.is_withdrawn and label in (None, pending.label)

    def may_have_used(self, transport: Transport) -> bool:
        return transport in self.transports or "unknown" in self.transports

    def staged(self) -> dict[str, StagedTensor]:
        """The tensors of all its calls. Tied tensors that differ are refused."""
        return combine(self.stagings)

    @property
    def stagings(self) -> list[Staging]:
        return [call.staging for call in self.calls]

    @property
    def label(self) -> str | None:
        """The last label that any call has given."""
        for action, _ in reversed(self.calls):
            if label := _label_of(action):
                return label
        return None

    @property
    def running_policy(self) -> RunningPolicy | None:
        """The strongest way of treating running requests that any call has asked for."""
        policies = [call.action.running for call in self.calls if call.action.running]
        return max(policies, key=_WEAKEST_FIRST.index) if policies else None

    @property
    def source(self) -> str:
        """Where its tensors came from, in words for the version's history."""
        names = []
        for call in self.calls:
            match call.action.source:
                case Files(name):
                    names.append(name)
                case Broadcast(group):
                    names.append(f"group {group}")
                case Payload():
                    names.append("tensors")
                case Restore(version):
                    names.append(f"version {version.label}")
        return ", ".join(dict.fromkeys(names))[:_MAX_SOURCE_LENGTH] or "label"

    @property
    def file_sets(self) -> FileSets | None:
        """The files that its tensors came from, or None if any came over the network."""
        file_sets = []
        for call in reversed(self.calls):
            match call.action.source:
                case Files(_, paths):
                    file_sets.append(paths)
                case Restore(version):  # It has all tensors, so earlier calls do not count.
                    return file_sets + (version.recipe or [])
                case Broadcast() | Payload():
                    return None
        return file_sets
