"""The scheduler's side of KV offloading. It only keeps lists; the offloader does the copies."""

from typing import NamedTuple

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.offload.host_table import HostEntry, HostTable
from appliance.kv_cache.offload.reuse_filter import ReuseFilter
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.request import Identity


class Offer(NamedTuple):
    """Consecutive pages that host memory should have. Nobody is given one until the next plan."""

    identity: Identity
    nodes: list[Node]


class HostPrefix(NamedTuple):
    """Consecutive pages that host memory has. A hybrid model's end at a snapshot."""

    entries: list[HostEntry]
    snapshot_slots: tuple[int, ...] = ()


class OffloadQueue:
    """The pages to save, and those being restored, since the last plan."""

    def __init__(self, table: HostTable, *, saves: bool, is_selective: bool = False) -> None:
        """With `is_selective`, only the pages that are likely to be restored are saved."""
        self._table = table
        self._saves = saves
        self._reuse_filter = ReuseFilter() if is_selective else None
        self._offers: list[Offer] = []
        self._restoring: list[HostEntry] = []

    def admit(self, block_hashes: BlockHashes, tokens: list[int]) -> bool:
        """Notes a sequence's start, and returns whether its pages are to be offered."""
        if not self._reuse_filter:
            return self._saves
        first = block_hashes.up_to(tokens, min(len(tokens), PAGE_SIZE))
        return bool(first) and self._reuse_filter.record(first[0])

    def offer(self, identity: Identity, nodes: list[Node], *, is_device_filling: bool) -> None:
        """Asks for these nodes' pages to be saved, or to count as used if they have been."""
        if self._reuse_filter and not is_device_filling:
            return
        if full_nodes := [node for node in nodes if node.block_hash]:
            self._offers.append(Offer(identity, full_nodes))

    def has_page(self, block_hash: bytes) -> bool:
        return block_hash in self._table

    def take_offers(self) -> list[Offer]:
        offers, self._offers = self._offers, []
        return offers

    def pin_for_restore(self, block_hashes: list[bytes]) -> HostPrefix:
        """These pages, up to the first that host memory lacks, and then back to a snapshot."""
        entries = self._table.pin_prefix(block_hashes)
        self._restoring += entries
        if not self._table.slots_per_snapshot:
            return HostPrefix(entries)
        for index in reversed(range(len(entries))):
            if parts := self._table.pin_snapshot(entries[index].block_hash):
                self._restoring += parts
                return HostPrefix(entries[: index + 1], tuple(part.slot for part in parts))
        return HostPrefix([])

    def unpin_restored(self) -> None:
        """Called once the last plan's copies are under way."""
        if self._restoring:
            self._table.unpin(self._restoring)
            self._restoring = []
