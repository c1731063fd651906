"""KV events: the changes to the prefix cache that cache-aware routers follow."""

from appliance.kv_cache.radix_tree import Node
from appliance.protocol.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, Event
from appliance.protocol.plan import PAGE_SIZE


class KVCacheEvents:
    """Changes to the prefix cache since the last step.

    The engine drains them before it sends that step's outputs. Only full pages are reported.
    """

    def __init__(self) -> None:
        self._events: list[Event] = []

    def drain(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stored(self, branch: list[Node], tokens: list[int]) -> None:
        """Reports new nodes, each of which is the child of the one before."""
        parent = branch[0].parent
        assert isinstance(parent, Node)
        parent_hash = _short_hash(parent) if parent.block_hash else None  # A root has none.
        hashes = [_short_hash(node) for node in branch]
        self._events.append(BlockStored(hashes, parent_hash, tokens, PAGE_SIZE))

    def removed(self, nodes: list[Node]) -> None:
        """Reports nodes that have left the tree, children first."""
        hashes = [_short_hash(node) for node in nodes if node.block_hash]
        if not hashes:
            return
        last = self._events[-1] if self._events else None
        if isinstance(last, BlockRemoved):
            last.block_hashes.extend(hashes)
        else:
            self._events.append(BlockRemoved(hashes))

    def flushed(self, nodes: list[Node], *, is_empty: bool) -> None:
        """Reports a flush of `nodes`, which come parents first, and whether it left nothing."""
        if is_empty:
            self._events.append(AllBlocksCleared())
        else:
            self.removed(nodes[::-1])


def _short_hash(node: Node) -> int:
    """The signed 64 bits that the events' format has room for."""
    return int.from_bytes(node.block_hash[:8], signed=True)
