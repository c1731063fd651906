"""The KV pages in the host memory of all ranks, as one store."""

from collections.abc import Callable

from appliance.distributed.worker_links import Workers, wait_for_all
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.kv_cache.offload.host_table import HostEntry, HostTable, group_mask_of
from appliance.kv_cache.offload.queue import Offer, OfferedPage
from appliance.protocol.plan import NULL_PAGE, PageMove
from appliance.protocol.request import Identity
from appliance.protocol.workers import ReadPage, SavePages, WritePage


class PageStore:
    """Rank 0's access to pages in host memory. All ranks keep a page's shards in one slot."""

    def __init__(
        self, table: HostTable, pages: HostPages, workers: Workers, worker_page_bytes: list[int]
    ) -> None:
        self.table = table
        self.pages = pages
        self.page_bytes = pages.page_bytes + sum(worker_page_bytes)  # Over all ranks.
        self._workers = workers
        self._worker_page_bytes = worker_page_bytes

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
                self._workers.send(SavePages(moves))
                self.pages.save(moves)
            self.table.unpin(pinned)
        return changed

    def read(self, entry: HostEntry) -> list[memoryview | bytes]:
        """Each rank's bytes of a page. Any thread may call it, while the entry is pinned."""
        return [self.pages.view(entry.slot), *self._workers.call_all(ReadPage(entry.slot))]

    def fill(self, entry: HostEntry, read_into: Callable[[memoryview], None]) -> None:
        """Fills a reserved entry. `read_into` is called for each rank's bytes, in order."""
        read_into(self.pages.view(entry.slot))
        writes = []
        for rank, num_bytes in enumerate(self._worker_page_bytes, start=1):
            shard = bytearray(num_bytes)
            read_into(memoryview(shard))
            writes.append(self._workers.submit(WritePage(entry.slot, bytes(shard)), rank))
        wait_for_all(writes)

    def _add(self, page: OfferedPage, identity: Identity) -> HostEntry | None:
        """A pinned entry that has no group's part yet, unless host memory is all pinned."""
        entry = self.table.reserve(page.block_hash, identity, group_mask=0)
        if entry:
            self.table.publish(entry)
        return entry
