"""Reserves and settles what requests use, in one table that outlives frontends and admin."""

from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from appliance.access.accounts import Account
from appliance.access.amounts import NOTHING, UNLIMITED, Amount
from appliance.access.keys import Key
from appliance.access.quota_rows import Held, QuotaRow, QuotaRows
from appliance.access.rate_limits import LimitState, OverLimitError, tightest_headers

_MAX_EXTENSION_SHARE = 16  # One extension leaves 15/16 of what is free to other requests.


class LocalAmounts(NamedTuple):
    """What this appliance has reserved and settled for one account."""

    reserved: Amount = NOTHING
    settled: Amount = NOTHING


@dataclass(slots=True, kw_only=True)
class Reservation:
    """What a request holds against the limits of its key and its tenant, until it is settled."""

    key: Key
    amount: Amount
    ceiling: Amount  # The most that it could have used at its admission, had it been alone.
    headers: dict[str, str]  # OpenAI's rate limit headers, for the response.
    is_offline: bool = False
    is_growing: bool = False  # It has less than it wanted, and must `extend`.

    @property
    def held(self) -> Held:
        return Held(self.amount, 0 if self.is_offline else 1, 1 if self.is_growing else 0)


class QuotaTable:
    """The counters behind budgets and token rates. A key's and its tenant's change in one step."""

    def __init__(self, path: Path) -> None:
        self._rows = QuotaRows(path)

    def reserve(
        self, key: Key, needed: Amount, wanted: Amount, now: float, is_offline: bool = False
    ) -> Reservation:
        """Reserves `needed`, or raises `OverLimitError`. The request may `extend` that to `wanted`.

        It gets `wanted` at once where that takes nothing from others. Offline work counts against
        budgets alone, and leaves the other limits to live requests.
        """
        with self._rows.locked(key.accounts) as rows:
            states = []
            for account, row in rows:
                row.drain(account, now)
                state = _limit_state(account, row, now)
                row.refused = None if needed.fits(state.unspent) else needed
                states.append(state.budget_only() if is_offline else state)
            _check(states, needed)
            ceiling = reduce(Amount.at_most, [state.ceiling for state in states])
            if is_offline:
                amount = _offline_share(states, needed, wanted)
            elif needed is wanted or any(state.limits_tokens for state in states):
                amount = needed
            else:
                amount = wanted
            reservation = Reservation(
                key=key,
                amount=amount,
                ceiling=ceiling,
                headers={},
                is_offline=is_offline,
                is_growing=amount.tokens < wanted.tokens,
            )
            held = reservation.held
            for state, (_, row) in zip(states, rows, strict=True):
                self._add(row, held, is_offline=is_offline)
                state.token_level = row.token_level
                state.reserved += amount
        reservation.headers = tightest_headers(states)
        return reservation

    def extend(
        self, reservation: Reservation, unit: Amount, needed: int, wanted: int, now: float
    ) -> int:
        """Adds up to `wanted` units to a reservation, and returns their number.

        That is less than `needed` only if a budget has run out. No rate limit refuses them: later
        requests wait until the bucket has drained.
        """
        key = reservation.key
        with self._rows.locked(key.accounts, reseed=False) as rows:
            states = [_limit_state(account, row, now) for account, row in rows]
            free = min(state.free.count(unit) for state in states)
            count = min(max(needed, free // _MAX_EXTENSION_SHARE), wanted, free)
            for account, row in rows:
                row.drain(account, now)
                self._add(row, Held(unit * count), is_offline=reservation.is_offline)
        reservation.amount += unit * count
        return count

    def settle(self, reservation: Reservation, used: Amount, now: float) -> None:
        """Ends a reservation, and counts `used` as spent."""
        held = reservation.held
        unused = reservation.amount.tokens - used.tokens
        with self._rows.locked(reservation.key.accounts, reseed=False) as rows:
            for account, row in rows:
                row.add_reserved(self._rows.pid, held, sign=-1)
                if not reservation.is_offline:
                    row.drain(account, now)
                    row.token_level = max(row.token_level - unused, 0)
                row.add_spent(used, now)

    def shrink(self, reservation: Reservation, amount: Amount) -> None:
        """Gives back all but `amount` of an offline reservation, whose request has ended."""
        num_growing = reservation.held.num_growing
        with self._rows.locked(reservation.key.accounts, reseed=False) as rows:
            for _, row in rows:
                row.add_reserved(
                    self._rows.pid, Held(reservation.amount - amount, 0, num_growing), sign=-1
                )
        reservation.amount = amount
        reservation.is_growing = False

    def is_refusing(self, account: Account, now: float) -> bool:
        """Whether the account's budget is spent, or would refuse its last request again."""
        with self._rows.locked([account]) as ((_, row),):
            state = _limit_state(account, row, now)
        is_spent = state.unspent.tokens <= 0 or state.unspent.cost <= 0
        return is_spent or not (row.refused or NOTHING).fits(state.unspent)

    def catch_up(self, account: Account, in_ledger: Amount, now: float) -> None:
        """Counts at least what the usage ledger has for the budget's period."""
        period = account.budget_period
        with self._rows.locked([account]) as ((_, row),):
            row.raise_spent(period, period.start(now), in_ledger)

    def local_amounts(self) -> dict[str, LocalAmounts]:
        """This appliance's amounts, by the id of each account that has been used."""
        rows = self._rows.scan()
        return {row.account_id: LocalAmounts(row.total_held().amount, row.settled) for row in rows}

    def sync_with_peers(
        self,
        account: Account,
        *,
        in_ledger: Amount,
        settled: Amount,
        peer_reserved: Amount,
        now: float,
        expires_at: float,
    ) -> None:
        """Counts what all appliances have spent of a budget, and what the others have reserved.

        `in_ledger` includes what we had `settled`, and perhaps more of ours. What may thus be
        counted twice is only reserved, and the next call corrects it. Like `peer_reserved`, it
        counts until `expires_at`.
        """
        period = account.budget_period
        start = period.start(now)
        with self._rows.locked([account]) as ((_, row),):
            spent = row.spent_since(period, start).at_least(in_ledger)
            settled_since = row.settled - settled
            uncertain = (in_ledger + settled_since - spent).at_least(NOTHING)
            row.raise_spent(period, start, in_ledger)
            row.peer_reserved = peer_reserved + uncertain
            row.peer_reserved_until = expires_at

    def _add(self, row: QuotaRow, held: Held, *, is_offline: bool) -> None:
        row.add_reserved(self._rows.pid, held)
        if not is_offline:
            row.token_level += held.amount.tokens


def _limit_state(account: Account, row: QuotaRow, now: float) -> LimitState:
    held = row.total_held()
    reserved = held.amount
    if now < row.peer_reserved_until:
        reserved += row.peer_reserved
    unspent = UNLIMITED
    if account.has_budget:
        period = account.budget_period
        # Admin keeps only the budget's period current, and the account may just have changed.
        if published := account.spent.get(period):
            row.raise_spent(period, *published)
        unspent = account.budget - row.spent_since(period, period.start(now))
    return LimitState(
        account=account,
        now=now,
        token_level=row.token_level,
        num_running=held.num_live,
        has_growing=held.num_growing > 0,
        unspent=unspent,
        reserved=reserved,
    )


def _check(states: list[LimitState], needed: Amount) -> None:
    """Raises for a limit that a request is over: first for a spent budget, which no retry helps."""
    try:
        for state in states:
            state.check_budget(needed)
        for state in states:
            state.check_load(needed)
    except OverLimitError as over:
        over.headers |= tightest_headers(states)
        raise


def _offline_share(states: list[LimitState], needed: Amount, wanted: Amount) -> Amount:
    """What offline work reserves: all that it wants, if that is within half of what is unspent.

    Otherwise it reserves as it goes. It waits while half is reserved, which live requests may need.
    """

    def fits_in_half(state: LimitState, amount: Amount) -> bool:
        return ((state.reserved + amount) * 2).fits(state.unspent)

    if any(state.reserved.tokens and not fits_in_half(state, needed) for state in states):
        message = "running requests hold half of the budget"
        raise OverLimitError("token_budget_reserved", message, retry_seconds=1)
    return wanted if all(fits_in_half(state, wanted) for state in states) else needed
