"""The cache group of sliding-window layers."""

from collections.abc import Iterable

from appliance.config.cache_groups import SlidingWindowSpec
from appliance.kv_cache.groups.base import (
    MemoryBudget,
    MemoryClaim,
    PageTable,
    PrefixHit,
)
from appliance.kv_cache.groups.lru import LRUCacheGroup
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, PageCopy, pages_for

_DEFAULT_RATIO = 0.5  # Of this pool's pages to the full-attention pool's.
_FREE_FULL_PAGES_PER_PAGE = 8  # Where those cost nothing, they should never run out first.


def min_pages(spec: SlidingWindowSpec) -> int:
    """What one sequence needs at its admission: the window behind it, and as much ahead."""
    return pages_for(spec.window) + pages_for(spec.tokens_ahead) + pages_for(spec.rewind_tokens) + 3


class SlidingWindowGroup(LRUCacheGroup[SlidingWindowSpec]):
    """A pool in which a sequence holds only the pages inside its window."""

    @staticmethod
    def claim_memory(spec: SlidingWindowSpec, page_bytes: int, budget: MemoryBudget) -> MemoryClaim:
        ratio = spec.full_tokens_ratio or _DEFAULT_RATIO
        pages_per_request = min_pages(spec)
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
                return MemoryClaim(num_pages=num_pages)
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
        return min(max(by_ratio, min_pages(spec)), num_full_pages)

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

    def can_admit(self, hit: PrefixHit, num_tokens: int, num_spare_pages: int) -> bool:
        first, shared = self._shared_pages(hit)
        num_held = sum(1 for page in shared if page not in self._evictable)
        num_needed = self._end_at_admission(hit, num_tokens) - first - num_held
        return num_needed + num_spare_pages <= self.num_available

    def allocate(self, hit: PrefixHit, num_tokens: int) -> PageTable:
        """The window before the hit's end, and room for as much of the prompt after it."""
        first, shared = self._shared_pages(hit)
        for page in shared:
            self._hold(page)
        source = hit.partial.pages[self.index] if hit.partial else NULL_PAGE
        self._touch(source)
        fresh = self.take_pages(self._end_at_admission(hit, num_tokens) - first - len(shared))
        table = PageTable(first=first, pages=shared + fresh)
        if source != NULL_PAGE:
            table.copy = PageCopy(self.index, source, fresh[0])
        return table

    def free_unneeded(self, table: PageTable, num_computed_tokens: int) -> None:
        first_kept = self._first_page_in_window(num_computed_tokens - self.spec.rewind_tokens)
        self._drop_first(table, first_kept - table.first)

    def cache_pages(self, table: PageTable, path: list[Node], start: int) -> None:
        for index in range(max(start, table.first), len(path)):
            self._cache(path[index], table.page_at(index))

    def _first_page_in_window(self, position: int) -> int:
        """The index of the first page that the token at `position` attends to."""
        return max(position + 1 - self.spec.window, 0) // PAGE_SIZE

    def _shared_pages(self, hit: PrefixHit) -> tuple[int, list[int]]:
        """The index of the first page in the hit's last window, and the cached pages from there."""
        first = self._first_page_in_window(hit.num_tokens)
        return first, [node.pages[self.index] for node in hit.path[first:]]

    def _end_at_admission(self, hit: PrefixHit, num_tokens: int) -> int:
        """The end of a sequence's page table at its admission."""
        return pages_for(min(num_tokens, hit.num_tokens + self.spec.tokens_ahead))
