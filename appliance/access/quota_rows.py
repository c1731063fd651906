"""The file of the quota table: a row of counters for each account, and one lock for all."""

import fcntl
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import psutil
from msgspec import Struct

from appliance.access.accounts import Account, Spent
from appliance.access.amounts import NOTHING, Amount
from appliance.access.periods import Period

_ROW_BYTES = 4096  # Enough for the reservations of 64 frontends.
_LENGTH_BYTES = 2  # A row starts with the length of its msgpack.
_ROWS_PER_READ = 128


class QuotaRow(Struct, array_like=True):
    """One account's counters."""

    account_id: str
    epoch: str
    spent: Spent  # All periods are counted, so that an account may change its budget's.
    # Each per-minute limit is a leaky bucket. These are the buckets' levels at `drained_at`.
    drained_at: float = 0
    request_level: float = 0
    token_level: float = 0  # It passes the limit if replies with no `max_tokens` grow together.
    tokens_per_minute: int | None = None  # At `drained_at`.
    reserved: dict[int, tuple[int, Amount]] = {}  # Requests and amount, by their frontend's pid.
    settled: Amount = NOTHING  # By this appliance alone.
    peer_reserved: Amount = NOTHING  # By other appliances,
    peer_reserved_until: float = 0  # and until when that counts.
    refused: Amount | None = None  # What the last request needed, if the budget refused it.

    @property
    def num_running(self) -> int:
        return sum(requests for requests, _ in self.reserved.values())

    @property
    def total_reserved(self) -> Amount:
        return sum((amount for _, amount in self.reserved.values()), NOTHING)

    def spent_since(self, period: Period, start: int) -> Amount:
        counted_from, amount = self.spent.get(period, (0, NOTHING))
        return amount if counted_from == start else NOTHING

    def raise_spent(self, period: Period, start: int, amount: Amount) -> None:
        """Counts at least `amount` for the period from `start`, unless a later one has begun."""
        counted_from, _ = self.spent.get(period, (0, NOTHING))
        if counted_from <= start:
            amount = self.spent_since(period, start).at_least(amount)
            self.spent = self.spent | {period: (start, amount)}  # The old one may be the account's.

    def add_reserved(self, pid: int, requests: int, amount: Amount) -> None:
        had_requests, had_amount = self.reserved.pop(pid, (0, NOTHING))
        total = had_amount + amount
        if total.tokens > 0:
            self.reserved[pid] = had_requests + requests, total

    def drain(self, account: Account, now: float) -> None:
        """Lowers the buckets to their levels at `now`. A new limit forgives what is above it."""
        minutes = max(now - self.drained_at, 0) / 60
        self.drained_at = now
        requests = account.requests_per_minute or 0
        self.request_level = max(min(self.request_level, requests) - requests * minutes, 0)
        tokens = account.tokens_per_minute or 0
        if not tokens or tokens != self.tokens_per_minute:
            self.token_level = min(self.token_level, tokens)
        self.tokens_per_minute = tokens
        self.token_level = max(self.token_level - tokens * minutes, 0)


class QuotaRows:
    """A sparse file with a row for each account, shared through the page cache.

    Its lock and its reservations die with their process, and it has no capacity to run out of.
    """

    def __init__(self, path: Path) -> None:
        self.pid = os.getpid()
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._decode = msgspec.msgpack.Decoder(QuotaRow).decode
        self._encode = msgspec.msgpack.Encoder().encode
        self._thread_lock = threading.Lock()  # A file's lock does not keep threads apart.

    @contextmanager
    def locked(self, accounts: Sequence[Account], reseed: bool = True) -> Iterator[list[QuotaRow]]:
        """The accounts' rows, which are written back when the block ends, even if it raises.

        With `reseed`, a row from before a restore starts again from the published spending.
        """
        with self._lock():
            rows = [self._read(account, reseed) for account in accounts]
            try:
                yield rows
            finally:
                for account, row in zip(accounts, rows, strict=True):
                    if row.account_id == account.id:  # A restore may have given its number away.
                        data = self._encode(row)
                        data = len(data).to_bytes(_LENGTH_BYTES) + data
                        os.pwrite(self._file, data, account.number * _ROW_BYTES)

    def scan(self) -> Iterator[QuotaRow]:
        """The rows of all accounts that have been used."""
        read_bytes = _ROWS_PER_READ * _ROW_BYTES
        for start in range(0, os.fstat(self._file).st_size, read_bytes):
            with self._lock():
                data = memoryview(os.pread(self._file, read_bytes, start))
            for offset in range(0, len(data), _ROW_BYTES):
                if row := self._decode_row(data[offset:]):
                    yield row

    def _read(self, account: Account, reseed: bool) -> QuotaRow:
        row = self._decode_row(os.pread(self._file, _ROW_BYTES, account.number * _ROW_BYTES))
        if row is None or (row.account_id != account.id and reseed):
            return QuotaRow(account.id, account.epoch, account.spent)
        if row.epoch != account.epoch and reseed:
            row.epoch = account.epoch
            row.spent = account.spent
        return row

    def _decode_row(self, data: bytes | memoryview) -> QuotaRow | None:
        """The row at the start of `data`, without the reservations of dead processes."""
        size = int.from_bytes(data[:_LENGTH_BYTES])
        if size == 0:
            return None
        row = self._decode(data[_LENGTH_BYTES : _LENGTH_BYTES + size])
        for pid in list(row.reserved):
            if pid != self.pid and not psutil.pid_exists(pid):
                del row.reserved[pid]
        return row

    @contextmanager
    def _lock(self) -> Iterator[None]:
        with self._thread_lock:
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._file, fcntl.LOCK_UN)
