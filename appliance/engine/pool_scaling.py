"""The sizes that an engine's pools take when its model gets more or less of the device."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from appliance.config.cache_groups import CachePool, RecurrentStateSpec, SlidingWindowSpec
from appliance.kv_cache.groups.sliding_window import min_pages
from appliance.protocol.plan import FULL_ATTENTION, cdiv, pages_for

MIN_SNAPSHOTS = 8


def _smallest_pages(pool: CachePool, min_tokens: int) -> int:
    """The pages with which a pool still serves a request of `min_tokens`."""
    if isinstance(pool.spec, SlidingWindowSpec):
        return min(min_pages(pool.spec), pool.num_pages)
    if isinstance(pool.spec, RecurrentStateSpec):
        return min(MIN_SNAPSHOTS, pool.num_pages)
    return min(pages_for(min_tokens), pool.num_pages)


@dataclass(frozen=True, kw_only=True)
class PoolScaling:
    """All pools move together: between their smallest and their first sizes, and on from those."""

    first: tuple[CachePool, ...]
    page_bytes: Sequence[int]
    min_tokens: int

    @property
    def smallest(self) -> tuple[CachePool, ...]:
        return tuple(
            pool._replace(num_pages=_smallest_pages(pool, self.min_tokens)) if size else pool
            for pool, size in zip(self.first, self.page_bytes, strict=True)
        )

    def bytes_of(self, pools: Sequence[CachePool]) -> int:
        return sum(pool.num_pages * size for pool, size in zip(pools, self.page_bytes, strict=True))

    def pools_in(self, num_bytes: int) -> tuple[CachePool, ...]:
        """The largest pools that fit, or else the smallest."""
        base, span = self._line(is_growth=num_bytes > self.bytes_of(self.first))
        extra_bytes = max(num_bytes - self.bytes_of(base), 0)
        return tuple(
            low._replace(
                num_pages=low.num_pages + (high.num_pages - low.num_pages) * extra_bytes // span
            )
            for low, high in zip(base, self.first, strict=True)
        )

    def bytes_for(self, num_tokens: int) -> int:
        """The fewest bytes whose pools hold a request of so many tokens."""
        if not self.first:
            return 0
        first_pages = self.first[FULL_ATTENTION].num_pages
        num_pages = pages_for(num_tokens)
        base, span = self._line(is_growth=num_pages > first_pages)
        base_pages = base[FULL_ATTENTION].num_pages
        if num_pages <= base_pages:
            return self.bytes_of(base)
        if base_pages == first_pages:  # Its pages cost nothing, so the pool never grows.
            return sys.maxsize
        return self.bytes_of(base) + cdiv((num_pages - base_pages) * span, first_pages - base_pages)

    def _line(self, *, is_growth: bool) -> tuple[tuple[CachePool, ...], int]:
        """The pools from which sizes rise towards the first, and the bytes between the two."""
        base = self.smallest
        if is_growth:
            sizes = zip(self.first, self.page_bytes, strict=True)
            base = tuple(pool._replace(num_pages=0) if size else pool for pool, size in sizes)
        return base, max(self.bytes_of(self.first) - self.bytes_of(base), 1)
