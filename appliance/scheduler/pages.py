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
        """For the next position; a rejected draft may have left one.

        In both pools or in neither, since the grants of a plan with no rows reach no device.
        """
        lease, index = sequence.lease, sequence.scheduled // PAGE_SIZE
        self.slide(sequence)
        is_lacking = index == len(lease.pages)
        if (is_lacking and not self.pool.available) or not self.fit(plan, sequence, 1):
            return False
        if is_lacking:
            plan.grants.append(PageGrant(sequence.slot, index, [self.pool.extend(lease)]))
        return True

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
