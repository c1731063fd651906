"""A sparse file with a row of counters for each account, which processes share."""

import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import psutil

Row = TypeVar("Row")
_LENGTH_BYTES = 2  # A row starts with the length of its msgpack.
_ROWS_PER_READ = 128


class RowFile(Generic[Row]):
    """Rows by their numbers, in the page cache. `with` takes the one lock that covers them all.

    The lock dies with its process, and the file has no capacity to run out of.
    """

    def __init__(self, path: Path, row_type: type[Row], row_bytes: int) -> None:
        self.pid = os.getpid()
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._row_bytes = row_bytes
        self._decode = msgspec.msgpack.Decoder(row_type).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._thread_lock = threading.Lock()  # A file's lock does not keep threads apart.

    def __enter__(self) -> None:
        self._thread_lock.acquire()
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX)
        except BaseException:
            self._thread_lock.release()
            raise

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._thread_lock.release()

    def read(self, number: int) -> Row | None:
        return self._decode_row(os.pread(self._file, self._row_bytes, number * self._row_bytes))

    def write(self, number: int, row: Row) -> None:
        data = self._encode(row)
        os.pwrite(self._file, len(data).to_bytes(_LENGTH_BYTES) + data, number * self._row_bytes)

    def scan(self) -> Iterator[Row]:
        """All rows that have been written. It takes the lock itself, for a few at a time."""
        read_bytes = _ROWS_PER_READ * self._row_bytes
        for start in range(0, os.fstat(self._file).st_size, read_bytes):
            with self:
                data = memoryview(os.pread(self._file, read_bytes, start))
            for offset in range(0, len(data), self._row_bytes):
                if row := self._decode_row(data[offset:]):
                    yield row

    def drop_dead(self, by_pid: dict[int, Any]) -> None:
        """Removes what processes held that have died."""
        for pid in list(by_pid):
            if pid != self.pid and not psutil.pid_exists(pid):
                del by_pid[pid]

    def _decode_row(self, data: bytes | memoryview) -> Row | None:
        size = int.from_bytes(data[:_LENGTH_BYTES])
        return self._decode(data[_LENGTH_BYTES : _LENGTH_BYTES + size]) if size else None
