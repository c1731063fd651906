"""Gives running sequences the pages that a step will write, and tells the plan of them."""

from collections.abc import Callable, Collection

from appliance.config.engine import SchedulerConfig
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.groups.sliding_window import WindowPool
from appliance.kv_cache.pool import Lease, PagePool
from appliance.protocol.plan import PAGE_SIZE, Delivery, PageGrant, Plan
from appliance.protocol.request import Identity, Request
from appliance.scheduler.sequence import Sequence

# From the digests of a prompt's pages, and how many of them the device has.
Deliver = Callable[[Request, list[bytes], int], Delivery | None]


class Pages:
    """A pool for each lane. A sequence keeps to one for as long as it runs."""

    def __init__(
        self, config: SchedulerConfig, trail: KVCacheEvents | None, deliver: Deliver | None
    ) -> None:
        self.pools = [
            PagePool(config.pages, _windows(config, attn_dp_rank), attn_dp_rank, trail)
            for attn_dp_rank in range(config.attn_dp_size)
        ]
        self.short_lane = 0  # Where pages last ran out.
        self._trail = trail
        self._deliver = deliver

    @property
    def tokens(self) -> tuple[int, int, int]:
        """In use in the main pools, only cached there, and in use in the windowed layers'."""
        main = cached = windows = 0
        for pool in self.pools:
            main, cached = main + pool.size - pool.available, cached + pool.evictable
            windows += pool.windows.size - pool.windows.available if pool.windows else 0
        return main * PAGE_SIZE, cached * PAGE_SIZE, windows * PAGE_SIZE

    def is_delivered(self, sequence: Sequence) -> bool:
        """The first call asks for those of the prompt's pages that lie elsewhere."""
        if sequence.may_fetch and self._deliver and self._trail:
            request, sequence.may_fetch = sequence.request, False
            key = sequence.identity, sequence.tokens, request.media_hashes, sequence.reusable
            sequence.chain = chain = self._trail.chain(
                sequence.identity, request.media_hashes, None
            )
            digests = chain.of(sequence.tokens, sequence.reusable // PAGE_SIZE)
            sequence.delivery = self._deliver(
                request, digests, self.pools[0].match(*key)[1] // PAGE_SIZE
            )
        if sequence.delivery and sequence.delivery.done():
            sequence.delivery.result()
            return True
        return not sequence.delivery

    def acquire(self, sequence: Sequence, running: Collection[Sequence]) -> Lease | None:
        """A spare page for each running sequence keeps a newcomer from being preempted at once."""
        media_hashes, pools = sequence.request.media_hashes, self.pools
        key = sequence.identity, sequence.tokens, media_hashes, sequence.reusable
        if self._trail:
            sequence.chain = self._trail.chain(sequence.identity, media_hashes, sequence.chain)
        if len(pools) == 1:
            return pools[0].acquire(*key, len(running), sequence.chain)
        room = [pool.available + pool.match(*key)[1] // PAGE_SIZE for pool in pools]
        for attn_dp_rank in sorted(range(len(pools)), key=lambda attn_dp_rank: -room[attn_dp_rank]):
            spare = sum(other.lease.attn_dp_rank == attn_dp_rank for other in running)
            if lease := pools[attn_dp_rank].acquire(*key, spare, sequence.chain):
                return lease
        return None

    def announce(self, plan: Plan, sequence: Sequence) -> None:
        """What it got at its admission."""
        lease = sequence.lease
        plan.grants.append(PageGrant(sequence.slot, 0, lease.pages[:]))
        plan.copies += [lease.copy] if lease.copy else []
        plan.restores += lease.restores
        if window := lease.window:
            plan.grants.append(PageGrant(sequence.slot, window.first, window.pages[:], True))
            plan.window_copies += [window.copy] if window.copy else []

    def find_one(self, plan: Plan, sequence: Sequence) -> bool:
        """For the next position; a rejected draft may have left one.

        In both pools or in neither, since the grants of a plan with no rows reach no device.
        """
        lease, index = sequence.lease, sequence.scheduled // PAGE_SIZE
        self._slide(sequence, sequence.computed)
        pool, is_lacking = self.pools[lease.attn_dp_rank], index == len(lease.pages)
        if (is_lacking and not pool.available) or not self.fit(plan, sequence, 1):
            self.short_lane = lease.attn_dp_rank
            return False
        if is_lacking:
            plan.grants.append(PageGrant(sequence.slot, index, [pool.extend(lease)]))
        return True

    def fit(self, plan: Plan, sequence: Sequence, size: int) -> int:
        """How many of the next `size` positions the windowed layers have room for."""
        lease = sequence.lease
        if not ((window := lease.window) and (windows := self.pools[lease.attn_dp_rank].windows)):
            return size
        if fresh := windows.extend(window, sequence.scheduled + size):
            plan.grants.append(PageGrant(sequence.slot, window.end - len(fresh), fresh, True))
        if not (size := min(size, window.end * PAGE_SIZE - sequence.scheduled)):
            self.short_lane = lease.attn_dp_rank
        return size

    def publish(self, sequence: Sequence, end: int) -> None:
        """What a retiring step wrote of its prompt."""
        self.pools[sequence.lease.attn_dp_rank].publish(sequence.lease, sequence.tokens, end)
        self._slide(sequence, end)

    def release(self, sequence: Sequence) -> None:
        lease, pool = sequence.lease, self.pools[sequence.lease.attn_dp_rank]
        pool.publish(lease, sequence.tokens, min(sequence.computed, len(sequence.tokens)))
        pool.release(lease)

    def flush(self, chosen: Callable[[Identity], bool], seated: list[Sequence]) -> int:
        return sum(pool.flush(chosen, (s.lease for s in seated)) for pool in self.pools)

    def check(self, seated: list[Sequence]) -> None:
        for attn_dp_rank, pool in enumerate(self.pools):
            pool.check(
                [
                    sequence.lease
                    for sequence in seated
                    if sequence.lease.attn_dp_rank == attn_dp_rank
                ]
            )

    def _slide(self, sequence: Sequence, computed: int) -> None:
        if (window := sequence.lease.window) and (
            windows := self.pools[sequence.lease.attn_dp_rank].windows
        ):
            windows.slide(window, computed)


def _windows(config: SchedulerConfig, attn_dp_rank: int) -> WindowPool | None:
    size = config.window_pages
    return WindowPool(size, config.window, attn_dp_rank * size) if config.window else None
