"""Gives sequences the KV pages that a step will write, and records them in its plan."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from appliance.config.cache_groups import CachePool
from appliance.config.engine import SchedulerConfig
from appliance.kv_cache.connector import KVConnector
from appliance.kv_cache.groups.recurrent_state import RecurrentStateGroup
from appliance.kv_cache.manager import KVCacheManager, SequencePages
from appliance.protocol.plan import PAGE_SIZE, PageGrant, Plan, StateLoad, pages_for
from appliance.protocol.request import Identity
from appliance.scheduler.sequence import Sequence


class KVUsage(NamedTuple):
    """The KV cache's load, in tokens, over all DP-attention ranks."""

    in_use: int  # In the full-attention group.
    cached: int  # There too, but held by no sequence.
    in_use_by_group: dict[str, int]  # In the other groups that hold KV, by their names.
    snapshots_in_use: int  # Of recurrent state. These two count snapshots, and not tokens.
    snapshots_cached: int


class KVAllocator:
    """The scheduler's view of the KV cache: a manager for each DP-attention rank.

    A sequence keeps to one rank for as long as it runs.
    """

    def __init__(self, config: SchedulerConfig, connector: KVConnector | None) -> None:
        self.num_flushes = 0
        self.starved_rank = 0  # The DP-attention rank on which pages last ran out.
        self._connector = connector
        self._attn_dp_size = config.attn_dp_size
        self.reset(config.pools)

    def reset(self, pools: tuple[CachePool, ...]) -> None:
        """Begins again with empty pools. No sequence may hold a page."""
        self._managers = [
            KVCacheManager(pools, rank, self._connector) for rank in range(self._attn_dp_size)
        ]
        # By rank. An encoder has none.
        self._full_groups = [m.full_attention for m in self._managers if m.full_attention]

    @property
    def has_lent_pages(self) -> bool:
        return any(group.lent for group in self._full_groups)

    @property
    def has_full_attention_pages(self) -> bool:
        """Whether the starved rank has any left, so that another of its groups has run out."""
        return bool(self._full_groups[self.starved_rank].num_available)

    def usage(self) -> KVUsage:
        in_use = sum(group.num_pages - group.num_available for group in self._full_groups)
        cached = snapshots_in_use = snapshots_cached = 0
        by_group: dict[str, int] = {}
        for manager in self._managers:
            cached += manager.num_cached_pages
            for group in manager.groups[1:]:
                num_held = group.num_pages - group.num_available
                if isinstance(group, RecurrentStateGroup):
                    snapshots_in_use += num_held
                    snapshots_cached += group.num_evictable
                else:
                    name = group.spec.name
                    by_group[name] = by_group.get(name, 0) + num_held * PAGE_SIZE
        return KVUsage(
            in_use=in_use * PAGE_SIZE,
            cached=cached * PAGE_SIZE,
            in_use_by_group=by_group,
            snapshots_in_use=snapshots_in_use,
            snapshots_cached=snapshots_cached,
        )

    def has_fetched(self, sequence: Sequence) -> bool:
        """Whether the prompt's KV from elsewhere is in host memory. The first call asks for it."""
        if sequence.may_fetch_kv:
            sequence.may_fetch_kv = False
            self._start_fetch(sequence)
        if not sequence.pending_kv:
            return True
        if not sequence.pending_kv.done():
            return False
        sequence.pending_kv.result()  # Raises if the transfer failed.
        return True

    def num_cached_tokens(self, sequence: Sequence) -> int:
        """How much of a waiting sequence the device has in its prefix cache."""
        key = sequence.prefix_key
        hits = (each.find_prefix(key, sequence.max_cached_tokens) for each in self._managers)
        return max(hit.num_tokens for hit in hits)

    def allocate(self, sequence: Sequence, running: Collection[Sequence]) -> SequencePages | None:
        """The pages with which a sequence starts, on the rank with most room for it.

        A spare page for each running sequence keeps a newcomer from being preempted at once.
        """
        key = sequence.prefix_key
        if self._connector:
            sequence.block_hashes = self._connector.block_hashes(key, sequence.block_hashes)
        for rank, num_running in self._ranks_to_try(sequence, running):
            pages = self._managers[rank].allocate(
                key,
                max_cached_tokens=sequence.max_cached_tokens,
                num_spare_pages=num_running,
                block_hashes=sequence.block_hashes,
            )
            if pages:
                return pages
        return None

    def record_admission(self, plan: Plan, sequence: Sequence) -> None:
        """Tells the device of the pages that `allocate` gave."""
        for group, table in enumerate(sequence.pages.tables):
            plan.grants.append(PageGrant(sequence.slot, group, table.first, table.pages[:]))
            if table.copy:
                plan.copies.append(table.copy)
        plan.restores += sequence.pages.restores
        snapshots = sequence.pages.snapshots
        if snapshots and snapshots.pages:
            length = sequence.pages.num_cached_tokens
            plan.state_loads.append(StateLoad(sequence.slot, snapshots.pages[0], length))

    def reserve(self, plan: Plan, sequence: Sequence, num_tokens: int) -> int:
        """Finds pages for up to `num_tokens` more tokens, and returns for how many it did.

        It may be more, to reach the end of an image that must run in one step.
        With room for none, no group grows, since a plan with no rows never reaches the device.
        """
        pages = sequence.pages
        manager = self._managers[pages.attn_dp_rank]
        start = sequence.num_scheduled_tokens
        end = start + num_tokens
        if sequence.whole_spans and start < sequence.num_prefill_tokens:
            end = sequence.chunk_end(end, manager.max_length(pages))
        end = manager.grow(pages, sequence.slot, end, plan.grants)
        if end == start:
            self.starved_rank = pages.attn_dp_rank
        return end - start

    def reserve_decode(self, plan: Plan, sequence: Sequence) -> bool:
        """Finds pages for one more token. A rejected draft may have left them in place."""
        pages = sequence.pages
        self._managers[pages.attn_dp_rank].free_unneeded(pages, sequence.num_computed_tokens)
        return self.reserve(plan, sequence, 1) == 1

    def cache_prefill(self, sequence: Sequence, num_tokens: int) -> None:
        """Caches what a retiring step wrote of a prompt."""
        manager = self._manager(sequence)
        manager.cache_pages(sequence.pages, sequence.prefix_key, num_tokens)
        manager.free_unneeded(sequence.pages, num_tokens)

    def release(self, sequence: Sequence) -> None:
        """Caches all that a sequence has computed, and lets go of its pages."""
        manager = self._manager(sequence)
        num_tokens = min(sequence.num_computed_tokens, len(sequence.tokens))
        manager.cache_pages(sequence.pages, sequence.prefix_key, num_tokens)
        manager.release(sequence.pages)

    def evict_ahead(self, num_tokens: int) -> None:
        """Frees pages for the next prompts, so that their admission need not."""
        for group in self._full_groups:
            group.evict_ahead(pages_for(num_tokens))

    def flush(self, is_chosen: Callable[[Identity], bool], admitted: list[Sequence]) -> int:
        """Forgets the prefixes of some identities, and returns their tokens."""
        self.num_flushes += 1
        held = [sequence.pages for sequence in admitted]
        return sum(manager.flush(is_chosen, held) for manager in self._managers)

    def lend(self, num_pages: int, max_request_tokens: int) -> list[int]:
        """Lends pages of the first rank, all or none.

        The longest request must still fit, since the borrower may wait for its end.
        """
        if not self._full_groups:
            return []
        return self._full_groups[0].lend(num_pages, pages_for(max_request_tokens))

    def take_back(self, pages: list[int]) -> None:
        """Frees pages that were lent."""
        if pages:
            self._full_groups[0].take_back(pages)

    def check(self, admitted: list[Sequence]) -> None:
        """Asserts that no page has leaked."""
        for rank, manager in enumerate(self._managers):
            manager.check([s.pages for s in admitted if s.pages.attn_dp_rank == rank])

    def _manager(self, sequence: Sequence) -> KVCacheManager:
        return self._managers[sequence.pages.attn_dp_rank]

    def _start_fetch(self, sequence: Sequence) -> None:
        if not (self._connector and self._connector.fetch):
            return
        key = sequence.prefix_key
        sequence.block_hashes = self._connector.block_hashes(key)
        hashes = sequence.block_hashes.up_to(key.tokens, sequence.max_cached_tokens)
        hit = self._managers[0].find_prefix(key, sequence.max_cached_tokens)
        sequence.pending_kv = self._connector.fetch(sequence.request, hashes, len(hit.path))

    def _ranks_to_try(
        self, sequence: Sequence, running: Collection[Sequence]
    ) -> list[tuple[int, int]]:
        """Each rank with its number of running sequences. A cached prefix counts as room."""
        if len(self._managers) == 1:
            return [(0, len(running))]

        def room(rank: int) -> int:
            hit = self._managers[rank].find_prefix(sequence.prefix_key, sequence.max_cached_tokens)
            return self._full_groups[rank].num_available + len(hit.path)

        num_running = Counter(other.pages.attn_dp_rank for other in running)
        ranks = sorted(range(len(self._managers)), key=room, reverse=True)
        return [(rank, num_running[rank]) for rank in ranks]
