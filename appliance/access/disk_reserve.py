"""Disk space that is set aside for the journal, so that a full disk does not stop it."""

import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
RESERVE_BYTES = 16 << 20
SHUTDOWN_BYTES = 4 << 20  # The part that a process may use only as it shuts down.
_SPARE_BYTES = 4 << 20  # A refill leaves this much, so that the database can ingest the journal.
_BLOCK_BYTES = 4096


class DiskReserve:
    """A file of allocated blocks, which all the processes of a data folder share.

    The file shrinks only by what a write needs, since whatever filled the disk would take the rest.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._min_bytes = SHUTDOWN_BYTES

    def refill(self) -> None:
        """Grows the file back to its full size, as far as the disk has space."""
        with suppress(OSError), self._locked() as file:
            size = os.fstat(file).st_size
            spare = shutil.disk_usage(self._path).free - _SPARE_BYTES
            missing = min(RESERVE_BYTES - size, spare)
            if missing > 0:
                os.posix_fallocate(file, size, missing)

    def allow_shutdown_space(self) -> None:
        """Lets this process use the part that is kept for a shutdown."""
        self._min_bytes = 0

    def retry_with_space(self, write: Callable[[], T]) -> T:
        """Calls `write`, and releases more space for as long as that finds the disk full."""
        num_bytes = _BLOCK_BYTES
        while True:
            try:
                return write()
            except OSError as error:
                is_disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                if not is_disk_full or not self._release(num_bytes):
                    raise
            num_bytes *= 2

    def _release(self, num_bytes: int) -> bool:
        """Shrinks the file. Returns whether anything was left to release."""
        with self._locked() as file:
            size = os.fstat(file).st_size
            if size <= self._min_bytes:
                return False
            os.ftruncate(file, max(size - num_bytes, self._min_bytes))
        return True

    @contextmanager
    def _locked(self) -> Iterator[int]:
        self._path.parent.mkdir(exist_ok=True)
        file = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file
        finally:
            os.close(file)
