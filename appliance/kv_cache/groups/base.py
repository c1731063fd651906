"""The interface of a cache group."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from appliance.config.cache_groups import CacheGroupSpec
from appliance.kv_cache.prefix_cache import PrefixCache
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, PageCopy

Spec = TypeVar("Spec", bound=CacheGroupSpec)


@dataclass(slots=True)
class PageTable:
    """The pages that one running sequence holds in one cache group."""

    first: int  # The index in the sequence of `pages[0]`. Earlier pages are not needed.
    pages: list[int]
    copy: PageCopy | None = None  # Fills a partly matched page at the sequence's admission.

    @property
    def end(self) -> int:
        return self.first + len(self.pages)

    @property
    def held_pages(self) -> list[int]:
        return [page for page in self.pages if page != NULL_PAGE]

    def page_at(self, index: int) -> int:
        return self.pages[index - self.first] if index >= self.first else NULL_PAGE


class PrefixHit(NamedTuple):
    """The start of a prompt that need not be computed."""

    # The nodes of its full pages that are on the device. Any after them come from host memory.
    path: list[Node]
    partial: Node | None  # A node that shares only its first tokens with the prompt's next page.
    num_tokens: int
    num_matched_tokens: int  # The tree has so many, even if some group cannot serve them all.


@dataclass(frozen=True, kw_only=True)
class MemoryBudget:
    """The memory that the cache groups divide, and the load that they must serve."""

    num_bytes: int
    full_attention_page_bytes: int  # Of one page of the full-attention group.
    num_slots: int
    step_tokens: int
    context_length: int


class MemoryClaim(NamedTuple):
    """The pool that a cache group wants."""

    num_pages: int
    # The largest full-attention pool, and so sequence, that it can serve.
    max_full_attention_pages: int = sys.maxsize
    num_slot_pages: int = 0  # Beside the pool, for what the slots keep.
    min_useful_pages: int = 0  # However small the full-attention pool is.


class CacheGroup(ABC, Generic[Spec]):
    """The pool of pages for the layers that keep one kind of state.

    A group says what its pool costs, how much of a cached prefix it can reuse, and what a sequence
    must hold. The manager loops over the groups, and knows none of these rules. A group caches a
    page by putting it into `Node.pages[self.index]`.
    """

    def __init__(
        self, spec: Spec, *, index: int, page_numbers: range, prefix_cache: PrefixCache
    ) -> None:
        self.spec = spec
        self.index = index
        self.num_pages = len(page_numbers)
        self._page_numbers = page_numbers
        self._prefix_cache = prefix_cache
        self._free = list(reversed(page_numbers))

    @staticmethod
    def affordable_slots(spec: Spec, page_bytes: int, budget: MemoryBudget) -> int:
        """The budget's slots, or fewer if they would cost the group too much."""
        return budget.num_slots

    @staticmethod
    @abstractmethod
    def claim_memory(spec: Spec, page_bytes: int, budget: MemoryBudget) -> MemoryClaim:
        """The group's share of the budget. The full-attention group claims last."""

    @staticmethod
    @abstractmethod
    def useful_pages(spec: Spec, num_full_pages: int) -> int:
        """The most pages that are of use beside a full-attention pool of this size."""

    @property
    def is_half_full(self) -> bool:
        """Whether sequences and the prefix cache together have over half of the pool."""
        return 2 * len(self._free) < self.num_pages

    @property
    @abstractmethod
    def num_available(self) -> int:
        """The pages that are free, or only cached."""

    @abstractmethod
    def longest_hit(self, is_cached: Iterable[bool], num_tokens: int) -> int:
        """The most of `num_tokens` that it can reuse, given which of their pages it has."""

    @abstractmethod
    def can_admit(self, hit: PrefixHit, num_tokens: int, num_spare_pages: int) -> bool:
        """Whether `allocate` would leave so many pages for the running sequences to grow into."""

    @abstractmethod
    def allocate(self, hit: PrefixHit, num_tokens: int) -> PageTable:
        """The pages with which a sequence of `num_tokens` starts. The hit's path is held."""

    @abstractmethod
    def take_pages(self, count: int) -> list[int]:
        """Takes available pages for a sequence, evicting cached ones if it must."""

    def max_length(self, table: PageTable) -> int:
        """The tokens that a sequence can have, if it gets all available pages."""
        return (table.end + self.num_available) * PAGE_SIZE

    def next_pages(self, table: PageTable, count: int) -> list[int]:
        """Takes the entries that follow the last of a sequence's page table."""
        return self.take_pages(count)

    @abstractmethod
    def free_unneeded(self, table: PageTable, num_computed_tokens: int) -> None:
        """Lets go of the pages that no later token of the sequence will read."""

    @abstractmethod
    def cache_pages(self, table: PageTable, path: list[Node], start: int) -> None:
        """Gives the sequence's pages to those nodes of `path[start:]` that have none."""

    @abstractmethod
    def release(self, table: PageTable, path: list[Node]) -> None:
        """Lets go of all that a sequence holds."""

    @abstractmethod
    def forget(self, node: Node) -> None:
        """Stops caching the page of a node that has left the tree. May be called twice."""

    @abstractmethod
    def check(self, held: list[tuple[PageTable, list[Node]]]) -> None:
        """Asserts that, given every sequence's table and path, each page has exactly one owner."""
