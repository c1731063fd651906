"""A model's claim on memory: what it holds, what it is to hold, and the demand for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from appliance.protocol.memory import MemoryNeeds


class Share(NamedTuple):
    """What a model has of its devices, and of the host."""

    state: Literal["unloaded", "asleep", "awake"]
    pool_bytes: int = 0


UNLOADED = Share("unloaded")
ASLEEP = Share("asleep")


@dataclass(eq=False, kw_only=True)
class Claim:
    """One model, as the placement sees it. Times are those of the monotonic clock."""

    needs: MemoryNeeds
    devices: tuple[int, ...]  # One for each rank.
    held: Share = UNLOADED  # As its engine last reported.
    ordered: Share = UNLOADED  # As its engine was last told.
    target: Share = UNLOADED  # It is ordered once there is room.
    keeps_copy: bool = False  # Of its weights in host memory, while it is awake.
    is_pinned: bool = False
    will_be_pinned: bool = False  # It is, or is once the model that it replaces has gone.
    is_locked: bool = False  # It is starting, or a trainer is at work on it.
    can_unload: bool = True
    is_busy: bool = False
    needed_pools: int = 0  # For its longest request.
    used_at: float = 0
    awake_since: float = 0
    waiting_since: float | None = None  # Until it is awake.
    yields: bool = False  # It is only to be awake if no other model must sleep for that.

    @property
    def is_awake(self) -> bool:
        """Whether it is, or is about to be."""
        return self.target.state == "awake"

    @property
    def is_settled(self) -> bool:
        return self.held == self.ordered == self.target

    @property
    def host_bytes(self) -> int:
        """Of its weights, while it sleeps."""
        return self.needs.weights * len(self.devices)

    def bytes_in(self, share: Share) -> int:
        """What each rank takes of its device."""
        if share.state == "awake":
            return self.needs.fixed + share.pool_bytes
        return self.needs.asleep if share.state == "asleep" else 0

    @property
    def taken_bytes(self) -> int:
        """The most that each rank can hold now."""
        return max(self.bytes_in(self.held), self.bytes_in(self.ordered))


def room_left(capacity: Mapping[int, int], uses: Iterable[tuple[Claim, int]]) -> dict[int, int]:
    """The bytes of each device that are left, if each of these ranks takes so many."""
    room = dict(capacity)
    for claim, num_bytes in uses:
        for device in claim.devices:
            room[device] -= num_bytes
    return room
