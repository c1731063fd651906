"""Divides the memory for KV among the cache groups."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from appliance.config.cache_groups import CacheGroupSpec, CachePool
from appliance.kv_cache.groups import GROUP_CLASSES
from appliance.kv_cache.groups.base import MemoryBudget, MemoryClaim


def affordable_slots(
    specs: Sequence[CacheGroupSpec], page_bytes: Sequence[int], budget: MemoryBudget
) -> int:
    """Up to the budget's slots, or fewer if a group keeps much for each."""
    return min(
        GROUP_CLASSES[type(spec)].affordable_slots(spec, size, budget)
        for spec, size in zip(specs, page_bytes, strict=True)
    )


def size_pools(
    specs: Sequence[CacheGroupSpec],
    page_bytes: Sequence[int],
    budget: MemoryBudget,
    choose_full_pages: Callable[[int], int],
) -> tuple[CachePool, ...]:
    """A pool for each group. `choose_full_pages` may take fewer pages than are affordable."""
    claims: list[MemoryClaim] = []
    # Backwards, so that the full-attention group takes what the others leave.
    for spec, size in zip(reversed(specs), reversed(page_bytes), strict=True):
        claim = GROUP_CLASSES[type(spec)].claim_memory(spec, size, budget)
        claims.insert(0, claim)
        num_bytes = (claim.num_pages + claim.num_slot_pages) * size
        budget = replace(budget, num_bytes=budget.num_bytes - num_bytes)
    num_full_pages = choose_full_pages(min(claim.max_full_attention_pages for claim in claims))
    pools = []
    for spec, claim in zip(specs, claims, strict=True):
        useful = GROUP_CLASSES[type(spec)].useful_pages(spec, num_full_pages)
        pools.append(CachePool(spec, min(claim.num_pages, max(useful, claim.min_useful_pages))))
    return tuple(pools)
