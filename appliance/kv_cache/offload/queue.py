"""The scheduler's side of KV offloading. It only keeps lists; the offloader does the copies."""

from typing import NamedTuple

from appliance.kv_cache.offload.host_table import HostEntry, HostTable
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.request import Identity


class OfferedPage(NamedTuple):
    """One node's KV on the device."""

    block_hash: bytes
    pages: tuple[int, ...]  # By cache group; the null page if a group has none.


class Offer(NamedTuple):
    """Consecutive pages that host memory should have. They stay as they are until the next plan."""

    identity: Identity
    pages: list[OfferedPage]


class HostPrefix(NamedTuple):
    """Consecutive pages that host memory has. A hybrid model's end at a snapshot."""

    entries: list[HostEntry]
    snapshot_slots: tuple[int, ...] = ()


class OffloadQueue:
    """The pages to save, and those being restored, since the last plan."""

    def __init__(self, table: HostTable, *, saves: bool) -> None:
        self._table = table
        self._saves = saves
        self._offers: list[Offer] = []
        self._restoring: list[HostEntry] = []

    def offer(self, identity: Identity, nodes: list[Node]) -> None:
        """Asks for these nodes' pages to be saved, or to count as used if they have been."""
        if not self._saves:
            return
        pages = [OfferedPage(n.block_hash, tuple(n.pages)) for n in nodes if n.block_hash]
        if pages:
            self._offers.append(Offer(identity, pages))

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
