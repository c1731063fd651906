"""The KV cache manager, which coordinates the prefix cache and the cache groups."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from appliance.config.cache_groups import CachePool
from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.connector import KVConnector
from appliance.kv_cache.groups import GROUP_CLASSES
from appliance.kv_cache.groups.base import CacheGroup, PageTable, PrefixHit
from appliance.kv_cache.groups.full_attention import FullAttentionGroup
from appliance.kv_cache.groups.recurrent_state import RecurrentStateGroup, SnapshotTable
from appliance.kv_cache.offload.queue import HostPrefix
from appliance.kv_cache.prefix_cache import PrefixCache
from appliance.kv_cache.radix_tree import Node, PrefixKey
from appliance.protocol.plan import (
    FULL_ATTENTION,
    NULL_PAGE,
    PAGE_SIZE,
    PageGrant,
    PageMove,
    pages_for,
)
from appliance.protocol.request import Identity

_NOT_ON_HOST = HostPrefix(entries=[])


@dataclass(slots=True, kw_only=True)
class SequencePages:
    """All that one running sequence holds of the KV cache."""

    identity: Identity
    tables: list[PageTable]  # By cache group.
    path: list[Node]  # The nodes of the prefix cache that it holds, from the root down.
    num_cached_tokens: int  # Those that it found at its admission.
    restores: list[PageMove]  # What must come from host memory before its first step.
    block_hashes: BlockHashes | None
    attn_dp_rank: int
    is_offloaded: bool  # Its pages are offered to host memory.
    is_flushed: bool = False  # Its nodes have left the tree, and it adds no more.

    @property
    def full_pages(self) -> list[int]:
        """The sequence's pages in the full-attention group. An encoder's sequence has none."""
        return self.tables[FULL_ATTENTION].pages if self.tables else []

    @property
    def snapshots(self) -> SnapshotTable | None:
        """The sequence's table in a hybrid model's group of recurrent layers."""
        last = self.tables[-1] if self.tables else None
        return last if isinstance(last, SnapshotTable) else None


class KVCacheManager:
    """The KV pages of one DP-attention rank, which double as its prefix cache.

    A sequence gets pages in all cache groups or in none, and a prefix hit is the longest that every
    group can serve. An encoder has no groups, and so holds and caches nothing.
    """

    def __init__(
        self, pools: Sequence[CachePool], attn_dp_rank: int, connector: KVConnector | None
    ) -> None:
        self._attn_dp_rank = attn_dp_rank
        self._events = connector.events if connector else None
        self._offload = connector.offload if connector else None
        self._prefix_cache = PrefixCache(len(pools), self._forget, self._events)
        self.groups: list[CacheGroup[Any]] = [
            GROUP_CLASSES[type(pool.spec)](
                pool.spec,
                index=index,
                page_numbers=pool.page_numbers(attn_dp_rank),
                prefix_cache=self._prefix_cache,
            )
            for index, pool in enumerate(pools)
        ]

    @property
    def full_attention(self) -> FullAttentionGroup | None:
        group = self.groups[FULL_ATTENTION] if self.groups else None
        assert group is None or isinstance(group, FullAttentionGroup)
        return group

    @property
    def num_cached_pages(self) -> int:
        """The pages that only the prefix cache holds."""
        return self._prefix_cache.num_evictable

    def find_prefix(self, key: PrefixKey, max_tokens: int) -> PrefixHit:
        """The longest prefix that every group has on the device."""
        nodes, num_matched = self._prefix_cache.tree.match(key, max_tokens)
        num_tokens = self._longest_common_hit(nodes, _NOT_ON_HOST, num_matched)
        num_full_pages, num_more_tokens = divmod(num_tokens, PAGE_SIZE)
        partial = nodes[num_full_pages] if num_more_tokens else None
        return PrefixHit(
            path=nodes[:num_full_pages],
            partial=partial,
            num_tokens=num_tokens,
            num_matched_tokens=num_matched,
        )

    def allocate(
        self,
        key: PrefixKey,
        *,
        max_cached_tokens: int,
        num_spare_pages: int,
        block_hashes: BlockHashes | None,
    ) -> SequencePages | None:
        """The pages with which a sequence starts, reusing what the device and host memory have.

        Returns None if that would leave any group fewer than `num_spare_pages`.
        """
        num_tokens = len(key.tokens)
        hit = self.find_prefix(key, max_cached_tokens)
        full = self.full_attention
        # Host memory cannot change this group's answer, and a waiting sequence asks in every step.
        if full and not full.can_admit(hit, num_tokens, num_spare_pages):
            return None
        on_host = self._continue_on_host(key, hit.path, max_cached_tokens, block_hashes)
        if on_host.entries:
            num_pages = len(hit.path) + len(on_host.entries)
            hit = hit._replace(partial=None, num_tokens=num_pages * PAGE_SIZE)
        if not all(group.can_admit(hit, num_tokens, num_spare_pages) for group in self.groups[1:]):
            return None

        self._prefix_cache.hold(hit.path)
        if hit.partial:
            self._prefix_cache.touch(hit.partial)
        # Full attention goes last: it may evict the partial node, and so the others' pages of it.
        tables: list[PageTable] = []
        for group in reversed(self.groups):
            tables.insert(0, group.allocate(hit, num_tokens))
        restores = [
            PageMove(entry.slot, tuple(table.page_at(index) for table in tables))
            for index, entry in enumerate(on_host.entries, len(hit.path))
        ]
        if on_host.snapshot_slots:
            restores[-1] = restores[-1]._replace(snapshot_slots=on_host.snapshot_slots)
        offload = self._offload
        is_offloaded = bool(offload and block_hashes and offload.admit(block_hashes, key.tokens))
        return SequencePages(
            identity=key.identity,
            tables=tables,
            path=hit.path,
            num_cached_tokens=hit.num_tokens,
            restores=restores,
            block_hashes=block_hashes,
            attn_dp_rank=self._attn_dp_rank,
            is_offloaded=is_offloaded,
        )

    def max_length(self, pages: SequencePages) -> int:
        """The length to which a sequence could grow now."""
        return min(group.max_length(pages.tables[group.index]) for group in self.groups)

    def grow(self, pages: SequencePages, slot: int, wanted: int, grants: list[PageGrant]) -> int:
        """Adds pages for a length of `wanted` tokens, or for as many as every group can serve.

        Returns that length. The new pages are added to `grants`.
        """
        if self.groups:
            wanted = min(wanted, self.max_length(pages))
        num_pages = pages_for(wanted)
        for group in self.groups:
            table = pages.tables[group.index]
            first = table.end
            if first < num_pages:
                fresh = group.next_pages(table, num_pages - first)
                table.pages += fresh
                grants.append(PageGrant(slot, group.index, first, fresh))
        return wanted

    def free_unneeded(self, pages: SequencePages, num_computed_tokens: int) -> None:
        """Lets go of the pages that no later token of the sequence will read."""
        for group in self.groups:
            group.free_unneeded(pages.tables[group.index], num_computed_tokens)

    def cache_pages(self, pages: SequencePages, key: PrefixKey, num_tokens: int) -> None:
        """Lets others reuse the KV of the first `num_tokens`, which a retired step has written."""
        if pages.is_flushed or not self.groups:
            return
        self._prefix_cache.drop_partial_leaf(pages.path)
        start = len(pages.path)
        branch = self._prefix_cache.extend(key, pages.path, num_tokens)
        for group, table in zip(self.groups, pages.tables, strict=True):
            group.cache_pages(table, pages.path, start)
        if not pages.block_hashes:
            return
        first_new = len(pages.path) - len(branch)
        hashes = pages.block_hashes.up_to(key.tokens, num_tokens)[first_new:]
        full_nodes = branch[: len(hashes)]
        for node, block_hash in zip(full_nodes, hashes, strict=False):
            node.block_hash = block_hash
        self._offer(pages, start)
        if self._events and full_nodes:
            tokens = key.tokens[first_new * PAGE_SIZE : (first_new + len(full_nodes)) * PAGE_SIZE]
            self._events.stored(full_nodes, tokens)

    def release(self, pages: SequencePages) -> None:
        if not pages.is_flushed:  # A prefix in use must not age in host memory.
            self._offer(pages, 0)
        for group, table in zip(self.groups, pages.tables, strict=True):
            group.release(table, pages.path)
        self._prefix_cache.release(pages.path, is_flushed=pages.is_flushed)

    def flush(self, is_chosen: Callable[[Identity], bool], held: Iterable[SequencePages]) -> int:
        """Forgets the prefixes of some identities, and returns their tokens.

        Pages that sequences hold are freed when the last of those ends.
        """
        for pages in held:
            pages.is_flushed |= is_chosen(pages.identity)
        if self._offload:
            self._offload.take_offers()  # Their pages may be free now.
        return self._prefix_cache.flush(is_chosen)

    def check(self, held: list[SequencePages]) -> None:
        """Asserts that, given what all sequences hold, nothing has leaked."""
        self._prefix_cache.check(pages.path for pages in held)
        for group in self.groups:
            group.check([(pages.tables[group.index], pages.path) for pages in held])

    def _offer(self, pages: SequencePages, start: int) -> None:
        """Offers host memory a sequence's cached pages, from the one at `start`."""
        if self._offload and pages.is_offloaded:
            is_filling = any(group.is_half_full for group in self.groups)
            self._offload.offer(pages.identity, pages.path[start:], is_device_filling=is_filling)

    def _longest_common_hit(self, nodes: list[Node], on_host: HostPrefix, num_tokens: int) -> int:
        """Shortens a hit until all groups agree, since one may not serve what another chose."""
        while True:
            before = num_tokens
            for group in self.groups:
                is_cached = _presence(group, nodes, on_host)
                num_tokens = group.longest_hit(islice(is_cached, pages_for(num_tokens)), num_tokens)
            if num_tokens == before:
                return num_tokens

    def _continue_on_host(
        self, key: PrefixKey, path: list[Node], max_tokens: int, block_hashes: BlockHashes | None
    ) -> HostPrefix:
        """The pages in host memory that lengthen the hit of `path`."""
        if not (self._offload and block_hashes):
            return _NOT_ON_HOST
        # The step waits for this, so the rest of a new prompt is hashed later, beside a step.
        hashes = block_hashes.up_to(key.tokens, min((len(path) + 1) * PAGE_SIZE, max_tokens))
        if len(hashes) <= len(path) or not self._offload.has_page(hashes[-1]):
            return _NOT_ON_HOST
        hashes = block_hashes.up_to(key.tokens, max_tokens)
        found = self._offload.pin_for_restore(hashes[len(path) :])
        if not found.entries:
            return _NOT_ON_HOST
        num_tokens = (len(path) + len(found.entries)) * PAGE_SIZE
        num_usable = self._longest_common_hit(path, found, num_tokens) // PAGE_SIZE - len(path)
        if num_usable <= 0:
            return _NOT_ON_HOST
        return found._replace(entries=found.entries[:num_usable])

    def _forget(self, node: Node) -> None:
        for group in self.groups:
            group.forget(node)


def _presence(group: CacheGroup[Any], nodes: list[Node], on_host: HostPrefix) -> Iterator[bool]:
    """Yields, for each page of a prefix, whether one cache group has it."""
    for node in nodes:
        yield node.pages[group.index] != NULL_PAGE
    has_snapshots = isinstance(group, RecurrentStateGroup)
    for entry in on_host.entries:
        yield entry is on_host.entries[-1] if has_snapshots else entry.has_group(group.index)
