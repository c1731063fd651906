"""The cache group of recurrent layers, whose pages are snapshots of their state."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from appliance.config.cache_groups import MAX_SNAPSHOT_LAG, RecurrentStateSpec
from appliance.config.errors import StartError
from appliance.kv_cache.groups.base import MemoryBudget, MemoryClaim, PageTable, PrefixHit
from appliance.kv_cache.groups.lru import LRUCacheGroup
from appliance.kv_cache.radix_tree import Node
from appliance.protocol.plan import NULL_PAGE, PAGE_SIZE, pages_for

# A snapshot lies at least a page before the end of its prompt or reply, since the next turn may
# differ in the last tokens. A reply has one in every so many pages.
_REPLY_STRIDE = MAX_SNAPSHOT_LAG // PAGE_SIZE - 1
_PROMPT_STRIDE = 512  # In pages. A long prompt can be edited or preempted, and not start again.
_MIN_BRANCH_PAGES = 4  # A branch gets a snapshot if that would have saved more.
SNAPSHOTS_PER_SLOT = 3  # A sequence holds one of its prompt, and up to two of its reply.
_FULL_PAGES_PER_SNAPSHOT = 16  # More snapshots would mostly outlast their KV.
_MIN_USEFUL_SNAPSHOTS = 256
_KEPT_FOR_PROMPTS = 64  # Replies leave one in so many pages available.
_MIN_DEFAULT_RATIO = 0.9  # Of the states' memory to the KV cache's.
_TOKENS_PER_SLOT = 8192  # The KV that a larger default still leaves for each slot.


@dataclass(slots=True, kw_only=True)
class SnapshotTable(PageTable):
    """A page table that has the null page wherever no snapshot is taken.

    A position here is a number of whole pages. Its snapshot is the table's entry before it.
    """

    prompt_end: int  # The position of the prompt's last snapshot. Later ones are the reply's.
    branch: int  # The position at which the prompt leaves the cached ones, or 0.
    # The cached snapshot at `prompt_end`. The next turn may need it, however long the reply takes.
    prompt_page: int = NULL_PAGE

    @property
    def held_pages(self) -> list[int]:
        return [page for page in (*self.pages, self.prompt_page) if page != NULL_PAGE]

    def snapshot_at(self, position: int) -> int:
        return self.page_at(position - 1) if position <= self.end else NULL_PAGE

    def snapshot_lengths(self, start: int, stop: int) -> list[int]:
        """The lengths at which the state is saved, while tokens `start` to `stop - 1` run."""
        positions = range(start // PAGE_SIZE + 1, stop // PAGE_SIZE + 1)
        return [at * PAGE_SIZE for at in positions if self.snapshot_at(at) != NULL_PAGE]


class RecurrentStateGroup(LRUCacheGroup[RecurrentStateSpec]):
    """A pool of snapshots. A prefix is usable only up to a node that has one.

    A running sequence's own state belongs to its slot. So no sequence waits for this pool to grow:
    with no page to spare, a snapshot is left out.
    """

    @staticmethod
    def affordable_slots(spec: RecurrentStateSpec, page_bytes: int, budget: MemoryBudget) -> int:
        num_states = _max_states(spec, page_bytes, budget)
        num_slots = (num_states - num_states // _KEPT_FOR_PROMPTS) // (1 + SNAPSHOTS_PER_SLOT)
        return max(min(num_slots, budget.num_slots), 1)

    @staticmethod
    def claim_memory(
        spec: RecurrentStateSpec, page_bytes: int, budget: MemoryBudget
    ) -> MemoryClaim:
        num_slots = budget.num_slots
        num_needed = SNAPSHOTS_PER_SLOT * num_slots
        num_pages = _max_states(spec, page_bytes, budget) - num_slots
        if num_pages < 1:
            flag = "max-mamba-cache-size" if spec.limits.max_states else "mamba-full-memory-ratio"
            raise StartError(
                f"--{flag} allows {num_slots + num_pages:,} recurrent states, and must allow more "
                f"than the {num_slots:,} of --max-running-requests: raise it, or lower that"
            )
        if spec.limits.max_states is None:
            num_full_pages = budget.num_bytes // max(budget.full_attention_page_bytes, 1)
            num_pages = min(num_pages, max(_useful_snapshots(num_full_pages), num_needed))
        if (num_slots + num_pages) * page_bytes >= budget.num_bytes:
            raise StartError(
                f"too little memory for {num_slots + num_pages:,} recurrent states of "
                f"{page_bytes / 1e6:.1f} MB: lower --max-running-requests or --max-mamba-cache-size"
            )
        return MemoryClaim(
            num_pages=num_pages, num_slot_pages=num_slots, min_useful_pages=num_needed
        )

    @staticmethod
    def useful_pages(spec: RecurrentStateSpec, num_full_pages: int) -> int:
        return spec.limits.max_states or _useful_snapshots(num_full_pages)

    def longest_hit(self, is_cached: Iterable[bool], num_tokens: int) -> int:
        lengths = range(PAGE_SIZE, num_tokens + 1, PAGE_SIZE)
        pages = zip(lengths, is_cached, strict=False)
        return max((length for length, has_snapshot in pages if has_snapshot), default=0)

    def can_admit(self, hit: PrefixHit, num_tokens: int, num_spare_pages: int) -> bool:
        return not _ends_on_host(hit) or self.num_available > 0

    def allocate(self, hit: PrefixHit, num_tokens: int) -> SnapshotTable:
        """The snapshot at the hit's end, if there is a hit. Those to be taken come as it grows."""
        position = hit.num_tokens // PAGE_SIZE
        pages = []
        if _ends_on_host(hit):
            pages = self.take_pages(1)
        elif position:
            pages = [hit.path[-1].pages[self.index]]
            self._hold(pages[0])
        branch = hit.num_matched_tokens // PAGE_SIZE
        prompt_end = num_tokens // PAGE_SIZE - 1
        return SnapshotTable(
            first=position - len(pages),
            pages=pages,
            prompt_end=max(prompt_end, position),
            branch=branch if position + _MIN_BRANCH_PAGES < branch <= prompt_end else 0,
        )

    def max_length(self, table: PageTable) -> int:
        return sys.maxsize

    def next_pages(self, table: PageTable, count: int) -> list[int]:
        assert isinstance(table, SnapshotTable)
        return [
            self.take_pages(1)[0] if self._takes_snapshot(table, position) else NULL_PAGE
            for position in range(table.end + 1, table.end + count + 1)
        ]

    def free_unneeded(self, table: PageTable, num_computed_tokens: int) -> None:
        """Drops what is cached of the prompt, and the reply's snapshots that a later one serves."""
        assert isinstance(table, SnapshotTable)
        position = num_computed_tokens // PAGE_SIZE
        first_kept = min(position, table.prompt_end)
        if latest := self._latest_of_reply(table, position):
            first_kept = latest - 1
        self._drop_first(table, first_kept - table.first)
        while table.first < position and table.pages[0] == NULL_PAGE:
            self._drop_first(table, 1)

    def cache_pages(self, table: PageTable, path: list[Node], start: int) -> None:
        """Caches the prompt's snapshots, and at the sequence's end one of its reply."""
        assert isinstance(table, SnapshotTable)
        has_partial_leaf = bool(path) and len(path[-1].tokens) < PAGE_SIZE
        position = len(path) - has_partial_leaf
        positions = [*range(max(start, table.first) + 1, min(position, table.prompt_end) + 1)]
        if latest := self._latest_of_reply(table, position):
            positions.append(latest)
        for at in positions:
            if (page := table.snapshot_at(at)) != NULL_PAGE:
                self._cache(path[at - 1], page)
        if table.prompt_page == NULL_PAGE and 0 < table.prompt_end <= position:
            table.prompt_page = path[table.prompt_end - 1].pages[self.index]
            if table.prompt_page != NULL_PAGE:
                self._hold(table.prompt_page)

    def release(self, table: PageTable, path: list[Node]) -> None:
        assert isinstance(table, SnapshotTable)
        if table.prompt_page != NULL_PAGE:
            self._let_go(table.prompt_page)
        super().release(table, path)

    def _takes_snapshot(self, table: SnapshotTable, position: int) -> bool:
        if position > table.prompt_end:
            is_due = (position - table.prompt_end) % _REPLY_STRIDE == 0
            return is_due and self.num_available > self.num_pages // _KEPT_FOR_PROMPTS
        is_due = position in (table.prompt_end, table.branch) or position % _PROMPT_STRIDE == 0
        return is_due and self.num_available > 0

    def _latest_of_reply(self, table: SnapshotTable, position: int) -> int:
        """The position of the reply's last snapshot that is far enough before `position`, or 0.

        Accepted drafts reach the state only in the next step, and so does a snapshot among them.
        """
        last = position - max(pages_for(self.spec.max_drafts), 1)
        candidates = range(last, max(table.prompt_end, table.first), -1)
        return next((at for at in candidates if table.snapshot_at(at) != NULL_PAGE), 0)


def _max_states(spec: RecurrentStateSpec, page_bytes: int, budget: MemoryBudget) -> int:
    ratio = spec.limits.memory_ratio or _default_ratio(page_bytes, budget)
    return spec.limits.max_states or int(budget.num_bytes * ratio / (1 + ratio)) // page_bytes


def _default_ratio(page_bytes: int, budget: MemoryBudget) -> float:
    """More than the least where slots would run out long before KV, and the whole context fits."""
    kv_page_bytes = max(budget.full_attention_page_bytes, 1)
    slot_bytes = (1 + SNAPSHOTS_PER_SLOT) * page_bytes
    balanced = slot_bytes / (pages_for(_TOKENS_PER_SLOT) * kv_page_bytes)
    beside_context = budget.num_bytes / (pages_for(budget.context_length) * kv_page_bytes) - 1
    return max(_MIN_DEFAULT_RATIO, min(balanced, beside_context))


def _useful_snapshots(num_full_pages: int) -> int:
    return max(num_full_pages // _FULL_PAGES_PER_SNAPSHOT, _MIN_USEFUL_SNAPSHOTS)


def _ends_on_host(hit: PrefixHit) -> bool:
    return hit.num_tokens > len(hit.path) * PAGE_SIZE
