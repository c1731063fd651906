"""Whose turn it is. Tenants share tokens by weight, by virtual counters (arXiv 2401.00588)."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from math import inf
from operator import attrgetter

from appliance.scheduler.sequence import Account, Sequence

_LOOKAHEAD = 32
_by_rank = attrgetter("rank")
_by_queue_key = attrgetter("queue_key")
_by_served = attrgetter("served")


class FairQueue:
    """The tenant that has been served least goes first; within it, priority and then age decide.

    While a tenant's oldest request is about as old as its callers are when they hang up, its
    newest goes first instead, and no more of its sequences run than can end in time. So an
    overloaded engine works for callers who will still be there. No request is refused, and one
    that outlasts the hang-ups is first again.
    """

    def __init__(self) -> None:
        self.now = 0.0  # On the clock of `Request.arrived_at`.
        self._accounts: dict[tuple[str, bool], Account] = {}
        self._backlogged: dict[Account, None] = {}
        # For live and for offline work: the least counter that waited, at the last admission.
        self._clocks = [0.0, 0.0]

    def __bool__(self) -> bool:
        return bool(self._backlogged)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for account in self._backlogged for sequence in account.waiting)

    @property
    def has_live(self) -> bool:
        return not all(account.is_offline for account in self._backlogged)

    def live(self) -> Iterator[Sequence]:
        return (
            s for account in self._backlogged if not account.is_offline for s in account.waiting
        )

    def account(self, tenant: str, is_offline: bool) -> Account:
        return self._accounts.setdefault((tenant, is_offline), Account(is_offline))

    def push(self, sequence: Sequence, has_begun: bool = False) -> None:
        """Queues a sequence. One for which work has been done goes before the new ones."""
        account, request = sequence.account, sequence.request
        account.patience = request.patience or account.patience
        if has_begun:
            sequence.queue_key = sequence.queue_key._replace(is_new=False)
        if not account.waiting:
            # Absence earns no credit.
            account.served = max(account.served, self._clocks[account.is_offline])
            self._backlogged[account] = None
        insort(account.waiting, sequence, key=_by_queue_key)

    def in_turn(self, is_offline: bool) -> Iterator[Sequence]:
        """The first few of each tenant: those who may pass one that waits for a prerequisite."""
        for account in sorted(self._backlogged, key=_by_served):
            if account.is_offline is is_offline:
                yield from _next_in_line(account, self.now)

    def take(self, sequence: Sequence) -> None:
        # One that passed others must not move the clock past them.
        kind = sequence.is_offline
        least = min(account.served for account in self._backlogged if account.is_offline is kind)
        self._clocks[kind] = max(self._clocks[kind], least)
        if sequence.queue_key.is_new:
            sequence.account.admitted_arrival = sequence.request.arrived_at
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        waiting = sequence.account.waiting
        at = bisect_left(waiting, sequence.queue_key, key=_by_queue_key)
        if at < len(waiting) and waiting[at] is sequence:
            del waiting[at]
            if not waiting:
                del self._backlogged[sequence.account]


def _next_in_line(account: Account, now: float) -> list[Sequence]:
    waiting, patience = account.waiting, account.patience
    oldest = waiting[0].queue_key
    is_overloaded = (
        patience is not None
        and now < patience.expires_at
        and oldest.is_new
        and patience.safe_wait < now - oldest.arrived_at < patience.longest_wait
    )
    if not (patience and is_overloaded):
        return waiting[:_LOOKAHEAD]
    if patience.max_running is not None and account.running >= patience.max_running:
        return []
    # A call is answered only when all of its prompts are, so one that has begun goes on.
    last_call = oldest._replace(arrived_at=account.admitted_arrival, number=-1)
    start = bisect_left(waiting, last_call, key=_by_queue_key)
    if start < len(waiting) and waiting[start].queue_key._replace(number=-1) == last_call:
        return waiting[start : start + _LOOKAHEAD]
    end = bisect_right(waiting, oldest._replace(arrived_at=inf), key=_by_queue_key)
    return waiting[max(end - _LOOKAHEAD, 0) : end][::-1]


def choose_victim(running: Collection[Sequence], claimant: Sequence | None) -> Sequence | None:
    """The last in rank of the tenant that has most of the batch, for its weight.

    For a `claimant` that waits, only if that tenant has had more and would still have more of the
    batch; failing that, one of the claimant's own tenant with a lower priority. Any offline
    sequence goes before these.
    """
    if offline := [sequence for sequence in running if sequence.is_offline]:
        return offline[-1]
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
