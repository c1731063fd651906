"""Gives running sequences the pages that a step will write, and tells the plan of them."""

from appliance.cache.pool import PagePool
from appliance.cache.windows import WindowPool
from appliance.config.engine import SchedulerConfig
from appliance.protocol.plan import PAGE_SIZE, PageGrant, Plan
from appliance.scheduler.sequence import Sequence


class Pages:
    def __init__(self, config: SchedulerConfig) -> None:
        self.windows = WindowPool(config.window_pages, config.window) if config.window else None
        self.pool = PagePool(config.pages, self.windows)

    @property
    def tokens_in_use(self) -> tuple[int, int]:
        """In the main pool, and in the windowed layers'."""
        main, windows = (p.size - p.available if p else 0 for p in (self.pool, self.windows))
        return main * PAGE_SIZE, windows * PAGE_SIZE

    def announce(self, plan: Plan, sequence: Sequence) -> None:
        """What it got at its admission."""
        lease = sequence.lease
        plan.grants.append(PageGrant(sequence.slot, 0, lease.pages[:]))
        plan.copies += [lease.copy] if lease.copy else []
        if window := lease.window:
            plan.grants.append(PageGrant(sequence.slot, window.first, window.pages[:], True))
            plan.window_copies += [window.copy] if window.copy else []

    def find_one(self, plan: Plan, sequence: Sequence) -> bool:
        """For the next position. A rejected draft may have left one."""
        lease, index = sequence.lease, sequence.scheduled // PAGE_SIZE
        if index == len(lease.pages):
            if not self.pool.extend(lease):
                return False
            plan.grants.append(PageGrant(sequence.slot, index, lease.pages[-1:]))
        self.slide(sequence)
        return bool(self.fit(plan, sequence, 1))

    def fit(self, plan: Plan, sequence: Sequence, size: int) -> int:
        """How many of the next `size` positions the windowed layers have room for."""
        if not (self.windows and (window := sequence.lease.window)):
            return size
        if fresh := self.windows.extend(window, sequence.scheduled + size):
            plan.grants.append(PageGrant(sequence.slot, window.end - len(fresh), fresh, True))
        return min(size, window.end * PAGE_SIZE - sequence.scheduled)

    def slide(self, sequence: Sequence) -> None:
        if self.windows and sequence.lease.window:
            self.windows.slide(sequence.lease.window, sequence.computed)
