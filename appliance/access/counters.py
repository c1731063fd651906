"""The token counts of running requests, kept where they outlive their frontend.

A journal segment `NAME.jsonl` has its counters in shared memory, behind the link `NAME.live`, where
a token costs one store. `NAME.counts` is a copy on the disk, for a crash that takes shared memory
with it. Both hold three unsigned 32-bit numbers for each choice: its prompt, cached and completion
tokens. A counter is never reused, so even a torn copy counts no more than was computed.
"""

import mmap
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from appliance.access.disk_reserve import DiskReserve

PROMPT, CACHED, COMPLETION = range(3)
COUNTS_PER_CHOICE = 3
_COUNTER_BYTES = 4 * COUNTS_PER_CHOICE
_USUAL_CHOICES = 8192


class TokenCounters:
    """The counters of one segment, as its writer sees them."""

    def __init__(self, segment: Path, memory: Path, choices: int, reserve: DiskReserve) -> None:
        """Makes room for at least `choices`, in the shared-memory folder `memory`."""
        self.used = 0
        self._capacity = max(choices, _USUAL_CHOICES)
        self._segment = segment
        self._saved = b""
        size = self._capacity * _COUNTER_BYTES
        live = memory / f"{segment.stem}.counts"
        with ExitStack() as undo:
            undo.callback(remove_counters, segment)
            reserve.with_room(lambda: segment.with_suffix(".live").symlink_to(live))
            self.file = os.open(segment.with_suffix(".counts"), os.O_WRONLY | os.O_CREAT, 0o600)
            undo.callback(os.close, self.file)
            reserve.with_room(lambda: os.posix_fallocate(self.file, 0, size))
            with live.open("w+b") as shared:
                os.posix_fallocate(shared.fileno(), 0, size)  # Else a store could raise SIGBUS.
                self._memory = mmap.mmap(shared.fileno(), size)
            undo.pop_all()

    def has_room(self, choices: int) -> bool:
        return self.used + choices <= self._capacity

    def take(self, choices: int) -> memoryview:
        """The next `choices` counters, as `FIELDS` numbers each."""
        first = self.used
        self.used += choices
        return memoryview(self._memory).cast("I")[
            first * COUNTS_PER_CHOICE : self.used * COUNTS_PER_CHOICE
        ]

    def save(self) -> bool:
        """Updates the copy on the disk. Returns whether it has changed."""
        counts = self._memory[: self.used * _COUNTER_BYTES]
        if counts == self._saved:
            return False
        os.pwrite(self.file, counts, 0)
        self._saved = counts
        return True

    def close(self) -> None:
        """Frees the shared memory. Admin removes the copy, with the segment."""
        os.close(self.file)
        with suppress(OSError):
            _remove_live(self._segment)


def read_counters(segment: Path) -> tuple[memoryview, float] | None:
    """The latest counts of a segment whose writer has gone, and about when they last changed."""
    copy, live = segment.with_suffix(".counts"), segment.with_suffix(".live")
    if not copy.exists():
        return None
    counts = (live if live.exists() else copy).read_bytes()
    whole = len(counts) - len(counts) % _COUNTER_BYTES
    return memoryview(counts[:whole]).cast("I"), copy.stat().st_mtime


def remove_counters(segment: Path) -> None:
    segment.with_suffix(".counts").unlink(missing_ok=True)
    _remove_live(segment)


def _remove_live(segment: Path) -> None:
    link = segment.with_suffix(".live")
    if link.is_symlink():
        link.readlink().unlink(missing_ok=True)
        link.unlink()
