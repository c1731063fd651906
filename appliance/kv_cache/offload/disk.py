"""Pages on disk: a file for each, named by its digest, in folders by tenant and adapter.

A file is the mark, a byte with a bit for each cache group that has its part, a CRC-32 of the
digest and the rest, and each rank's bytes. Any other file is a miss, and is removed.
"""

import hashlib
import logging
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from prometheus_client import Counter

from appliance.config.errors import StartError
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.page_store import Arrival, PageStore
from appliance.protocol.commands import FlushCache, RefusedError
from appliance.protocol.request import Identity

log = logging.getLogger(__name__)
_MARK, _HEADER_BYTES = b"APKV1", 10
_READ_SECONDS = 10  # Then the request goes on with what has come.
_TRIM_SHARE = 1 / 16  # Of the cap: what a trim frees.
_QUIET_SECONDS = 60


class DiskTier:
    """It has no index, so several engines can share a folder. A file's time is its last use."""

    def __init__(
        self, folder: Path, most_bytes: int, store: PageStore, page_counters: Mapping[str, Counter]
    ) -> None:
        self._page_counters = page_counters
        self.num_bytes = 0  # At the last look, and what we have written since.
        self._folder = folder / "pages"
        self._most_bytes = most_bytes
        self._store = store
        self._file_bytes = _HEADER_BYTES + sum(store.sizes)
        self._readers = ThreadPoolExecutor(4, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._queued: set[bytes] = set()  # No more than host memory holds.
        self._unseen = 0  # Bytes written since the last look.
        self._flushes: list[Future[int]] = []
        self._next_warning = 0.0
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(
                f"cannot make {self._folder} ({error.strerror}): set --hicache-storage-dir"
            ) from None
        self._writer.submit(self._trim, 0)

    def write(self, entries: list[HostEntry]) -> None:
        digests = [entry.block_hash for entry in entries if entry.block_hash not in self._queued]
        if digests and len(self._queued) < 2 * len(self._store.table):
            self._queued.update(digests)
            self._writer.submit(self._write_all, digests)

    def fetch(self, identity: Identity, digests: list[bytes]) -> Arrival | None:
        self._flushes = [flush for flush in self._flushes if not flush.done()]
        if self._flushes:  # What it would read may be about to go.
            return None
        deadline = time.monotonic() + _READ_SECONDS
        arrival = Arrival(self._store.table, identity, lambda: time.monotonic() > deadline)
        if missing := digests[arrival.keep_run(digests) :]:
            self._readers.submit(self._read_all, arrival, identity, missing)
        else:
            arrival.outcome.set_result(None)
        return arrival

    def flush(self, order: FlushCache) -> Future[int]:
        """Its result is the number of pages, once what was to be written before has been."""
        self._flushes.append(self._writer.submit(self._remove, order))
        return self._flushes[-1]

    def _path(self, identity: Identity, digest: bytes) -> Path:
        group = self._folder / _name(identity.tenant) / _name(identity.adapter)
        return group / digest[:1].hex() / digest.hex()

    def _write_all(self, digests: list[bytes]) -> None:
        paths = []
        for digest in reversed(digests):  # Each becomes host memory's most recently used.
            self._queued.discard(digest)
            if entry := self._store.table.pin(digest):
                try:
                    paths.append(self._write(entry))
                except (OSError, RefusedError) as error:
                    self._warn(error)
                finally:
                    self._store.table.unpin([entry])
        _touch(paths[::-1])

    def _write(self, entry: HostEntry) -> Path:
        path = self._path(entry.identity, entry.block_hash)
        with suppress(OSError), path.open("rb") as file:
            is_whole = os.fstat(file.fileno()).st_size == self._file_bytes
            if is_whole and not entry.group_mask & ~file.read(_HEADER_BYTES)[len(_MARK)]:
                return path  # The file has every group that the entry has.
        is_full = self.num_bytes + self._file_bytes > self._most_bytes
        if is_full or self._unseen > self._most_bytes * _TRIM_SHARE:  # Others may write too.
            self._trim(self._file_bytes)
        if self._file_bytes > self._most_bytes:
            return path
        flag = bytes([entry.group_mask])
        parts, check = self._store.read(entry), zlib.crc32(entry.block_hash + flag)
        for part in parts:
            check = zlib.crc32(part, check)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{secrets.token_hex(4)}")
        try:
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.writelines([_MARK + flag + check.to_bytes(4), *parts])
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        self.num_bytes, self._unseen = (
            self.num_bytes + self._file_bytes,
            self._unseen + self._file_bytes,
        )
        self._page_counters["written"].inc()
        return path

    def _read_all(self, arrival: Arrival, identity: Identity, digests: list[bytes]) -> None:
        paths = []
        try:
            for digest in digests:
                path = self._path(identity, digest)
                if arrival.closed.is_set() or not (
                    arrival.keep_run([digest]) or self._read(arrival, digest, path)
                ):
                    break
                paths.append(path)
        except FileNotFoundError:
            pass
        except (OSError, RefusedError) as error:
            self._warn(error)
        finally:
            arrival.outcome.set_result(None)
        _touch(paths)

    def _read(self, arrival: Arrival, digest: bytes, path: Path) -> bool:
        with path.open("rb", buffering=0) as file:
            header = file.read(_HEADER_BYTES)
            is_whole = os.fstat(file.fileno()).st_size == self._file_bytes
            if not (is_whole and header.startswith(_MARK)):
                return self._discard(path)
            fill = partial(self._fill, path, file, header)
            return arrival.receive(digest, header[len(_MARK)], fill)

    def _fill(self, path: Path, file: BinaryIO, header: bytes, entry: HostEntry) -> bool:
        check = zlib.crc32(entry.block_hash + header[len(_MARK) : -4])

        def read_into(buffer: memoryview) -> None:
            nonlocal check
            os.readv(file.fileno(), [buffer])
            check = zlib.crc32(buffer, check)

        self._store.fill(entry, read_into)
        if check != int.from_bytes(header[-4:]):
            return self._discard(path)
        self._page_counters["read"].inc()
        return True

    def _discard(self, path: Path) -> bool:
        path.unlink(missing_ok=True)
        self._page_counters["corrupt"].inc()
        return False

    def _trim(self, needed: int) -> None:
        files = sorted(_files(self._folder))
        total = sum(size for _, size, _ in files)
        if total + needed > self._most_bytes:
            for _, size, path in files:
                if total + needed <= self._most_bytes * (1 - _TRIM_SHARE):
                    break
                with suppress(OSError):
                    os.unlink(path)
                total -= size
        self.num_bytes, self._unseen = total, 0

    def _remove(self, order: FlushCache) -> int:
        tenant, pages = "*" if order.tenant is None else _name(order.tenant), 0
        for adapter in ["*"] if order.adapters is None else map(_name, order.adapters):
            for group in self._folder.glob(f"{tenant}/{adapter}"):
                pages += sum(1 for _ in _files(group))
                shutil.rmtree(group, ignore_errors=True)
        self._trim(0)
        return pages

    def _warn(self, error: Exception) -> None:
        if time.monotonic() > self._next_warning:
            self._next_warning = time.monotonic() + _QUIET_SECONDS
            log.warning("The disk tier misses pages: %s", error)


def _name(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _files(folder: Path) -> Iterable[tuple[int, int, str]]:
    """The time, size and path of each."""
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = os.stat(path := os.path.join(parent, name))
                yield status.st_mtime_ns, status.st_size, path


def _touch(paths: list[Path]) -> None:
    """The last is made the oldest, since a page is of no use without those before it."""
    now = time.time_ns()
    for index, path in enumerate(paths):
        with suppress(OSError):
            os.utime(path, ns=(now, now - index))
