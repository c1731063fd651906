"""What the pool tells those outside the device: the lower tiers, and the routers that listen."""

from collections.abc import Callable
from typing import NamedTuple

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.offload.host_table import Entry, HostTable
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, Event
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.request import Identity


class Offer(NamedTuple):
    """Pages in a row. They stay as they are until the next plan."""

    identity: Identity
    pages: list[tuple[bytes, int, int]]  # Digest, page, and the windowed layers' page.


class KVCacheEvents:
    """The engine empties its three lists before each plan."""

    def __init__(
        self, basis: Callable[[], str], host: HostTable | None, saves: bool, has_events: bool
    ) -> None:
        self.basis = basis
        self.host = host
        self.offers: list[Offer] = []
        self.restoring: list[Entry] = []  # Pinned until the plan's copies are under way.
        self.events: list[Event] = []
        self._saves = saves
        self._has_events = has_events

    def chain(
        self, identity: Identity, media_hashes: dict[int, int], earlier: BlockHashes | None
    ) -> BlockHashes:
        basis = self.basis()
        return (
            earlier
            if earlier and earlier.basis == basis
            else BlockHashes(basis, identity, media_hashes)
        )

    def offer(self, identity: Identity, nodes: list[Node]) -> None:
        if self._saves and (
            pages := [(n.digest, n.page, n.window_page) for n in nodes if n.digest]
        ):
            self.offers.append(Offer(identity, pages))

    def stored(self, nodes: list[Node], tokens: list[int]) -> None:
        """New ones, each the child of the one before."""
        if self._has_events and nodes:
            parent = nodes[0].parent
            above = _hash(parent) if isinstance(parent, Node) and parent.digest else None
            self.events.append(BlockStored([*map(_hash, nodes)], above, tokens, PAGE_SIZE))

    def removed(self, nodes: list[Node]) -> None:
        if self._has_events and (hashes := [_hash(node) for node in nodes if node.digest]):
            if self.events and isinstance(last := self.events[-1], BlockRemoved):
                last.block_hashes.extend(hashes)
            else:
                self.events.append(BlockRemoved(hashes))

    def flushed(self, nodes: list[Node], is_all: bool) -> None:
        self.offers.clear()
        if not is_all:
            self.removed(nodes[::-1])
        elif self._has_events:
            self.events.append(AllBlocksCleared())


def _hash(node: Node) -> int:
    return int.from_bytes(node.digest[:8], signed=True)
