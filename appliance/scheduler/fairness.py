"""Whose turn it is. Tenants share tokens by weight, by virtual counters (arXiv 2401.00588)."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from operator import attrgetter

from appliance.scheduler.sequence import Account, Sequence

_LOOKAHEAD = 32
_by_rank = attrgetter("rank")
_by_served = attrgetter("served")


class FairQueue:
    """The tenant that has been served least goes first; within it, priority and then age decide."""

    def __init__(self) -> None:
        self._accounts: defaultdict[str, Account] = defaultdict(Account)
        self._backlogged: dict[Account, None] = {}
        self._clock = 0.0  # The least counter among those that waited, at the last admission.

    def __bool__(self) -> bool:
        return bool(self._backlogged)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for account in self._backlogged for sequence in account.waiting)

    def account(self, tenant: str) -> Account:
        return self._accounts[tenant]

    def push(self, sequence: Sequence) -> None:
        account = sequence.account
        if not account.waiting:
            account.served = max(account.served, self._clock)  # Absence earns no credit.
            self._backlogged[account] = None
        insort(account.waiting, sequence, key=_by_rank)

    def in_turn(self) -> Iterator[Sequence]:
        """The first few of each tenant: those who may pass one that waits for a prerequisite."""
        for account in sorted(self._backlogged, key=_by_served):
            yield from account.waiting[:_LOOKAHEAD]

    def take(self, sequence: Sequence) -> None:
        # One that passed others must not move the clock past them.
        self._clock = max(self._clock, min(map(_by_served, self._backlogged)))
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        waiting = sequence.account.waiting
        at = bisect_left(waiting, sequence.rank, key=_by_rank)
        if at < len(waiting) and waiting[at] is sequence:
            del waiting[at]
            if not waiting:
                del self._backlogged[sequence.account]


def choose_victim(running: Collection[Sequence], claimant: Sequence | None) -> Sequence | None:
    """The last in rank of the tenant that has most of the batch, for its weight.

    For a `claimant` that waits, only if that tenant has had more and would still have more of the
    batch; failing that, one of the claimant's own tenant with a lower priority.
    """
    seats: defaultdict[Account, float] = defaultdict(float)
    for sequence in running:
        seats[sequence.account] += sequence.cost

    def last_of(account: Account) -> Sequence:
        return max((sequence for sequence in running if sequence.account is account), key=_by_rank)

    largest = max(seats, key=seats.__getitem__)
    if claimant is None:
        return last_of(largest)
    own = claimant.account
    if largest.served > own.served:
        victim = last_of(largest)
        if seats[largest] - victim.cost >= seats.get(own, 0) + claimant.cost:
            return victim
    if own in seats and (victim := last_of(own)).request.priority < claimant.request.priority:
        return victim
    return None
