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

    def pin_for_restore(self, block_hashes: list[bytes]) -> list[HostEntry]:
        """The entries of these pages, up to the first that host memory lacks."""
        entries = self._table.pin_prefix(block_hashes)
        self._restoring += entries
        return entries

    def unpin_restored(self) -> None:
        """Called once the last plan's copies are under way."""
        if self._restoring:
            self._table.unpin(self._restoring)
            self._restoring = []
