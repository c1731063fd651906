"""Which adapters are on the device: each has a slot, and a stretch of one arena."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

from appliance.protocol.plan import NO_ADAPTER, AdapterLoad, HostAdapter, PrerequisiteError
from appliance.scheduler.sequence import Sequence

Fetch = Callable[[str], Future[HostAdapter]]


@dataclass(slots=True)
class _Resident:
    digest: str
    slot: int
    start: int
    stop: int
    last_used: int
    holders: int = 0


class AdapterSlots:
    def __init__(self, slots: int, space: int, fetch: Fetch) -> None:
        self.held = 0  # Adapters that have holders.
        self._slots = slots
        self._space = space
        self._fetch = fetch
        self._free_slots = list(reversed(range(slots)))
        self._residents: dict[str, _Resident] = {}
        self._pinned: frozenset[str] = frozenset()
        self._unplaced: dict[str, Future[HostAdapter]] = {}  # Pinned, and not on the device.
        self._uses = count()

    def __len__(self) -> int:
        return len(self._residents)

    def __iter__(self) -> Iterator[str]:
        return iter(self._residents)

    @property
    def is_loading(self) -> bool:
        return not all(ticket.done() for ticket in self._unplaced.values())

    def pin(self, digests: Iterable[str]) -> None:
        self._pinned = frozenset(digests)
        self._unplaced = {d: self._fetch(d) for d in sorted(self._pinned - self._residents.keys())}

    def clear(self) -> None:
        """The arena's content is lost. None may be held."""
        self._free_slots += [resident.slot for resident in self._residents.values()]
        self._residents.clear()
        self.pin(self._pinned)

    def place_pinned(self, loads: list[AdapterLoad]) -> None:
        for digest in [digest for digest, ticket in self._unplaced.items() if ticket.done()]:
            try:
                adapter = self._unplaced[digest].result()
                _, victims = self._room(adapter.size)
            except PrerequisiteError:  # Its requests will say why.
                del self._unplaced[digest]
                continue
            if not any(victim.holders or victim.digest in self._pinned for victim in victims):
                self._place(digest, adapter, loads)

    def is_ready(self, sequence: Sequence, draining: set[str]) -> bool:
        """Whether `hold` can succeed. It is asked of those that wait, in their order.

        The first to find no room names the adapters in its way in `draining`. Later ones may not
        join those, nor take room themselves, so it is not starved; all others pass it.
        """
        digest = sequence.identity.adapter
        if digest in self._residents:
            return digest not in draining
        sequence.ticket = sequence.ticket or self._fetch(digest)
        if draining or not sequence.ticket.done():
            return False
        _, victims = self._room(sequence.ticket.result().size)
        if any(victim.holders for victim in victims):
            draining.update(victim.digest for victim in victims)
        return not draining

    def hold(self, sequence: Sequence, loads: list[AdapterLoad]) -> int:
        """Returns the adapter's slot."""
        if not (digest := sequence.identity.adapter):
            return NO_ADAPTER
        if digest not in self._residents:
            assert sequence.ticket
            self._place(digest, sequence.ticket.result(), loads)
        resident = self._residents[digest]
        self.held += not resident.holders
        resident.holders, resident.last_used = resident.holders + 1, next(self._uses)
        return resident.slot

    def release(self, sequence: Sequence) -> None:
        if digest := sequence.identity.adapter:
            self._residents[digest].holders -= 1
            self.held -= not self._residents[digest].holders

    def check(self, in_use: Iterable[str]) -> None:
        """Asserts that no hold or slot has leaked, and that no two adapters overlap."""
        residents = sorted(self._residents.values(), key=attrgetter("start"))
        holders = {r.digest: r.holders for r in residents if r.holders}
        assert holders == Counter(filter(None, in_use)) and self.held == len(holders)
        assert sorted(self._free_slots + [r.slot for r in residents]) == list(range(self._slots))
        edges = [0, *(edge for r in residents for edge in (r.start, r.stop)), self._space]
        assert edges == sorted(edges), "two adapters overlap"

    def _place(self, digest: str, adapter: HostAdapter, loads: list[AdapterLoad]) -> None:
        start, victims = self._room(adapter.size)
        for victim in victims:
            self._free_slots.append(self._residents.pop(victim.digest).slot)
            if victim.digest in self._pinned:  # Nothing else made room. It returns when it can.
                self._unplaced[victim.digest] = self._fetch(victim.digest)
        slot, stop = self._free_slots.pop(), start + adapter.size
        self._residents[digest] = _Resident(digest, slot, start, stop, next(self._uses))
        self._unplaced.pop(digest, None)
        loads.append(AdapterLoad(slot, start, adapter))

    def _room(self, size: int) -> tuple[int, list[_Resident]]:
        """The cheapest place in the arena, and the neighbours that must leave for it.

        Unpinned ones go before pinned, then idle before held, then the longest unused. A draining
        adapter is not used again, and so stays the choice.
        """
        if size > self._space or not self._slots:
            raise PrerequisiteError(
                "the adapter is larger than the device's room for adapters: "
                "start with a higher --max-loras-per-batch"
            )
        residents = sorted(self._residents.values(), key=attrgetter("start"))
        best: tuple[tuple[bool, bool, int], int, list[_Resident]] | None = None
        for first, start in enumerate([0, *(resident.stop for resident in residents)]):
            if start + size > self._space:
                break
            last = first + (not self._free_slots)
            while last < len(residents) and residents[last].start < start + size:
                last += 1
            if victims := residents[first:last]:
                cost = (
                    any(victim.digest in self._pinned for victim in victims),
                    any(victim.holders for victim in victims),
                    max(victim.last_used for victim in victims),
                )
                if best is None or cost < best[0]:
                    best = cost, start, victims
            elif self._free_slots:
                return start, []
        assert best
        return best[1:]
