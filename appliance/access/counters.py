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

PROMPT, CACHED, COMPLETION = range(3)  # Offsets within one choice's counter.
COUNTS_PER_CHOICE = 3
_COUNTER_BYTES = 4 * COUNTS_PER_CHOICE
_DEFAULT_CAPACITY = 8192  # In choices.


class TokenCounters:
    """The token counters of one journal segment, as its writer sees them."""

    def __init__(
        self, segment: Path, shared_memory: Path, num_choices: int, reserve: DiskReserve
    ) -> None:
        """Creates at least `num_choices` counters, in the folder `shared_memory`."""
        self.num_allocated = 0
        self._capacity = max(num_choices, _DEFAULT_CAPACITY)
        self._segment = segment
        self._saved = b""
        size = self._capacity * _COUNTER_BYTES
        live = shared_memory / f"{segment.stem}.counts"
        with ExitStack() as on_failure:
            on_failure.callback(remove_counters, segment)
            reserve.retry_with_space(lambda: segment.with_suffix(".live").symlink_to(live))
            self.file = os.open(segment.with_suffix(".counts"), os.O_WRONLY | os.O_CREAT, 0o600)
            on_failure.callback(os.close, self.file)
            reserve.retry_with_space(lambda: os.posix_fallocate(self.file, 0, size))
            with live.open("w+b") as shared:
                os.posix_fallocate(shared.fileno(), 0, size)  # Else a store could raise SIGBUS.
                self._memory = mmap.mmap(shared.fileno(), size)
            on_failure.pop_all()

    def has_capacity(self, num_choices: int) -> bool:
        return self.num_allocated + num_choices <= self._capacity

    def allocate(self, num_choices: int) -> memoryview:
        """Returns the next `num_choices` counters, as `COUNTS_PER_CHOICE` numbers each."""
        first = self.num_allocated
        self.num_allocated += num_choices
        counts = memoryview(self._memory).cast("I")
        return counts[first * COUNTS_PER_CHOICE : self.num_allocated * COUNTS_PER_CHOICE]

    def save(self) -> bool:
        """Updates the copy on the disk. Returns whether it has changed."""
        counts = self._memory[: self.num_allocated * _COUNTER_BYTES]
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
    copy = segment.with_suffix(".counts")
    live = segment.with_suffix(".live")
    if not copy.exists():
        return None
    counts = (live if live.exists() else copy).read_bytes()
    complete_bytes = len(counts) - len(counts) % _COUNTER_BYTES
    return memoryview(counts[:complete_bytes]).cast("I"), copy.stat().st_mtime


def remove_counters(segment: Path) -> None:
    """Removes a segment's counters from the disk and from shared memory."""
    segment.with_suffix(".counts").unlink(missing_ok=True)
    _remove_live(segment)


def _remove_live(segment: Path) -> None:
    link = segment.with_suffix(".live")
    if link.is_symlink():
        link.readlink().unlink(missing_ok=True)
        link.unlink()
