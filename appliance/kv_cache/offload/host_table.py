"""Which slot of host memory holds which page. Any thread may use it."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from appliance.protocol.request import Identity


@dataclass(slots=True, eq=False)
class Entry:
    digest: bytes
    identity: Identity
    slot: int
    has_window: bool  # The windowed layers' page was still there when it was saved.
    pins: int = 1


class HostTable:
    """Whoever gets an entry has pinned it, and must `unpin` it."""

    def __init__(self, slots: int) -> None:
        self.lock = threading.RLock()
        self.flushes = 0
        self._free = list(reversed(range(slots)))
        self._entries: dict[bytes, Entry] = {}
        self._evictable: OrderedDict[Entry, None] = OrderedDict()  # Least recently used first.

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._evictable)

    def pin(self, digest: bytes) -> Entry | None:
        with self.lock:
            if entry := self._entries.get(digest):
                self._evictable.pop(entry, None)
                entry.pins += 1
            return entry

    def pin_run(self, digests: Iterable[bytes]) -> list[Entry]:
        """Up to the first that is missing."""
        run = []
        for digest in digests:
            if not (entry := self.pin(digest)):
                break
            run.append(entry)
        return run

    def reserve(self, digest: bytes, identity: Identity, has_window: bool) -> Entry | None:
        """A slot to fill. Nobody finds it before `publish`."""
        with self.lock:
            if not self._free and self._evictable:
                self._forget(next(iter(self._evictable)))
            return Entry(digest, identity, self._free.pop(), has_window) if self._free else None

    def publish(self, entry: Entry) -> None:
        with self.lock:
            if earlier := self._entries.get(entry.digest):
                self._forget(earlier)
            self._entries[entry.digest] = entry

    def unpin(self, entries: list[Entry]) -> None:
        """The last goes first, since a page is of no use without those before it."""
        with self.lock:
            for entry in reversed(entries):
                entry.pins -= 1
                if not entry.pins and self._entries.get(entry.digest) is entry:
                    self._evictable[entry] = None
                elif not entry.pins:
                    self._free.append(entry.slot)

    def flush(self, chosen: Callable[[Identity], bool]) -> int:
        with self.lock:
            self.flushes += 1
            entries = [entry for entry in self._entries.values() if chosen(entry.identity)]
            for entry in entries:
                self._forget(entry)
            return len(entries)

    def _forget(self, entry: Entry) -> None:
        del self._entries[entry.digest]
        if not entry.pins:
            del self._evictable[entry]
            self._free.append(entry.slot)
