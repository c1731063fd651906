"""The cache group of sliding-window layers."""

import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable

from appliance.config.cache_groups import SlidingWindowSpec
from appliance.kv_cache.groups.base import (
    CacheGroup,
    MemoryBudget,
    MemoryClaim,
    PageTable,
    PrefixHit,
)
from appliance.kv_cache.prefix_cache import PrefixCache
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, PageCopy, pages_for

_DEFAULT_RATIO = 0.5  # Of this pool's pages to the full-attention pool's.
_FREE_FULL_PAGES_PER_PAGE = 8  # Where those cost nothing, they should never run out first.


def min_pages(window: int) -> int:
    """What one sequence needs at its admission: the window behind it, and as much ahead."""
    return 2 * (pages_for(window) + 2)


class SlidingWindowGroup(CacheGroup[SlidingWindowSpec]):
    """A pool in which a sequence holds only the pages inside its window.

    A page is free, held by sequences, or evictable. Eviction has an order of its own, and leaves
    the page's node in the tree, without a page of this group.
    """

    def __init__(
        self, spec: SlidingWindowSpec, *, index: int, page_numbers: range, prefix_cache: PrefixCache
    ) -> None:
        super().__init__(spec, index=index, page_numbers=page_numbers, prefix_cache=prefix_cache)
        self._ref_counts: Counter[int] = Counter()
        self._nodes: dict[int, Node] = {}  # Of the cached pages.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    @staticmethod
    def claim_memory(spec: SlidingWindowSpec, page_bytes: int, budget: MemoryBudget) -> MemoryClaim:
        ratio = spec.full_tokens_ratio or _DEFAULT_RATIO
        pages_per_request = min_pages(spec.window)
        num_pages = int(
            budget.num_bytes * ratio / (budget.full_attention_page_bytes + ratio * page_bytes)
        )
        if not spec.full_tokens_ratio:  # A window for each slot, as much for the cache, and a step.
            num_pages = min(
                num_pages, budget.num_slots * pages_per_request + pages_for(budget.step_tokens)
            )
        num_pages = max(num_pages, pages_per_request)

        affordable = budget.num_bytes // (budget.full_attention_page_bytes + page_bytes)
        if budget.full_attention_page_bytes:
            if num_pages <= affordable:
                return MemoryClaim(num_pages=num_pages, max_full_attention_pages=sys.maxsize)
            # Too small to slide for certain, so it must hold a sequence whole.
            return MemoryClaim(num_pages=affordable, max_full_attention_pages=affordable)
        num_pages = min(num_pages, affordable)  # All layers slide.
        if num_pages < pages_per_request:
            return MemoryClaim(num_pages=num_pages, max_full_attention_pages=num_pages)
        plenty = max(_FREE_FULL_PAGES_PER_PAGE * num_pages, pages_for(budget.context_length))
        return MemoryClaim(num_pages=num_pages, max_full_attention_pages=plenty)

    @staticmethod
    def useful_pages(spec: SlidingWindowSpec, num_full_pages: int) -> int:
        by_ratio = int(num_full_pages * (spec.full_tokens_ratio or 1))
        return min(max(by_ratio, min_pages(spec.window)), num_full_pages)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def longest_hit(self, is_cached: Iterable[bool], num_tokens: int) -> int:
        """The longest prefix whose whole last window is cached."""
        best = 0
        cached_from = 0  # The first of the pages that are all cached, up to this one.
        for index, has_page in enumerate(is_cached):
            length = min((index + 1) * PAGE_SIZE, num_tokens)
            if not has_page:
                cached_from = index + 1
            elif cached_from <= self._first_page_in_window(length):
                best = length
        return best

    def num_pages_to_admit(self, hit: PrefixHit, num_tokens: int) -> int:
        first, shared = self._shared_pages(hit)
        num_held = sum(1 for page in shared if page not in self._evictable)
        return self._end_at_admission(hit, num_tokens) - first - num_held

    def allocate(self, hit: PrefixHit, num_tokens: int) -> PageTable:
        """The window before the hit's end, and room for as much of the prompt after it."""
        first, shared = self._shared_pages(hit)
        for page in shared:
            self._hold(page)
        source = hit.partial.pages[self.index] if hit.partial else NULL_PAGE
        if source in self._evictable:
            self._evictable.move_to_end(source)
        fresh = self.take_pages(self._end_at_admission(hit, num_tokens) - first - len(shared))
        table = PageTable(first=first, pages=shared + fresh)
        if source != NULL_PAGE:
            table.copy = PageCopy(self.index, source, fresh[0])
        return table

    def take_pages(self, count: int) -> list[int]:
        pages = []
        for _ in range(count):
            if not self._free:
                self.forget(self._nodes[next(iter(self._evictable))])
            pages.append(self._free.pop())
            self._hold(pages[-1])
        return pages

    def free_unneeded(self, table: PageTable, num_computed_tokens: int) -> None:
        """Keeps one page more, for a next turn that differs from this one's last tokens."""
        first_kept = self._first_page_in_window(num_computed_tokens - PAGE_SIZE)
        self._drop_first(table, first_kept - table.first)

    def cache_pages(self, table: PageTable, path: list[Node], start: int) -> None:
        for index in range(max(start, table.first), len(path)):
            node = path[index]
            if node.pages[self.index] == NULL_PAGE:
                page = table.page_at(index)
                node.pages[self.index] = page
                self._nodes[page] = node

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
        assert self._ref_counts == Counter(page for table, _ in held for page in table.pages)
        cached = {node.pages[self.index]: node for node in self._prefix_cache.tree}
        cached.pop(NULL_PAGE, None)
        assert self._nodes == cached
        assert self._evictable.keys() == self._nodes.keys() - self._ref_counts.keys()
        owned = [*self._free, *self._ref_counts, *self._evictable]
        assert sorted(owned) == list(self._page_numbers), "a page leaked or has two owners"

    def _first_page_in_window(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to."""
        return max(position + 1 - self.spec.window, 0) // PAGE_SIZE

    def _shared_pages(self, hit: PrefixHit) -> tuple[int, list[int]]:
        """The index of the first page in the hit's last window, and the cached pages from there."""
        first = self._first_page_in_window(hit.num_tokens)
        return first, [node.pages[self.index] for node in hit.path[first:]]

    def _end_at_admission(self, hit: PrefixHit, num_tokens: int) -> int:
        """The end of a sequence's page table at its admission."""
        return pages_for(min(num_tokens, hit.num_tokens + self.spec.window))

    def _hold(self, page: int) -> None:
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1

    def _drop_first(self, table: PageTable, count: int) -> None:
        for _ in range(count):
            page = table.pages.pop(0)
            table.first += 1
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._nodes:
                self._evictable[page] = None
            else:
                self._free.append(page)
