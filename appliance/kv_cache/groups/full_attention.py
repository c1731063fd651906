"""The cache group of layers that attend to all earlier tokens."""

import sys
from collections.abc import Iterable

from appliance.config.cache_groups import FullAttentionSpec
from appliance.kv_cache.groups.base import (
    CacheGroup,
    MemoryBudget,
    MemoryClaim,
    PageTable,
    PrefixHit,
)
from appliance.kv_cache.prefix_cache import PrefixCache
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PageCopy, pages_for

_CACHED_PER_FREE_PAGE = 32  # Evicting ahead costs at most one in so many cached pages.
_KEPT_AVAILABLE = 4  # Lending leaves one in so many pages available.


class FullAttentionGroup(CacheGroup[FullAttentionSpec]):
    """A pool in which a sequence holds a page for all of its tokens.

    Every node of the prefix cache owns one of these pages, so evicting a page evicts its node. A
    page is free, lent, private to a sequence, or owned by a node.
    """

    def __init__(
        self, spec: FullAttentionSpec, *, index: int, page_numbers: range, prefix_cache: PrefixCache
    ) -> None:
        super().__init__(spec, index=index, page_numbers=page_numbers, prefix_cache=prefix_cache)
        self.lent: set[int] = set()  # A weight update is staged in them.

    @staticmethod
    def claim_memory(spec: FullAttentionSpec, page_bytes: int, budget: MemoryBudget) -> MemoryClaim:
        """All that is left. With no layers, its pages cost nothing, and only count tokens."""
        num_pages = budget.num_bytes // page_bytes if page_bytes else sys.maxsize
        return MemoryClaim(num_pages=num_pages, max_full_attention_pages=num_pages)

    @staticmethod
    def useful_pages(spec: FullAttentionSpec, num_full_pages: int) -> int:
        return num_full_pages

    @property
    def num_available(self) -> int:
        return len(self._free) + self._prefix_cache.num_evictable

    def longest_hit(self, is_cached: Iterable[bool], num_tokens: int) -> int:
        return num_tokens

    def can_admit(self, hit: PrefixHit, num_tokens: int, num_spare_pages: int) -> bool:
        num_held = sum(1 for node in hit.path if node.ref_count)
        return pages_for(num_tokens) - num_held + num_spare_pages <= self.num_available

    def allocate(self, hit: PrefixHit, num_tokens: int) -> PageTable:
        shared = [node.pages[self.index] for node in hit.path]
        fresh = self.take_pages(pages_for(num_tokens) - len(shared))
        table = PageTable(first=0, pages=shared + fresh)
        if hit.partial:
            # The source may just have been evicted: a step makes its copies before it writes.
            table.copy = PageCopy(self.index, hit.partial.pages[self.index], fresh[0])
        return table

    def take_pages(self, count: int) -> list[int]:
        for _ in range(count - len(self._free)):
            self._prefix_cache.evict()
        start = len(self._free) - count
        pages = self._free[start:]
        del self._free[start:]
        pages.reverse()  # So that pages which were never used come in ascending order.
        return pages

    def free_unneeded(self, table: PageTable, num_computed_tokens: int) -> None:
        """Every later token reads all pages."""

    def cache_pages(self, table: PageTable, path: list[Node], start: int) -> None:
        group = self.index
        for node, page in zip(path[start:], table.pages[start:], strict=False):
            if node.pages[group] == NULL_PAGE:
                node.pages[group] = page

    def release(self, table: PageTable, path: list[Node]) -> None:
        self._free += self._private_pages(table, path)

    def forget(self, node: Node) -> None:
        if not node.ref_count:  # Otherwise a sequence still reads or writes the page.
            self._free.append(node.pages[self.index])

    def check(self, held: list[tuple[PageTable, list[Node]]]) -> None:
        owned = [*self._free, *self.lent]
        nodes = set(self._prefix_cache.tree)
        for table, path in held:
            owned += self._private_pages(table, path)
            nodes.update(path)
        owned += [node.pages[self.index] for node in nodes]
        assert sorted(owned) == list(self._page_numbers), "a page leaked or has two owners"

    def evict_ahead(self, num_pages: int) -> None:
        """Evicts until `num_pages` are free, but gives up only a small share of the cache."""
        wanted = min(num_pages, self._prefix_cache.num_evictable // _CACHED_PER_FREE_PAGE)
        for _ in range(wanted - len(self._free)):
            self._prefix_cache.evict()

    def lend(self, num_pages: int, num_kept: int) -> list[int]:
        """Lends all `num_pages` or none. At least `num_kept` pages always stay unlent."""
        leaves_room = self.num_available - num_pages >= self.num_pages // _KEPT_AVAILABLE
        if not leaves_room or self.num_pages - len(self.lent) - num_pages < num_kept:
            return []
        pages = self.take_pages(num_pages)
        self.lent.update(pages)
        return pages

    def take_back(self, pages: list[int]) -> None:
        """Frees pages that were lent."""
        self.lent.difference_update(pages)
        self._free += pages

    def _private_pages(self, table: PageTable, path: list[Node]) -> list[int]:
        """The pages that no node owns: unpublished ones, and those that another published first."""
        group = self.index
        published = zip(table.pages, path, strict=False)
        duplicates = [page for page, node in published if page != node.pages[group]]
        return duplicates + table.pages[len(path) :]
