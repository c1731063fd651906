"""Whether a model fits beside those that cannot give way, and on which devices."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from appliance.protocol.memory import MemoryNeeds

_GIB = 2**30


class Placed(NamedTuple):
    """A model on its devices."""

    name: str
    needs: MemoryNeeds
    devices: tuple[int, ...]  # One for each rank.
    is_pinned: bool  # Or it cannot sleep, as its weights have nowhere to go.
    is_default: bool  # Its engine always runs, so it keeps what a sleeping one does.

    @property
    def kept_bytes(self) -> int:
        """What each rank keeps, however much another model needs."""
        if self.is_pinned:
            return self.needs.least
        return self.needs.asleep if self.is_default else 0


class Fit(NamedTuple):
    """What a model needs of its tightest device, and the most that it can get there."""

    needed_bytes: int
    available_bytes: int

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.available_bytes


def fit_of(model: Placed, others: Iterable[Placed], capacity: Mapping[int, int]) -> Fit:
    room = _room(((other.devices, other.kept_bytes) for other in others), capacity)
    fits = (
        Fit(num_ranks * model.needs.least, max(room[device], 0))
        for device, num_ranks in Counter(model.devices).items()
    )
    return min(fits, key=lambda fit: fit.available_bytes - fit.needed_bytes)


def refusal(model: Placed, others: list[Placed], capacity: Mapping[int, int]) -> str | None:
    """Why the model could never be awake, or as a pinned one would keep another from waking."""
    fit = fit_of(model, others, capacity)
    if not fit.fits:
        needs = model.needs
        return (
            f"it does not fit: it needs {_gib(fit.needed_bytes)} of a device, where "
            f"{_gib(fit.available_bytes)} can be had with every other model asleep that can be. "
            f"Each rank has weights of {_gib(needs.weights)}, working memory of "
            f"{_gib(needs.fixed - needs.weights)}, and a KV cache of {_gib(needs.min_pools)} or "
            "more: quantize it, raise its tp_size, lower its context_length, unpin a model, or "
            "raise --max-sleeping-bytes"
        )
    for other in others if model.is_pinned else ():
        rest = [each for each in others if each is not other]
        fit = fit_of(other, [model, *rest], capacity)
        if not fit.fits and fit_of(other, rest, capacity).fits:
            return (
                f"pinned, it would keep {other.name!r} from waking, which needs "
                f"{_gib(fit.needed_bytes)} and would have {_gib(fit.available_bytes)}"
            )
    return None


def choose_devices(
    needs: MemoryNeeds, num_ranks: int, others: list[Placed], capacity: Mapping[int, int]
) -> tuple[int, ...]:
    """The GPUs on which the model can be awake, and of those the ones with the fewest rivals."""
    at_most = _room(((other.devices, other.kept_bytes) for other in others), capacity)
    beside_all = _room(((other.devices, other.needs.least) for other in others), capacity)
    best_first = sorted(capacity, key=lambda gpu: (at_most[gpu] < needs.least, -beside_all[gpu]))
    return tuple(sorted(best_first[:num_ranks]))


def _room(
    uses: Iterable[tuple[tuple[int, ...], int]], capacity: Mapping[int, int]
) -> dict[int, int]:
    room = dict(capacity)
    for devices, num_bytes in uses:
        for device in devices:
            room[device] -= num_bytes
    return room


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / _GIB:.2f} GiB"
