"""One file of the journal, while it is written."""

import fcntl
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

from appliance.access.counters import TokenCounters
from appliance.access.disk_reserve import DiskReserve


class Segment:
    """An append-only file of JSON lines, whose lock tells admin that it may still grow."""

    def __init__(self, folder: Path, reserve: DiskReserve) -> None:
        folder.mkdir(exist_ok=True)
        self.path = folder / f"{time.time_ns()}-{secrets.token_hex(4)}.jsonl"
        self.size = 0
        self.unwritten = bytearray()  # What the disk has refused so far.
        self.counters: TokenCounters | None = None
        self.num_running = 0  # Requests that have started in this segment, and so must end in it.
        self._reserve = reserve
        self._is_synced = True
        temporary = self.path.with_suffix(".draft")
        self._file = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            temporary.rename(self.path)
        except OSError:
            os.close(self._file)
            temporary.unlink()
            raise

    def flush(self) -> None:
        """Writes `unwritten` to the file. If the disk refuses, the rest stays there."""
        while self.unwritten:
            written = self._reserve.retry_with_space(lambda: os.write(self._file, self.unwritten))
            del self.unwritten[:written]
            self.size += written
            self._is_synced = False

    def save_counters(self) -> None:
        """Copies the token counters from shared memory to the disk."""
        with suppress(OSError):  # A copy-on-write disk that is full. The next call tries again.
            if self.counters and self._reserve.retry_with_space(self.counters.save):
                self._is_synced = False

    def unsynced_files(self) -> list[int]:
        """New descriptors of the files that have changed, for the caller to sync and close."""
        if self._is_synced:
            return []
        files = []
        with suppress(OSError):  # The process has no descriptor left. The next call tries again.
            files.append(os.dup(self._file))
            if self.counters:
                files.append(os.dup(self.counters.file))
            self._is_synced = True
        return files

    def close(self) -> None:
        if self.counters:
            self.counters.close()
        os.close(self._file)
