"""The base of the cache groups that evict their pages by themselves."""

from collections import Counter, OrderedDict

from appliance.kv_cache.groups.base import CacheGroup, PageTable, Spec
from appliance.kv_cache.prefix_cache import PrefixCache
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE


class LRUCacheGroup(CacheGroup[Spec]):
    """A pool in which a sequence holds only its latest pages.

    A page is free, held by sequences, or evictable. Eviction has an order of its own, and leaves
    the page's node in the tree, without a page of this group.
    """

    def __init__(
        self, spec: Spec, *, index: int, page_numbers: range, prefix_cache: PrefixCache
    ) -> None:
        super().__init__(spec, index=index, page_numbers=page_numbers, prefix_cache=prefix_cache)
        self._ref_counts: Counter[int] = Counter()
        self._nodes: dict[int, Node] = {}  # Of the cached pages.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def take_pages(self, count: int) -> list[int]:
        pages = []
        for _ in range(count):
            if not self._free:
                self.forget(self._nodes[next(iter(self._evictable))])
            pages.append(self._free.pop())
            self._hold(pages[-1])
        return pages

    def release(self, table: PageTable, path: list[Node]) -> None:
        self._drop_first(table, len(table.pages))

    def forget(self, node: Node) -> None:
        page = node.pages[self.index]
        node.pages[self.index] = NULL_PAGE
        self._nodes.pop(page, None)
        if page in self._evictable:
            del self._evictable[page]
            self._free.append(page)

    def check(self, held: list[tuple[PageTable, list[Node]]]) -> None:
        holds = Counter(page for table, _ in held for page in table.held_pages)
        assert self._ref_counts == holds
        cached = {node.pages[self.index]: node for node in self._prefix_cache.tree}
        cached.pop(NULL_PAGE, None)
        assert self._nodes == cached
        assert self._evictable.keys() == self._nodes.keys() - self._ref_counts.keys()
        owned = [*self._free, *self._ref_counts, *self._evictable]
        assert sorted(owned) == list(self._page_numbers), "a page leaked or has two owners"

    def _cache(self, node: Node, page: int) -> None:
        """Gives a held page to a node, unless that has one."""
        if node.pages[self.index] == NULL_PAGE:
            node.pages[self.index] = page
            self._nodes[page] = node

    def _hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1

    def _touch(self, page: int) -> None:
        """Counts a use of a page that nobody need hold."""
        if page in self._evictable:
            self._evictable.move_to_end(page)

    def _drop_first(self, table: PageTable, count: int) -> None:
        if count <= 0:
            return
        for page in table.pages[:count]:
            if page != NULL_PAGE:
                self._let_go(page)
        del table.pages[:count]
        table.first += count

    def _let_go(self, page: int) -> None:
        self._ref_counts[page] -= 1
        if self._ref_counts[page]:
            return
        del self._ref_counts[page]
        if page in self._nodes:
            self._evictable[page] = None
        else:
            self._free.append(page)
