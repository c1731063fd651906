"""Host memory as one store of whole pages, whichever ranks hold their parts."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from appliance.distributed.worker_links import Workers, answers
from appliance.kv_cache.events import Offer
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.kv_cache.offload.host_table import Entry, HostTable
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

    def save(self, offers: list[Offer]) -> list[Entry]:
        """On the loop. Returns the entries that have changed, which are not pinned."""
        table, moves, changed, held = self.table, list[PageMove](), list[Entry](), list[Entry]()
        with table.lock:  # No thread may find an entry before its copy is under way.
            for identity, pages in offers:
                for digest, page, window_page in pages:
                    has_window = window_page != NULL_PAGE
                    if not (entry := table.pin(digest)):
                        if not (entry := table.reserve(digest, identity, has_window)):
                            break
                        table.publish(entry)
                    elif entry.has_window or not has_window:
                        held.append(entry)
                        continue
                    else:
                        page, entry.has_window = NULL_PAGE, True
                    moves.append(PageMove(entry.slot, page, window_page))
                    held.append(entry)
                    changed.append(entry)
            if moves:
                self._workers.tell(SavePages(moves))
                self.pages.save(moves)
            table.unpin(held)
        return changed

    def read(self, entry: Entry) -> list[memoryview | bytes]:
        """For any thread, while the entry is pinned."""
        return [self.pages.view(entry.slot), *self._workers.ask(ReadPage(entry.slot))]

    def fill(self, entry: Entry, read_into: Callable[[memoryview], None]) -> None:
        read_into(self.pages.view(entry.slot))
        sent = []
        for rank, size in enumerate(self.sizes[1:], 1):
            read_into(memoryview(data := bytearray(size)))
            sent.append(self._workers.start(WritePage(entry.slot, bytes(data)), rank))
        answers(sent)


class Arrival:
    """A `Delivery`. Its pages stay pinned until the sequence has its own, or has ended."""

    def __init__(self, table: HostTable, identity: Identity, is_late: Callable[[], bool]) -> None:
        self.outcome: Future[int | None] = Future()
        self.closed = threading.Event()
        self.on_close: Callable[[], None] = lambda: None
        self._table = table
        self._identity = identity
        self._is_late = is_late
        self._flushes = table.flushes
        self._pinned: list[Entry] = []

    def keep_run(self, digests: list[bytes]) -> int:
        """Pins those of the first pages that are in host memory already. Returns their number."""
        self._keep(run := self._table.pin_run(digests))
        return len(run)

    def receive(self, digest: bytes, has_window: bool, fill: Callable[[Entry], bool]) -> bool:
        """Says whether there was room, and `fill` found the page good."""
        if not (entry := self._table.reserve(digest, self._identity, has_window)):
            return False
        try:
            is_good = fill(entry)
            with self._table.lock:
                if is_good and self._table.flushes == self._flushes:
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

    def _keep(self, entries: list[Entry]) -> None:
        with self._table.lock:
            self._pinned += entries
            if self.closed.is_set():
                self._table.unpin(self._pinned)
                self._pinned = []
