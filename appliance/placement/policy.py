"""Decides which models are awake, and divides the devices' memory among those."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from appliance.placement.claims import ASLEEP, UNLOADED, Claim, Share, room_left

IDLE_SECONDS = 1  # A shorter gap is that between two requests of one client.
TURN_SECONDS = 10  # A busy model stays awake for so long, so that swaps take a small share.
GROW_AFTER_SECONDS = 10  # Of idleness. Resizing empties the prefix cache.
_MIN_GROWTH = 1.1
_ENOUGH_OF_SHARE = 0.75  # A model that finds so much of its share free has no other one shrunk.


class Placement:
    """Sets the claims' targets, and says which of them can be ordered now.

    Models that wait are served in the order of their coming, so that none starves.
    """

    def __init__(
        self, claims: Sequence[Claim], capacity: Mapping[int, int], max_host_bytes: int, now: float
    ) -> None:
        self._claims = claims
        self._capacity = capacity
        self._max_host_bytes = max_host_bytes
        self._now = now

    def plan(self) -> None:
        waiting = [c for c in self._claims if c.waiting_since is not None and not c.is_awake]
        promised: set[int] = set()  # Devices on which an earlier model waits for a turn's end.
        for claim in sorted(waiting, key=lambda claim: (claim.yields, claim.waiting_since or 0)):
            if promised.isdisjoint(claim.devices) and self._must_wait(claim):
                promised.update(claim.devices)
        if not waiting:
            self._grow_idle()
        self._fit_host()

    def can_order(self, claim: Claim) -> bool:
        """Whether the memory for a claim's target has really been freed."""
        wanted = claim.bytes_in(claim.target)
        if wanted <= claim.taken_bytes:
            return True
        uses = [(other, wanted if other is claim else other.taken_bytes) for other in self._claims]
        return _has_room(room_left(self._capacity, uses), claim)

    def can_sleep(self, claim: Claim) -> bool:
        """Whether its weights have somewhere to go."""
        return claim.can_unload or claim.host_bytes <= self._max_host_bytes

    def _must_wait(self, claim: Claim) -> bool:
        """Wakes a model if it can be. Returns whether a busy one's turn is all that it lacks."""
        rivals = [
            other
            for other in self._claims
            if other is not claim and not set(other.devices).isdisjoint(claim.devices)
        ]
        rivals.sort(key=lambda other: (other.is_busy, other.used_at))  # Least recently used first.
        movable = [
            other
            for other in rivals
            if other.is_awake and not other.is_pinned and self.can_sleep(other) and not claim.yields
        ]
        # A sleeping engine keeps a little of its device, and many of those add up.
        unloadable = [o for o in rivals if o.can_unload and (o in movable or o.target == ASLEEP)]
        asleep = dict.fromkeys(movable, ASLEEP)
        unloads = self._fewest(claim, [] if claim.yields else unloadable, UNLOADED, asleep)
        if unloads is None:
            if claim.yields:
                claim.waiting_since = None
            return False
        may_stop = [other for other in movable if self._has_had_turn(other)]
        if any(other.is_awake and other not in may_stop for other in unloads):
            return True
        changes = dict.fromkeys(unloads, UNLOADED)
        sleepers = self._fewest(claim, [o for o in may_stop if o not in unloads], ASLEEP, changes)
        if sleepers is None:  # A trainer may keep its model for hours, which holds up no others.
            return not any(other.is_locked and other.held.state == "awake" for other in movable)
        for other, share in (changes | dict.fromkeys(sleepers, ASLEEP)).items():
            other.target = share
        self._wake(claim)
        return False

    def _has_had_turn(self, claim: Claim) -> bool:
        if claim.is_locked or not claim.is_settled:
            return False
        is_idle = not claim.is_busy and self._now >= claim.used_at + IDLE_SECONDS
        return is_idle or self._now >= claim.awake_since + TURN_SECONDS

    def _fewest(
        self, claim: Claim, candidates: list[Claim], share: Share, others: Mapping[Claim, Share]
    ) -> list[Claim] | None:
        """The first candidates that make room by taking `share`, less any that need not."""

        def makes_room(chosen: list[Claim]) -> bool:
            shares = {**others, **dict.fromkeys(chosen, share), claim: Share("awake")}
            return _has_room(self._room_at_least(shares), claim)

        counts = (n for n in range(len(candidates) + 1) if makes_room(candidates[:n]))
        count = next(counts, None)
        if count is None:
            return None
        chosen = candidates[:count]
        for candidate in reversed(candidates[:count]):
            rest = [other for other in chosen if other is not candidate]
            chosen = rest if makes_room(rest) else chosen
        return chosen

    def _room_at_least(self, shares: Mapping[Claim, Share]) -> dict[int, int]:
        """The room with these changes, if every model that is awake has its smallest pools."""
        uses = []
        for claim in self._claims:
            share = shares.get(claim, claim.target)
            uses.append((claim, claim.bytes_in(share._replace(pool_bytes=self._floor(claim)))))
        return room_left(self._capacity, uses)

    def _floor(self, claim: Claim) -> int:
        if claim.is_locked and claim.is_awake:
            return claim.target.pool_bytes
        needs = claim.needs
        kept = self._kept_by([other for other in self._claims if other is not claim])
        # A request that can never have its room must fail, and not wait for ever.
        at_most = _room_for(room_left(self._capacity, kept.items()), claim) - needs.fixed
        return max(needs.min_pools, min(claim.needed_pools, needs.max_pools, at_most))

    def _wake(self, claim: Claim) -> None:
        claim.target = Share("awake")
        fair = self._fair_pools()
        if self._spare(claim) < max(_ENOUGH_OF_SHARE * fair[claim], self._floor(claim)):
            for other, pool_bytes in fair.items():
                if pool_bytes < other.target.pool_bytes:
                    other.target = Share("awake", pool_bytes)
        pool_bytes = min(fair[claim], self._spare(claim))
        if claim.will_be_pinned and claim.held == UNLOADED:
            pool_bytes = min(pool_bytes, max(self._pools_beside_any(claim), self._floor(claim)))
        claim.target = Share("awake", pool_bytes)

    def _pools_beside_any(self, claim: Claim) -> int:
        """The most that leaves any other model room to wake.

        An engine that starts with more has a larger step and more adapters, and cannot give those
        back.
        """
        others = [other for other in self._claims if other is not claim]
        kept = self._kept_by(others)
        rooms = (
            room_left(self._capacity, (kept | {each: each.needs.least}).items()) for each in others
        )
        return (
            min((_room_for(room, claim) for room in rooms), default=sys.maxsize) - claim.needs.fixed
        )

    def _kept_by(self, claims: list[Claim]) -> dict[Claim, int]:
        """What each rank of these keeps, however much another model needs."""
        return {
            claim: claim.needs.least
            if claim.is_pinned or not self.can_sleep(claim)
            else claim.needs.asleep
            for claim in claims
            if claim.is_pinned or not claim.can_unload
        }

    def _grow_idle(self) -> None:
        min_growth = _MIN_GROWTH if len(self._claims) > 1 else 1  # An only model takes all back.
        for claim, fair_bytes in self._fair_pools().items():
            is_idle = not claim.is_busy and self._now >= claim.used_at + GROW_AFTER_SECONDS
            pool_bytes = min(fair_bytes, claim.target.pool_bytes + self._spare(claim))
            if is_idle and claim.is_settled and pool_bytes > min_growth * claim.target.pool_bytes:
                claim.target = Share("awake", pool_bytes)

    def _spare(self, claim: Claim) -> int:
        """What each of a model's ranks could have beyond all the targets."""
        uses = [(other, other.bytes_in(other.target)) for other in self._claims]
        return _room_for(room_left(self._capacity, uses), claim)

    def _fair_pools(self) -> dict[Claim, int]:
        """Each awake model gets its least, and then equal parts of the rest: first for contexts."""
        pools = {claim: self._floor(claim) for claim in self._claims if claim.is_awake}
        room = self._room_at_least({})
        _fill(pools, room, lambda claim: min(claim.needs.context_pools, claim.needs.max_pools))
        _fill(pools, room, lambda claim: claim.needs.max_pools)
        return pools

    def _fit_host(self) -> None:
        """Unloads the sleepers that the host has no room for. What is left serves for copies."""
        room = self._max_host_bytes
        recent_first = sorted(self._claims, key=lambda claim: claim.used_at, reverse=True)
        sleepers = [claim for claim in recent_first if claim.target == ASLEEP]
        for claim in sorted(sleepers, key=lambda c: (c.can_unload, c.waiting_since is None)):
            if claim.host_bytes <= room or not claim.can_unload:
                room -= claim.host_bytes
            else:
                claim.target = UNLOADED
        in_demand = {device for c in self._claims if not c.is_awake for device in c.devices}
        for claim in reversed(recent_first):
            claim.keeps_copy = (
                claim.is_awake
                and not claim.is_pinned
                and not in_demand.isdisjoint(claim.devices)
                and claim.host_bytes <= room
            )
            room -= claim.host_bytes * claim.keeps_copy


def _fill(pools: dict[Claim, int], room: dict[int, int], limit: Callable[[Claim], int]) -> None:
    """Raises all pools by equal amounts, each until it has its limit or its device is full."""
    rising = [claim for claim in pools if not claim.is_locked]
    while rising := [claim for claim in rising if pools[claim] < limit(claim)]:
        num_ranks = Counter(device for claim in rising for device in claim.devices)
        full = {device for device, count in num_ranks.items() if room[device] < count}
        if full:
            rising = [claim for claim in rising if full.isdisjoint(claim.devices)]
            continue
        amount = min(
            *(room[device] // count for device, count in num_ranks.items()),
            *(limit(claim) - pools[claim] for claim in rising),
        )
        for claim in rising:
            pools[claim] += amount
        for device, count in num_ranks.items():
            room[device] -= amount * count


def _room_for(room: Mapping[int, int], claim: Claim) -> int:
    return min(room[device] // count for device, count in Counter(claim.devices).items())


def _has_room(room: Mapping[int, int], claim: Claim) -> bool:
    return _room_for(room, claim) >= 0
