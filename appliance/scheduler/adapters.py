"""Decides which LoRA adapters are on the device, and where in its arena each one lies."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import NamedTuple

from appliance.protocol.plan import NO_ADAPTER, AdapterLoad, HostAdapter, PrerequisiteError
from appliance.scheduler.sequence import Sequence

FetchAdapter = Callable[[str], Future[HostAdapter]]  # Reads one into host memory, by its digest.


@dataclass(slots=True, kw_only=True)
class _Resident:
    """An adapter on the device."""

    digest: str
    slot: int
    start: int  # In the arena.
    stop: int
    last_used: int
    ref_count: int = 0  # The admitted sequences that use it.


class _Gap(NamedTuple):
    """A position in the arena for an adapter, and the residents that must leave for it."""

    start: int
    victims: list[_Resident]


class AdapterSlots:
    """The adapters on the device. Each has a slot, and one contiguous range of the arena."""

    def __init__(self, num_slots: int, arena_size: int, fetch: FetchAdapter) -> None:
        self.num_held = 0  # Adapters that some sequence uses.
        self._num_slots = num_slots
        self._arena_size = arena_size
        self._fetch = fetch
        self._free_slots = list(reversed(range(num_slots)))
        self._residents: dict[str, _Resident] = {}
        self._pinned: frozenset[str] = frozenset()
        self._missing_pinned: dict[str, Future[HostAdapter]] = {}  # Not on the device yet.
        self._use_numbers = count()

    def __len__(self) -> int:
        return len(self._residents)

    def __iter__(self) -> Iterator[str]:
        return iter(self._residents)

    @property
    def is_loading(self) -> bool:
        """Whether a pinned adapter is still being read."""
        return not all(future.done() for future in self._missing_pinned.values())

    def pin(self, digests: Iterable[str]) -> None:
        """Names all adapters that should stay on the device."""
        self._pinned = frozenset(digests)
        missing = sorted(self._pinned - self._residents.keys())
        self._missing_pinned = {digest: self._fetch(digest) for digest in missing}

    def clear(self) -> None:
        """Forgets all residents, since the arena's content is lost. None may be held."""
        self._free_slots += [resident.slot for resident in self._residents.values()]
        self._residents.clear()
        self.pin(self._pinned)

    def load_pinned(self, loads: list[AdapterLoad]) -> None:
        """Adds to `loads` the pinned adapters that have been read, and for which there is room."""
        for digest in [d for d, future in self._missing_pinned.items() if future.done()]:
            try:
                adapter = self._missing_pinned[digest].result()
                gap = self._find_gap(adapter.size)
            except PrerequisiteError:  # Its requests will say why.
                del self._missing_pinned[digest]
                continue
            if not any(victim.ref_count or victim.digest in self._pinned for victim in gap.victims):
                self._load(digest, adapter, loads)

    def is_ready(self, sequence: Sequence, draining: set[str]) -> bool:
        """Whether `hold` can succeed. It is asked of the waiting sequences in their order.

        The first to find no room adds the adapters in its way to `draining`. Later ones may not
        join those, nor take room themselves, so it is not starved; all others pass it.
        """
        digest = sequence.identity.adapter
        if not digest:
            return True
        if digest in self._residents:
            return digest not in draining
        if not sequence.adapter:
            sequence.adapter = self._fetch(digest)
        if draining or not sequence.adapter.done():
            return False
        victims = self._find_gap(sequence.adapter.result().size).victims
        if any(victim.ref_count for victim in victims):
            draining.update(victim.digest for victim in victims)
        return not draining

    def hold(self, sequence: Sequence, loads: list[AdapterLoad]) -> int:
        """Keeps the sequence's adapter on the device, and returns the adapter's slot."""
        digest = sequence.identity.adapter
        if not digest:
            return NO_ADAPTER
        if digest not in self._residents:
            assert sequence.adapter
            self._load(digest, sequence.adapter.result(), loads)
        resident = self._residents[digest]
        if not resident.ref_count:
            self.num_held += 1
        resident.ref_count += 1
        resident.last_used = next(self._use_numbers)
        return resident.slot

    def release(self, sequence: Sequence) -> None:
        if not sequence.identity.adapter:
            return
        resident = self._residents[sequence.identity.adapter]
        resident.ref_count -= 1
        if not resident.ref_count:
            self.num_held -= 1

    def check(self, in_use: Iterable[str]) -> None:
        """Asserts that no hold or slot has leaked, and that no two adapters overlap."""
        residents = self._in_arena_order()
        ref_counts = {r.digest: r.ref_count for r in residents if r.ref_count}
        assert ref_counts == Counter(filter(None, in_use))
        assert self.num_held == len(ref_counts)
        slots = self._free_slots + [resident.slot for resident in residents]
        assert sorted(slots) == list(range(self._num_slots))
        edges = [0, *(edge for r in residents for edge in (r.start, r.stop)), self._arena_size]
        assert edges == sorted(edges), "two adapters overlap"

    def _in_arena_order(self) -> list[_Resident]:
        return sorted(self._residents.values(), key=attrgetter("start"))

    def _load(self, digest: str, adapter: HostAdapter, loads: list[AdapterLoad]) -> None:
        gap = self._find_gap(adapter.size)
        for victim in gap.victims:
            del self._residents[victim.digest]
            self._free_slots.append(victim.slot)
            if victim.digest in self._pinned:  # Nothing else made room. It returns when it can.
                self._missing_pinned[victim.digest] = self._fetch(victim.digest)
        slot = self._free_slots.pop()
        self._residents[digest] = _Resident(
            digest=digest,
            slot=slot,
            start=gap.start,
            stop=gap.start + adapter.size,
            last_used=next(self._use_numbers),
        )
        self._missing_pinned.pop(digest, None)
        loads.append(AdapterLoad(slot, gap.start, adapter))

    def _find_gap(self, size: int) -> _Gap:
        """The position in the arena that costs least to clear."""
        if size > self._arena_size or not self._num_slots:
            raise PrerequisiteError(
                "the adapter is larger than the device's room for adapters: "
                "start with a higher --max-loras-per-batch"
            )
        residents = self._in_arena_order()
        gaps = []
        for first, start in enumerate([0, *(resident.stop for resident in residents)]):
            if start + size > self._arena_size:
                break
            end = first if self._free_slots else first + 1  # With no free slot, one must leave.
            while end < len(residents) and residents[end].start < start + size:
                end += 1
            victims = residents[first:end]
            if victims:
                gaps.append(_Gap(start, victims))
            elif self._free_slots:
                return _Gap(start, [])
        return min(gaps, key=self._eviction_cost)

    def _eviction_cost(self, gap: _Gap) -> tuple[bool, bool, int]:
        """Unpinned adapters go before pinned, then idle before held, then the longest unused.

        A draining adapter is not used again, and so stays the choice.
        """
        return (
            any(victim.digest in self._pinned for victim in gap.victims),
            any(victim.ref_count for victim in gap.victims),
            max(victim.last_used for victim in gap.victims),
        )
