"""Host memory as one store of whole pages, whichever ranks hold their parts."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from appliance.distributed.worker_links import Workers, answers
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.kv_cache.offload.host_table import HostEntry, HostTable, group_mask_of
from appliance.kv_cache.offload.queue import Offer, OfferedPage
from appliance.protocol.plan import NULL_PAGE, PageMove
from appliance.protocol.request import Identity
from appliance.protocol.workers import ReadPage, SavePages, WritePage


class PageStore:
    def __init__(
        self, table: HostTable, pages: HostPages, workers: Workers, their_bytes: list[int]
    ) -> None:
        self.table = table
        self.pages = pages
        self.sizes = [pages.page_bytes, *their_bytes]
        self._workers = workers

    def save(self, offers: list[Offer]) -> list[HostEntry]:
        """Starts to copy what host memory lacks of these pages. It runs on the engine's loop.

        Returns the entries that have changed, which are not pinned.
        """
        moves: list[PageMove] = []
        changed: list[HostEntry] = []
        pinned: list[HostEntry] = []
        with self.table.lock:  # No thread may find an entry before its copy is under way.
            for offer in offers:
                for page in offer.pages:
                    entry = self.table.pin(page.block_hash) or self._add(page, offer.identity)
                    if not entry:
                        break
                    pinned.append(entry)
                    missing = tuple(
                        NULL_PAGE if entry.has_group(group) else number
                        for group, number in enumerate(page.pages)
                    )
                    if added_groups := group_mask_of(missing):
                        entry.group_mask |= added_groups
                        moves.append(PageMove(entry.slot, missing))
                        changed.append(entry)
            if moves:
                self._workers.tell(SavePages(moves))
                self.pages.save(moves)
            self.table.unpin(pinned)
        return changed

    def _add(self, page: OfferedPage, identity: Identity) -> HostEntry | None:
        """A pinned entry that has no group's part yet, unless host memory is all pinned."""
        entry = self.table.reserve(page.block_hash, identity, group_mask=0)
        if entry:
            self.table.publish(entry)
        return entry

    def read(self, entry: HostEntry) -> list[memoryview | bytes]:
        """For any thread, while the entry is pinned."""
        return [self.pages.view(entry.slot), *self._workers.ask(ReadPage(entry.slot))]

    def fill(self, entry: HostEntry, read_into: Callable[[memoryview], None]) -> None:
        read_into(self.pages.view(entry.slot))
        sent = []
        for rank, size in enumerate(self.sizes[1:], 1):
            read_into(memoryview(data := bytearray(size)))
            sent.append(self._workers.start(WritePage(entry.slot, bytes(data)), rank))
        answers(sent)


class Arrival:
    """A `PendingKV`. Its pages stay pinned until the sequence has its own, or has ended."""

    def __init__(self, table: HostTable, identity: Identity, is_late: Callable[[], bool]) -> None:
        self.outcome: Future[int | None] = Future()
        self.closed = threading.Event()
        self.on_close: Callable[[], None] = lambda: None
        self._table = table
        self._identity = identity
        self._is_late = is_late
        self._flushes = table.num_flushes
        self._pinned: list[HostEntry] = []

    def keep_run(self, digests: list[bytes]) -> int:
        """Pins those of the first pages that are in host memory already. Returns their number."""
        self._keep(run := self._table.pin_prefix(digests))
        return len(run)

    def receive(self, digest: bytes, group_mask: int, fill: Callable[[HostEntry], bool]) -> bool:
        """Says whether there was room, and `fill` found the page good."""
        if not (entry := self._table.reserve(digest, self._identity, group_mask)):
            return False
        try:
            is_good = fill(entry)
            with self._table.lock:
                if is_good and self._table.num_flushes == self._flushes:
                    self._table.publish(entry)
        finally:
            self._keep([entry])
        return is_good

    def done(self) -> bool:
        return self.outcome.done() or self._is_late()

    def result(self) -> int | None:
        return self.outcome.result() if self.outcome.done() else None

    def close(self) -> None:
        self.closed.set()
        self.on_close()
        self._keep([])

    def _keep(self, entries: list[HostEntry]) -> None:
        with self._table.lock:
            self._pinned += entries
            if self.closed.is_set():
                self._table.unpin(self._pinned)
                self._pinned = []
