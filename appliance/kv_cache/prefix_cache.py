"""The prefix cache's policy: which nodes of the radix tree are held, and which is evicted next."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable

from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.radix_tree import Node, PrefixKey, RadixTree
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.request import Identity


class PrefixCache:
    """A radix tree whose nodes are either held by running sequences or evictable.

    A sequence holds a path: the nodes from a root down to its last published page. The cache knows
    nothing of pages. It calls `on_removed` for a node that has left the tree, and once more when
    the last sequence lets go of a node that a flush removed while it was held.
    """

    def __init__(
        self, num_groups: int, on_removed: Callable[[Node], None], events: KVCacheEvents | None
    ) -> None:
        self.tree = RadixTree(num_groups)
        self._on_removed = on_removed
        self._events = events
        # Least recently used first. Whoever holds a node holds its ancestors and lets go of them
        # later, so the first entry is always a leaf.
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def hold(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not node.ref_count:
                del self._evictable[node]
            node.ref_count += 1

    def touch(self, leaf: Node) -> None:
        """Counts a use of a node that is read once, and not held."""
        if not leaf.ref_count:
            self._evictable.move_to_end(leaf)

    def release(self, path: list[Node], *, is_flushed: bool) -> None:
        for node in reversed(path):
            node.ref_count -= 1
            if node.ref_count:
                continue
            if is_flushed:
                self._on_removed(node)
            else:
                self._evictable[node] = None

    def drop_partial_leaf(self, path: list[Node]) -> None:
        """Removes a sequence's own last node if it is not full, since its page is still growing."""
        if path and len(path[-1].tokens) < PAGE_SIZE:
            self._remove(path.pop())

    def extend(self, key: PrefixKey, path: list[Node], num_tokens: int) -> list[Node]:
        """Lengthens a path of full nodes to `num_tokens`. Returns the nodes that are new.

        Where another sequence has published the same page first, the path takes that one's node.
        """
        parent = path[-1] if path else self.tree.root(key.identity)
        pages_of_tokens = key.by_page(len(path) * PAGE_SIZE, num_tokens)
        for index, tokens in enumerate(pages_of_tokens):
            node, num_shared = parent.nearest(tokens)
            if node is None or num_shared < len(tokens):
                branch = self.tree.attach(parent, pages_of_tokens[index:])
                path += branch
                return branch
            if len(tokens) < PAGE_SIZE:
                break
            self.hold([node])
            path.append(node)
            parent = node
        return []

    def evict(self) -> None:
        """Removes the least recently used leaf."""
        leaf, _ = self._evictable.popitem(last=False)
        self._remove(leaf)

    def flush(self, is_chosen: Callable[[Identity], bool]) -> int:
        """Removes the prefixes of some identities, held or not. Returns their tokens."""
        nodes = self.tree.remove_identities(is_chosen)
        for node in nodes:
            self._evictable.pop(node, None)
            self._on_removed(node)
        if self._events:
            self._events.flushed(nodes, is_empty=not self.tree)
        return sum(len(node.tokens) for node in nodes)

    def check(self, paths: Iterable[list[Node]]) -> None:
        """Asserts that, given the paths of all running sequences, no hold has leaked."""
        holds = Counter(node for path in paths for node in path)
        nodes = {*self.tree, *holds}
        assert all(node.ref_count == holds[node] for node in nodes), "a hold leaked"
        assert set(self._evictable) == {node for node in nodes if not node.ref_count}

    def _remove(self, leaf: Node) -> None:
        self.tree.detach(leaf)
        if self._events:
            self._events.removed([leaf])
        self._on_removed(leaf)
