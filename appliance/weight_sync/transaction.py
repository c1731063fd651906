"""Updates that are committed together, or not at all."""

from dataclasses import dataclass, field
from typing import Literal

from appliance.protocol.weights import Broadcast, Files, Payload, Restore, Running, UpdateWeights
from appliance.weight_sync.groups import Group
from appliance.weight_sync.staging import Staged, Staging, combine

Opener = Literal["begin", "pause"]
Sender = Group | Literal["tensors", "files", "anyone"]  # The last, if we cannot know who it was.
_BY_STRENGTH: tuple[Running, ...] = ("wait", "in_place", "recompute", "abort")


@dataclass
class Transaction:
    openers: set[Opener] = field(default_factory=set)  # It ends when the last of them has.
    senders: set[Sender] = field(default_factory=set)
    calls: list[tuple[UpdateWeights, Staging]] = field(default_factory=list)
    receiving: int = 0
    error: str | None = None

    def involves(self, sender: Sender) -> bool:
        return sender in self.senders or "anyone" in self.senders

    @property
    def staged(self) -> dict[str, Staged]:
        return combine([staging for _, staging in self.calls])

    @property
    def label(self) -> str | None:
        labels = [
            o.source.version.label if isinstance(o.source, Restore) else o.label
            for o, _ in self.calls
        ]
        return next(filter(None, reversed(labels)), None)

    @property
    def running(self) -> Running | None:
        """The strongest way of treating running requests that any call has asked for."""
        asked = [order.running for order, _ in self.calls if order.running]
        return max(asked, key=_BY_STRENGTH.index) if asked else None

    @property
    def source(self) -> str:
        names = []
        for order, _ in self.calls:
            match order.source:
                case Files(name):
                    names.append(name)
                case Broadcast(group):
                    names.append(f"group {group}")
                case Payload():
                    names.append("tensors")
                case Restore(version):
                    names.append(f"version {version.label}")
        return ", ".join(dict.fromkeys(names))[:1024] or "label"

    @property
    def layers(self) -> list[list[str]] | None:
        """The files that it came from, newest first, if all of it did."""
        layers = []
        for order, _ in reversed(self.calls):
            match order.source:
                case Files(_, paths):
                    layers.append(paths)
                case Restore(version):
                    return layers + (version.recipe or [])
                case Broadcast() | Payload():
                    return None
        return layers
