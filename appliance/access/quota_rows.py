"""The rows of the quota table: what each account has spent and reserved."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

from msgspec import Struct

from appliance.access.accounts import Account, Spent
from appliance.access.amounts import NOTHING, Amount
from appliance.access.periods import Period, current_starts
from appliance.access.row_file import RowFile

_ROW_BYTES = 4096  # Enough for the reservations of 64 frontends.


class Held(Struct, frozen=True, array_like=True, gc=False):
    """What running requests have reserved."""

    amount: Amount = NOTHING
    num_live: int = 0  # Those that are no rows of a batch.
    num_growing: int = 0  # Those that reserve as they go.

    def plus(self, other: "Held", sign: int = 1) -> "Held":
        return Held(
            self.amount + other.amount if sign > 0 else self.amount - other.amount,
            self.num_live + sign * other.num_live,
            self.num_growing + sign * other.num_growing,
        )


_NONE_HELD = Held()


class QuotaRow(Struct, array_like=True, gc=False):
    """One account's counters."""

    account_id: str
    epoch: str
    spent: Spent  # All periods are counted, so that an account may change its budget's.
    # `tokens_per_minute` is a leaky bucket, which had `token_level` at `drained_at`.
    drained_at: float = 0
    token_level: float = 0  # It passes the limit if replies with no `max_tokens` grow together.
    tokens_per_minute: int | None = None  # At `drained_at`.
    reserved: dict[int, Held] = {}  # By their frontend's pid.
    settled: Amount = NOTHING  # By this appliance alone.
    peer_reserved: Amount = NOTHING  # By other appliances,
    peer_reserved_until: float = 0  # and until when that counts.
    refused: Amount | None = None  # What the last request needed, if the budget refused it.

    def total_held(self) -> Held:
        return reduce(Held.plus, self.reserved.values()) if self.reserved else _NONE_HELD

    def spent_since(self, period: Period, start: int) -> Amount:
        counted_from, amount = self.spent.get(period, (0, NOTHING))
        return amount if counted_from == start else NOTHING

    def raise_spent(self, period: Period, start: int, amount: Amount) -> None:
        """Counts at least `amount` for the period from `start`, unless a later one has begun."""
        counted_from, counted = self.spent.get(period, (0, NOTHING))
        if counted_from < start:
            self.spent[period] = start, amount
        elif counted_from == start and not amount.fits(counted):
            self.spent[period] = start, counted.at_least(amount)

    def add_spent(self, amount: Amount, now: float) -> None:
        spent = self.spent
        for period, start in current_starts(now):
            counted = spent.get(period)
            spent[period] = (
                start,
                counted[1] + amount if counted and counted[0] == start else amount,
            )
        self.settled += amount

    def add_reserved(self, pid: int, held: Held, sign: int = 1) -> None:
        total = self.reserved.pop(pid, _NONE_HELD).plus(held, sign)
        if total.amount.tokens > 0:
            self.reserved[pid] = total

    def drain(self, account: Account, now: float) -> None:
        """Lowers the bucket to its level at `now`. A new limit forgives what is above it."""
        minutes = max(now - self.drained_at, 0) / 60
        self.drained_at = now
        tokens = account.tokens_per_minute or 0
        if not tokens or tokens != self.tokens_per_minute:
            self.token_level = min(self.token_level, tokens)
        self.tokens_per_minute = tokens
        self.token_level = max(self.token_level - tokens * minutes, 0)


class QuotaRows:
    """The file of these rows. A process's reservations die with it."""

    def __init__(self, path: Path) -> None:
        self._file = RowFile(path, QuotaRow, _ROW_BYTES)
        self.pid = self._file.pid

    @contextmanager
    def locked(
        self, accounts: Sequence[Account], reseed: bool = True
    ) -> Iterator[list[tuple[Account, QuotaRow]]]:
        """The accounts with their rows, which are written back even if the block raises.

        With `reseed`, a row from before a restore starts again from the published spending.
        """
        with self._file:
            rows = [(account, self._read(account, reseed)) for account in accounts]
            try:
                yield rows
            finally:
                for account, row in rows:
                    if row.account_id == account.id:  # A restore may have given its number away.
                        self._file.write(account.number, row)

    def scan(self) -> Iterator[QuotaRow]:
        """The rows of all accounts that have been used."""
        for row in self._file.scan():
            self._file.drop_dead(row.reserved)
            yield row

    def _read(self, account: Account, reseed: bool) -> QuotaRow:
        row = self._file.read(account.number)
        if row is None or (row.account_id != account.id and reseed):
            return QuotaRow(account.id, account.epoch, dict(account.spent))
        if row.epoch != account.epoch and reseed:
            row.epoch = account.epoch
            row.spent = dict(account.spent)
        self._file.drop_dead(row.reserved)
        return row
