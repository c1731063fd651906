"""KV pages on disk: a file for each, named by its block hash, in folders by tenant and adapter.

A file has the magic bytes, a byte with a bit for each cache group that has its part, a CRC-32, and
then each rank's bytes. The CRC covers the block hash, that byte and the ranks' bytes. Any other
file is a miss, and is removed.
"""

import hashlib
import logging
import os
import secrets
import shutil
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from prometheus_client import Counter

from appliance.config.errors import StartError
from appliance.config.kv_sharing import OffloadConfig
from appliance.kv_cache.offload.host_table import HostEntry
from appliance.kv_cache.offload.page_fetch import PageFetch
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.offload.prefetch_policy import NUM_PAGES_IN_FLIGHT, PrefetchPolicy
from appliance.protocol.commands import FlushCache, RefusedError
from appliance.protocol.request import Identity

log = logging.getLogger(__name__)
_MAGIC = b"APKV1"
_GROUP_MASK_OFFSET = len(_MAGIC)
_CRC_BYTES = 4
_HEADER_BYTES = len(_MAGIC) + 1 + _CRC_BYTES
_NUM_FETCHES = 4  # That go on at once, and share the threads that read pages.
_EVICTED_FRACTION = 1 / 16  # Of the cap: what an eviction frees.
_SECONDS_BETWEEN_WARNINGS = 60
_Source = Literal["host", "disk"]


class _PageFile(NamedTuple):
    """A file in the cache. These sort by their last use."""

    used_at_ns: int
    num_bytes: int
    path: str


