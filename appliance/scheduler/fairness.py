"""Fair queueing: tenants share tokens by weight, through virtual counters (arXiv 2401.00588)."""

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Collection, Iterator
from math import inf
from operator import attrgetter

from appliance.scheduler.sequence import Account, Sequence

_LOOKAHEAD = 32  # Of a tenant's sequences, so many may pass one that waits for a prerequisite.
_by_queue_key = attrgetter("queue_key")
_by_served = attrgetter("served")


class FairQueue:
    """The waiting sequences. The tenant served least goes first; within it, priority, then age.

    While a tenant's oldest request is about as old as its callers are when they hang up, its
    newest goes first instead, and no more of its sequences run than can end in time. So an
    overloaded engine works for callers who will still be there. No request is refused, and one
    that outlasts the hang-ups is first again.
    """

    def __init__(self) -> None:
        self.now = 0.0  # On the clock of `Request.arrived_at`.
        self._accounts: dict[tuple[str, bool], Account] = {}
        self._backlogged: dict[Account, None] = {}  # Those with a waiting sequence.
        # By `is_offline`: the lowest counter that was backlogged at the last admission.
        self._virtual_times = {False: 0.0, True: 0.0}

    def __bool__(self) -> bool:
        return bool(self._backlogged)

    def __iter__(self) -> Iterator[Sequence]:
        return (sequence for account in self._backlogged for sequence in account.waiting)

    @property
    def has_online(self) -> bool:
        """Whether any sequence waits that is not offline."""
        return not all(account.is_offline for account in self._backlogged)

    def online(self) -> Iterator[Sequence]:
        """The sequences that are not offline."""
        for account in self._backlogged:
            if not account.is_offline:
                yield from account.waiting

    def account(self, tenant: str, *, is_offline: bool) -> Account:
        return self._accounts.setdefault((tenant, is_offline), Account(is_offline))

    def push(self, sequence: Sequence, *, has_begun: bool = False) -> None:
        """Queues a sequence. One for which work has been done goes before the new ones."""
        account = sequence.account
        account.patience = sequence.request.patience or account.patience
        if has_begun:
            sequence.queue_key = sequence.queue_key._replace(is_new=False)
        if not account.waiting:
            # Absence earns no credit.
            account.served = max(account.served, self._virtual_times[account.is_offline])
            self._backlogged[account] = None
        insort(account.waiting, sequence, key=_by_queue_key)

    def in_turn(self, *, is_offline: bool) -> Iterator[Sequence]:
        """The first few sequences of each tenant, in the order in which they may be admitted."""
        for account in sorted(self._backlogged, key=_by_served):
            if account.is_offline is is_offline:
                yield from _next_in_line(account, self.now)

    def take(self, sequence: Sequence) -> None:
        """Removes a sequence that is being admitted."""
        is_offline = sequence.is_offline
        # The lowest, since one that has passed others must not move the time past them.
        lowest = min(a.served for a in self._backlogged if a.is_offline is is_offline)
        self._virtual_times[is_offline] = max(self._virtual_times[is_offline], lowest)
        if sequence.queue_key.is_new:
            sequence.account.last_admitted_arrival = sequence.request.arrived_at
        self.discard(sequence)

    def discard(self, sequence: Sequence) -> None:
        """Removes a sequence, if it is queued."""
        waiting = sequence.account.waiting
        at = bisect_left(waiting, sequence.queue_key, key=_by_queue_key)
        if at < len(waiting) and waiting[at] is sequence:
            del waiting[at]
            if not waiting:
                del self._backlogged[sequence.account]


def choose_victim(running: Collection[Sequence], claimant: Sequence | None) -> Sequence | None:
    """The sequence to preempt: the last of the tenant that has most of the batch, for its weight.

    Any offline sequence goes first. For a waiting `claimant`, that tenant must have been served
    more, and must still have more of the batch afterwards. Failing that, the claimant may preempt
    a sequence of its own tenant with a lower priority.
    """
    offline = [sequence for sequence in running if sequence.is_offline]
    if offline:
        return offline[-1]
    batch_shares: defaultdict[Account, float] = defaultdict(float)
    for sequence in running:
        batch_shares[sequence.account] += sequence.token_cost
    heaviest = max(batch_shares, key=batch_shares.__getitem__)
    if claimant is None:
        return _last_of(heaviest, running)

    account = claimant.account
    if heaviest.served > account.served:
        victim = _last_of(heaviest, running)
        their_share = batch_shares[heaviest] - victim.token_cost
        if their_share >= batch_shares.get(account, 0) + claimant.token_cost:
            return victim
    if account in batch_shares:
        victim = _last_of(account, running)
        if victim.request.priority < claimant.request.priority:
            return victim
    return None


def _last_of(account: Account, running: Collection[Sequence]) -> Sequence:
    """The tenant's newest running sequence among those of its lowest priority."""
    return max(
        (sequence for sequence in running if sequence.account is account),
        key=lambda s: (s.queue_key.negated_priority, s.queue_key.arrival_number),
    )


def _next_in_line(account: Account, now: float) -> list[Sequence]:
    waiting = account.waiting
    patience = account.patience
    oldest = waiting[0].queue_key
    is_overloaded = (
        patience is not None
        and now < patience.expires_at
        and oldest.is_new
        and patience.safe_wait < now - oldest.arrived_at < patience.longest_wait
    )
    if not (patience and is_overloaded):
        return waiting[:_LOOKAHEAD]
    if patience.max_running is not None and account.num_running >= patience.max_running:
        return []
    # A call is answered only when all of its prompts are, so one that has begun goes on.
    last_call = oldest._replace(arrived_at=account.last_admitted_arrival, arrival_number=-1)
    start = bisect_left(waiting, last_call, key=_by_queue_key)
    if start < len(waiting) and waiting[start].queue_key._replace(arrival_number=-1) == last_call:
        return waiting[start : start + _LOOKAHEAD]
    # The newest of the highest priority.
    end = bisect_right(waiting, oldest._replace(arrived_at=inf), key=_by_queue_key)
    return waiting[max(end - _LOOKAHEAD, 0) : end][::-1]
