"""The index of the KV pages in host memory."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from appliance.protocol.plan import NULL_PAGE
from appliance.protocol.request import Identity


@dataclass(slots=True, eq=False, kw_only=True)
class HostEntry:
    """One page of tokens in host memory."""

    block_hash: bytes
    identity: Identity
    slot: int
    group_mask: int  # A bit for each cache group that still had its page when this was saved.
    pin_count: int = 1

    def has_group(self, group: int) -> bool:
        return bool(self.group_mask & (1 << group))


def group_mask_of(pages: Sequence[int]) -> int:
    """The mask of the cache groups that have a page among `pages`."""
    mask = 0
    for group, page in enumerate(pages):  # A plain loop, since it runs for each offered page.
        if page != NULL_PAGE:
            mask |= 1 << group
    return mask


class HostTable:
    """An LRU map from block hashes to slots of host memory, for any thread.

    Whoever gets an entry has pinned it, and must `unpin` it. A snapshot of recurrent state is cut
    into `slots_per_snapshot` entries, and so shares memory, the disk and their eviction with KV.
    """

    def __init__(self, num_slots: int, slots_per_snapshot: int = 0) -> None:
        self.num_slots = num_slots
        self.slots_per_snapshot = slots_per_snapshot
        self.lock = threading.RLock()
        self.num_flushes = 0
        self._num_leaving = 0  # Slots past `num_slots` that are still pinned.
        self._has_shrunk = threading.Condition(self.lock)
        self._free_slots = list(reversed(range(num_slots)))
        self._entries: dict[bytes, HostEntry] = {}
        self._evictable: OrderedDict[HostEntry, None] = OrderedDict()  # Least recently used first.

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, block_hash: bytes) -> bool:
        return block_hash in self._entries

    @property
    def num_available(self) -> int:
        return len(self._free_slots) + len(self._evictable)

    def resize(self, num_slots: int) -> None:
        """Adds slots, or drops the last with their pages, and waits until nobody has one pinned."""
        with self.lock:
            old_num_slots, self.num_slots = self.num_slots, num_slots
            if num_slots >= old_num_slots:
                self._free_slots[:0] = reversed(range(old_num_slots, num_slots))
                return
            self._num_leaving = old_num_slots - num_slots
            free_slots, self._free_slots = self._free_slots, []
            for slot in free_slots:
                self._free(slot)
            for entry in [each for each in self._entries.values() if each.slot >= num_slots]:
                self._remove(entry)
            self._has_shrunk.wait_for(lambda: not self._num_leaving)

    def pin(self, block_hash: bytes) -> HostEntry | None:
        with self.lock:
            entry = self._entries.get(block_hash)
            if entry:
                self._evictable.pop(entry, None)
                entry.pin_count += 1
            return entry

    def pin_prefix(self, block_hashes: Iterable[bytes]) -> list[HostEntry]:
        """Pins these pages up to the first that is missing."""
        entries = []
        with self.lock:  # Unrolled from `pin`, since a long prompt has thousands of pages.
            for entry in map(self._entries.get, block_hashes):
                if not entry:
                    break
                self._evictable.pop(entry, None)
                entry.pin_count += 1
                entries.append(entry)
        return entries

    def snapshot_hashes(self, block_hash: bytes) -> Iterator[bytes]:
        """The keys of the parts of the snapshot at a page's end."""
        return (block_hash + part.to_bytes(4) for part in range(self.slots_per_snapshot))

    def pin_snapshot(self, block_hash: bytes) -> list[HostEntry]:
        """Pins all parts of the snapshot at a page's end, or none if any is missing."""
        with self.lock:
            if not all(key in self._entries for key in self.snapshot_hashes(block_hash)):
                return []
            return self.pin_prefix(self.snapshot_hashes(block_hash))

    def reserve(self, block_hash: bytes, identity: Identity, group_mask: int) -> HostEntry | None:
        """A slot to fill, unless all are pinned. Nobody finds the entry before `publish`."""
        with self.lock:
            if not self._free_slots and self._evictable:
                self._remove(next(iter(self._evictable)))
            if not self._free_slots:
                return None
            slot = self._free_slots.pop()
        return HostEntry(block_hash=block_hash, identity=identity, slot=slot, group_mask=group_mask)

    def publish(self, entry: HostEntry) -> None:
        """Makes a reserved entry the one that its hash finds."""
        with self.lock:
            if earlier := self._entries.get(entry.block_hash):
                self._remove(earlier)
            self._entries[entry.block_hash] = entry

    def unpin(self, entries: list[HostEntry]) -> None:
        """The last is evicted first, since a page is of no use without those before it."""
        with self.lock:
            for entry in reversed(entries):
                entry.pin_count -= 1
                if entry.pin_count:
                    continue
                if self._entries.get(entry.block_hash) is entry:
                    self._evictable[entry] = None
                else:
                    self._free(entry.slot)

    def flush(self, is_chosen: Callable[[Identity], bool]) -> int:
        """Removes the pages of some identities, and returns their number."""
        with self.lock:
            self.num_flushes += 1
            entries = [entry for entry in self._entries.values() if is_chosen(entry.identity)]
            for entry in entries:
                self._remove(entry)
            return len(entries)

    def _remove(self, entry: HostEntry) -> None:
        del self._entries[entry.block_hash]
        if not entry.pin_count:
            del self._evictable[entry]
            self._free(entry.slot)

    def _free(self, slot: int) -> None:
        if slot < self.num_slots:
            self._free_slots.append(slot)
        else:
            self._num_leaving -= 1
            self._has_shrunk.notify()
