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
STOP_BYTES = 4 << 20  # The part of it that only a process that stops may use.
_SPARE_BYTES = 4 << 20  # A refill leaves this much, so that the database can take the journal in.
_BLOCK_BYTES = 4096


class DiskReserve:
    """A file of allocated blocks, which all the processes of a data folder share.

    It shrinks only by what a write needs, since whatever filled the disk would take the rest.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._floor = STOP_BYTES

    def refill(self) -> None:
        """Grows back to its full size, as far as the disk has room."""
        with suppress(OSError), self._locked() as file:
            size = os.fstat(file).st_size
            spare = shutil.disk_usage(self._path).free - _SPARE_BYTES
            if (missing := min(RESERVE_BYTES - size, spare)) > 0:
                os.posix_fallocate(file, size, missing)

    def allow_all(self) -> None:
        """Lets this process use the part that is kept for a stop."""
        self._floor = 0

    def with_room(self, write: Callable[[], T]) -> T:
        """Calls `write`, and again with more room for as long as it finds the disk full."""
        piece = _BLOCK_BYTES
        while True:
            try:
                return write()
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._release(piece):
                    raise
            piece *= 2

    def _release(self, piece: int) -> bool:
        """Returns whether anything was left to release."""
        with self._locked() as file:
            size = os.fstat(file).st_size
            if size <= self._floor:
                return False
            os.ftruncate(file, max(size - piece, self._floor))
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
