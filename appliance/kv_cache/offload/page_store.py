"""The KV pages in the host memory of all ranks, as one store."""

from collections.abc import Callable
from typing import NamedTuple

from appliance.distributed.worker_links import Workers, wait_for_all
from appliance.kv_cache.offload.host_pages import HostPages
from appliance.kv_cache.offload.host_table import HostEntry, HostTable, group_mask_of
from appliance.kv_cache.offload.queue import Offer
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PageMove
from appliance.protocol.request import Identity
from appliance.protocol.workers import ReadPage, ResizeHostPages, SavePages, WritePage


class _Saving(NamedTuple):
    """What one call of `PageStore.save` has gathered."""

    moves: list[PageMove]
    changed: list[HostEntry]
    pinned: list[HostEntry]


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

    def resize(self, num_slots: int) -> None:
        """Takes or frees memory on all ranks. One thread at a time may call it, beside steps."""
        if num_slots < self.table.num_slots:
            self.table.resize(num_slots)
        on_workers = self._workers.submit_all(ResizeHostPages(num_slots))
        try:
            self.pages.resize(num_slots)
        finally:
            wait_for_all(on_workers)
        self.table.resize(num_slots)

    def save(self, offers: list[Offer]) -> list[HostEntry]:
        """Starts to copy what host memory lacks of these pages. It runs on the engine's loop.

        Returns the entries that have changed, which are not pinned.
        """
        saving = _Saving(moves=[], changed=[], pinned=[])
        with self.table.lock:  # No thread may find an entry before its copy is under way.
            for offer in offers:
                self._add_offer(offer, saving)
            if saving.moves:
                self._workers.send(SavePages(saving.moves))
                self.pages.save(saving.moves)
            self.table.unpin(saving.pinned)
        return saving.changed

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

    def _add_offer(self, offer: Offer, saving: _Saving) -> None:
        """Orders the copy of what host memory lacks of these pages, as far as there is room."""
        table = self.table
        identity, nodes = offer
        entries = table.pin_prefix([node.block_hash for node in nodes])
        saving.pinned.extend(entries)
        for index, node in enumerate(nodes):
            if index < len(entries):
                entry = entries[index]
            elif added := table.pin(node.block_hash) or self._add_entry(node.block_hash, identity):
                entry = added
                saving.pinned.append(entry)
            else:
                return
            kv_pages = node.pages[:-1] if table.slots_per_snapshot else node.pages
            if missing_groups := group_mask_of(kv_pages) & ~entry.group_mask:
                if entry.group_mask:
                    kv_pages = [
                        NULL_PAGE if entry.has_group(group) else page
                        for group, page in enumerate(kv_pages)
                    ]
                entry.group_mask |= missing_groups
                saving.moves.append(PageMove(entry.slot, tuple(kv_pages)))
                saving.changed.append(entry)
            if table.slots_per_snapshot and node.pages[-1] != NULL_PAGE:
                self._add_snapshot(node, identity, saving)

    def _add_snapshot(self, node: Node, identity: Identity, saving: _Saving) -> None:
        """Orders the copy of a whole snapshot, unless all of it is there, or it does not fit."""
        table = self.table
        if present := table.pin_snapshot(node.block_hash):
            saving.pinned.extend(present)
            return
        if table.num_available < table.slots_per_snapshot:
            return
        added = (self._add_entry(key, identity) for key in table.snapshot_hashes(node.block_hash))
        parts = [part for part in added if part]
        saving.pinned.extend(parts)
        saving.changed.extend(parts)
        only_snapshot = (*[NULL_PAGE] * (len(node.pages) - 1), node.pages[-1])
        slots = tuple(part.slot for part in parts)
        saving.moves.append(PageMove(slots[0], only_snapshot, slots))

    def _add_entry(self, block_hash: bytes, identity: Identity) -> HostEntry | None:
        """A pinned entry that has no group's part yet, unless host memory is all pinned."""
        entry = self.table.reserve(block_hash, identity, group_mask=0)
        if entry:
            self.table.publish(entry)
        return entry