class DiskTier:
    """An LRU cache of pages in a folder, which is filled from host memory and read into it.

    It has no index, so several engines can share a folder. A file's mtime is its last use. One
    thread does all writing and removing, in the order of the calls.
    """

    def __init__(
        self,
        config: OffloadConfig,
        store: PageStore,
        policy: PrefetchPolicy,
        page_counters: Mapping[str, Counter],
    ) -> None:
        self.num_bytes = 0  # What the last scan found, and what this engine has written since.
        self._folder = Path(config.folder, "pages")
        self._max_bytes = config.disk_bytes
        self._store = store
        self._policy = policy
        self._page_counters = page_counters
        self._file_bytes = _HEADER_BYTES + store.page_bytes
        self._fetchers = ThreadPoolExecutor(_NUM_FETCHES, "disk-fetch")
        self._readers = ThreadPoolExecutor(NUM_PAGES_IN_FLIGHT, "disk-read")
        self._writer = ThreadPoolExecutor(1, "disk-write")
        self._queued_hashes: set[bytes] = set()
        self._bytes_since_scan = 0
        self._flushes: list[Future[int]] = []
        self._next_warning_at = 0.0
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartError(
                f"cannot make {self._folder} ({error.strerror}): set --hicache-storage-dir"
            ) from None
        self._writer.submit(self._scan_and_evict)

    def write(self, entries: list[HostEntry]) -> None:
        """Queues pages to be written. They are not pinned, so a slow disk only misses some."""
        queued = self._queued_hashes
        block_hashes = [entry.block_hash for entry in entries if entry.block_hash not in queued]
        # A longer queue would hold mostly pages that have left host memory.
        if block_hashes and len(queued) < 2 * len(self._store.table):
            queued.update(block_hashes)
            self._writer.submit(self._write_pages, block_hashes)

    def fetch(self, identity: Identity, block_hashes: list[bytes]) -> PageFetch | None:
        """Starts to read these pages into host memory, up to the first that the disk lacks."""
        self._flushes = [flush for flush in self._flushes if not flush.done()]
        if self._flushes:  # What it would read may be about to go.
            return None
        fetch = PageFetch(self._store.table, identity, is_overdue=self._policy.start_wait())
        num_present = fetch.pin_present(block_hashes)
        if num_present < len(block_hashes) or self._store.table.slots_per_snapshot:
            self._fetchers.submit(self._read_prefix, fetch, identity, block_hashes, num_present)
        else:
            fetch.finish()
        return fetch

    def flush(self, flush: FlushCache) -> Future[int]:
        """Removes pages, after all earlier writes. The future gets their number."""
        num_pages = self._writer.submit(self._remove, flush)
        self._flushes.append(num_pages)
        return num_pages

    def _path(self, identity: Identity, block_hash: bytes) -> Path:
        folder = self._folder / _folder_name(identity.tenant) / _folder_name(identity.adapter)
        return folder / block_hash[:1].hex() / block_hash.hex()

    def _write_pages(self, block_hashes: list[bytes]) -> None:
        paths = []
        # Backwards: each becomes host memory's most recently used, and the first matters most.
        for block_hash in reversed(block_hashes):
            self._queued_hashes.discard(block_hash)
            entry = self._store.table.pin(block_hash)
            if not entry:
                continue
            try:
                path = self._path(entry.identity, block_hash)
                self._write_page(entry, path)
                paths.append(path)
            except (OSError, RefusedError) as error:
                self._warn(error)
            finally:
                self._store.table.unpin([entry])
        _mark_used(paths[::-1])

    def _write_page(self, entry: HostEntry, path: Path) -> None:
        if self._has_all_groups(path, entry):
            return
        is_full = self.num_bytes + self._file_bytes > self._max_bytes
        # Other engines may write too, which only a scan shows.
        is_scan_due = self._bytes_since_scan > self._max_bytes * _EVICTED_FRACTION
        if is_full or is_scan_due:
            self._scan_and_evict(self._file_bytes)
        if self._file_bytes > self._max_bytes:
            return

        group_mask = bytes([entry.group_mask])  # Before the bytes: a save may add to the entry.
        shards = self._store.read(entry)
        crc = zlib.crc32(entry.block_hash + group_mask)
        for shard in shards:
            crc = zlib.crc32(shard, crc)
        _write_atomically(path, [_MAGIC + group_mask + crc.to_bytes(_CRC_BYTES), *shards])
        self.num_bytes += self._file_bytes
        self._bytes_since_scan += self._file_bytes
        self._page_counters["written"].inc()

    def _has_all_groups(self, path: Path, entry: HostEntry) -> bool:
        """Whether the page's file exists, and has the part of each cache group that `entry` has."""
        with suppress(OSError), path.open("rb") as file:
            if self._has_page_size(file):
                stored_mask = file.read(_HEADER_BYTES)[_GROUP_MASK_OFFSET]
                return (entry.group_mask & ~stored_mask) == 0
        return False

    def _has_page_size(self, file: BinaryIO) -> bool:
        return os.fstat(file.fileno()).st_size == self._file_bytes

    def _read_prefix(
        self, fetch: PageFetch, identity: Identity, block_hashes: list[bytes], num_present: int
    ) -> None:
        """Reads the pages that host memory lacks, and for a hybrid model their last snapshot."""
        table = self._store.table
        try:
            missing = block_hashes[num_present:]
            num_present += self._read_pages(fetch, identity, missing, self._policy.record_page_read)
            for block_hash in (
                reversed(block_hashes[:num_present]) if table.slots_per_snapshot else ()
            ):
                parts = table.snapshot_hashes(block_hash)
                if self._read_pages(fetch, identity, parts) == table.slots_per_snapshot:
                    break
        finally:
            fetch.finish()

    def _read_pages(
        self,
        fetch: PageFetch,
        identity: Identity,
        block_hashes: Iterable[bytes],
        on_read: Callable[[], None] = lambda: None,
    ) -> int:
        """Returns how many are then in host memory, up to the first that the disk lacks.

        The first is read alone, since most prompts miss there.
        """
        unread = iter(block_hashes)
        reads: deque[tuple[Path, Future[_Source | None]]] = deque()
        paths: list[Path] = []
        while not fetch.is_closed:
            for block_hash in islice(unread, NUM_PAGES_IN_FLIGHT - len(reads) if paths else 1):
                path = self._path(identity, block_hash)
                reads.append((path, self._readers.submit(self._read_page, fetch, block_hash, path)))
            if not reads:
                break
            path, read = reads.popleft()
            source = read.result()
            if not source:
                break
            if source == "disk":
                self._page_counters["read"].inc()
                on_read()
            paths.append(path)
        wait(read for _, read in reads)
        _mark_used(paths)
        return len(paths)

    def _read_page(self, fetch: PageFetch, block_hash: bytes, path: Path) -> _Source | None:
        """Returns where the page was found. It is then in host memory, and pinned."""
        if fetch.pin_present([block_hash]):  # Another request may have read it.
            return "host"
        try:
            with path.open("rb", buffering=0) as file:
                header = file.read(_HEADER_BYTES)
                if not (self._has_page_size(file) and header.startswith(_MAGIC)):
                    self._discard_corrupt(path)
                    return None
                fill = partial(self._fill_entry, path, file, header)
                if fetch.add_page(block_hash, header[_GROUP_MASK_OFFSET], fill):
                    return "disk"
        except FileNotFoundError:  # A plain miss.
            pass
        except (OSError, RefusedError) as error:
            self._warn(error)
        return None

    def _fill_entry(self, path: Path, file: BinaryIO, header: bytes, entry: HostEntry) -> bool:
        """Reads the rest of a file into host memory, and returns whether its CRC is right."""
        crc = zlib.crc32(entry.block_hash + bytes([header[_GROUP_MASK_OFFSET]]))

        def read_into(buffer: memoryview) -> None:
            nonlocal crc
            os.readv(file.fileno(), [buffer])
            crc = zlib.crc32(buffer, crc)

        self._store.fill(entry, read_into)
        if crc != int.from_bytes(header[-_CRC_BYTES:]):
            self._discard_corrupt(path)
            return False
        return True

    def _discard_corrupt(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        self._page_counters["corrupt"].inc()

    def _scan_and_evict(self, bytes_needed: int = 0) -> None:
        """Counts the folder's bytes. Past the cap, it removes the least recently used files."""
        files = sorted(_page_files(self._folder))
        num_bytes = sum(file.num_bytes for file in files)
        if num_bytes + bytes_needed > self._max_bytes:
            for file in files:
                if num_bytes + bytes_needed <= self._max_bytes * (1 - _EVICTED_FRACTION):
                    break
                with suppress(OSError):
                    os.unlink(file.path)
                num_bytes -= file.num_bytes
        self.num_bytes = num_bytes
        self._bytes_since_scan = 0

    def _remove(self, flush: FlushCache) -> int:
        tenant = "*" if flush.tenant is None else _folder_name(flush.tenant)
        adapters = ["*"] if flush.adapters is None else map(_folder_name, flush.adapters)
        num_pages = 0
        for adapter in adapters:
            for folder in self._folder.glob(f"{tenant}/{adapter}"):
                num_pages += sum(1 for _ in _page_files(folder))
                shutil.rmtree(folder, ignore_errors=True)
        self._scan_and_evict()
        return num_pages

    def _warn(self, error: Exception) -> None:
        if time.monotonic() > self._next_warning_at:
            self._next_warning_at = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
            log.warning("The disk tier misses pages: %s", error)


def _folder_name(text: str) -> str:
    """A safe name for a tenant or an adapter, which may be any text."""
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _write_atomically(path: Path, parts: list[memoryview | bytes]) -> None:
    """Writes a file that only its owner may read. It is not synced: the CRC catches a torn one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{secrets.token_hex(4)}")
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.writelines(parts)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _page_files(folder: Path) -> Iterator[_PageFile]:
    for parent, _, names in os.walk(folder):
        for name in names:
            path = os.path.join(parent, name)
            with suppress(OSError):  # Another engine may have removed it.
                status = os.stat(path)
                yield _PageFile(status.st_mtime_ns, status.st_size, path)


def _mark_used(paths: list[Path]) -> None:
    """Makes a prefix's files the newest. The last is evicted first, as it needs those before it."""
    now = time.time_ns()
    for index, path in enumerate(paths):
        with suppress(OSError):
            os.utime(path, ns=(now, now - index))
