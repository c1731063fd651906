"""The counters behind rate limits and budgets, in one table that outlives frontends and admin."""

import fcntl
import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from msgspec import Struct
from msgspec.structs import replace

from appliance.access.keys import Key
from appliance.access.periods import Period, current_starts
from appliance.access.rate_limits import LimitState, OverLimitError

_ROW_BYTES = 2048  # Enough for the reservations of 64 frontends.
_LENGTH_BYTES = 2  # A row starts with the length of its msgpack.
_ROWS_PER_READ = 128


class _Row(Struct, array_like=True):
    """One key's counters."""

    key_id: str
    epoch: str
    # (start, tokens) of each period. All are counted, so that a key may change its budget's period.
    spent: dict[Period, tuple[int, int]]
    # Each per-minute limit is a leaky bucket. These are the buckets' levels at `drained_at`.
    drained_at: float = 0
    request_level: float = 0
    token_level: float = 0
    reserved: dict[int, tuple[int, int]] = {}  # (requests, tokens), by their frontend's pid.
    settled_tokens: int = 0  # By this appliance alone.
    peer_tokens: int = 0  # Reserved by other appliances,
    peer_tokens_expire_at: float = 0  # and until when that counts.

    @property
    def num_running(self) -> int:
        return sum(requests for requests, _ in self.reserved.values())

    @property
    def reserved_tokens(self) -> int:
        return sum(tokens for _, tokens in self.reserved.values())

    def spent_since(self, period: Period, start: int) -> int:
        counted_from, tokens = self.spent.get(period, (0, 0))
        return tokens if counted_from == start else 0

    def raise_spent(self, period: Period, start: int, tokens: int) -> None:
        """Counts at least `tokens` for the period from `start`, unless a later one has begun."""
        counted_from, _ = self.spent.get(period, (0, 0))
        if counted_from <= start:
            tokens = max(self.spent_since(period, start), tokens)
            self.spent = self.spent | {period: (start, tokens)}  # The old dict may be the key's.

    def drain(self, key: Key, now: float) -> None:
        minutes = max(now - self.drained_at, 0) / 60
        self.drained_at = now
        self.request_level = _drained(self.request_level, key.requests_per_minute, minutes)
        self.token_level = _drained(self.token_level, key.tokens_per_minute, minutes)


class LocalTokens(NamedTuple):
    """The tokens that this appliance has reserved and settled for one key."""

    reserved: int = 0
    settled: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Reservation:
    """Tokens that a request holds against its key's limits until it is settled."""

    key: Key
    tokens: int
    headers: dict[str, str]  # OpenAI's rate limit headers, for the response.
    is_offline: bool = False


class QuotaTable:
    """A sparse file with a row for each key, shared through the page cache.

    Its lock and its reservations die with their process, and it has no capacity to run out of.
    """

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._decode = msgspec.msgpack.Decoder(_Row).decode
        self._pid = os.getpid()
        self._thread_lock = threading.Lock()  # A file's lock does not keep threads apart.

    def reserve(
        self, key: Key, min_tokens: int, max_tokens: int, now: float, is_offline: bool = False
    ) -> Reservation:
        """Reserves `max_tokens`, or what is left if that is at least `min_tokens`.

        Raises `OverLimitError` otherwise. Offline work counts against the budget alone, and leaves
        the other limits to live requests.
        """
        with self._locked_row(key) as row:
            row.drain(key, now)
            state = _limit_state(_budget_only(key) if is_offline else key, row, now)
            if is_offline:
                _check_offline_share(state, min_tokens, max_tokens)
            state.check(min_tokens)
            tokens = int(min(max_tokens, state.available_tokens))
            if not is_offline:
                row.request_level += 1
                row.token_level += tokens
            self._add_reserved(row, requests=0 if is_offline else 1, tokens=tokens)
            state.request_level = row.request_level
            state.token_level = row.token_level
            state.reserved_tokens += tokens
        return Reservation(key=key, tokens=tokens, headers=state.headers(), is_offline=is_offline)

    def settle(self, reservation: Reservation, used: int, now: float) -> None:
        """Ends a reservation, and counts the `used` tokens as spent."""
        with self._locked_row(reservation.key, reseed=False) as row:
            row.drain(reservation.key, now)
            num_live = 0 if reservation.is_offline else 1
            self._add_reserved(row, requests=-num_live, tokens=-reservation.tokens)
            if not reservation.is_offline:
                unused = reservation.tokens - used
                row.token_level = max(row.token_level - unused, 0)
            row.spent = {
                period: (start, row.spent_since(period, start) + used)
                for period, start in current_starts(now)
            }
            row.settled_tokens += used

    def shrink(self, reservation: Reservation, tokens: int) -> Reservation:
        """Gives back all but `tokens` of an offline reservation."""
        with self._locked_row(reservation.key, reseed=False) as row:
            self._add_reserved(row, requests=0, tokens=tokens - reservation.tokens)
        return Reservation(
            key=reservation.key, tokens=tokens, headers=reservation.headers, is_offline=True
        )

    def catch_up(self, key: Key, ledger_tokens: int, now: float) -> None:
        """Counts at least the tokens that the usage ledger has for the budget's period."""
        with self._locked_row(key) as row:
            row.raise_spent(key.budget_period, key.budget_period.start(now), ledger_tokens)

    def local_tokens(self) -> dict[str, LocalTokens]:
        """This appliance's tokens, by the id of each key that has been used."""
        by_key_id = {}
        read_bytes = _ROWS_PER_READ * _ROW_BYTES
        for start in range(0, os.fstat(self._file).st_size, read_bytes):
            with self._lock():
                data = memoryview(os.pread(self._file, read_bytes, start))
            for offset in range(0, len(data), _ROW_BYTES):
                if row := self._decode_row(data[offset:]):
                    by_key_id[row.key_id] = LocalTokens(row.reserved_tokens, row.settled_tokens)
        return by_key_id

    def sync_with_peers(
        self,
        key: Key,
        *,
        ledger_tokens: int,
        settled_tokens: int,
        peer_tokens: int,
        now: float,
        expires_at: float,
    ) -> None:
        """Counts what all appliances have spent of a budget, and what the others have reserved.

        `ledger_tokens` includes our first `settled_tokens`, and perhaps later ones. What may thus
        be counted twice is only reserved, and the next call corrects it. Like `peer_tokens`, it
        counts until `expires_at`.
        """
        period = key.budget_period
        start = period.start(now)
        with self._locked_row(key) as row:
            spent = max(row.spent_since(period, start), ledger_tokens)
            settled_since = row.settled_tokens - settled_tokens
            uncertain = max(ledger_tokens + settled_since - spent, 0)
            row.raise_spent(period, start, ledger_tokens)
            row.peer_tokens = peer_tokens + uncertain
            row.peer_tokens_expire_at = expires_at

    def _add_reserved(self, row: _Row, *, requests: int, tokens: int) -> None:
        """Changes what this process has reserved."""
        had_requests, had_tokens = row.reserved.pop(self._pid, (0, 0))
        if had_tokens + tokens > 0:
            row.reserved[self._pid] = had_requests + requests, had_tokens + tokens

    @contextmanager
    def _locked_row(self, key: Key, reseed: bool = True) -> Iterator[_Row]:
        """A key's row, which is written back unless the block raises.

        With `reseed`, a row from before a restore starts again from the key's published spending.
        """
        offset = key.number * _ROW_BYTES
        with self._lock():
            row = self._decode_row(os.pread(self._file, _ROW_BYTES, offset))
            if row is None or (row.key_id != key.id and reseed):
                row = _Row(key.id, key.epoch, key.spent)
            elif row.epoch != key.epoch and reseed:
                row.epoch = key.epoch
                row.spent = key.spent
            yield row
            if row.key_id == key.id:  # A restore may have given its number to another key.
                data = msgspec.msgpack.encode(row)
                os.pwrite(self._file, len(data).to_bytes(_LENGTH_BYTES) + data, offset)

    def _decode_row(self, data: bytes | memoryview) -> _Row | None:
        """The row at the start of `data`, without the reservations of dead processes."""
        size = int.from_bytes(data[:_LENGTH_BYTES])
        if size == 0:
            return None
        row = self._decode(data[_LENGTH_BYTES : _LENGTH_BYTES + size])
        for pid in list(row.reserved):
            if pid != self._pid and not psutil.pid_exists(pid):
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


def _drained(level: float, limit: int | None, minutes: float) -> float:
    """A leaky bucket's level after `minutes`, with `limit` as its size and its rate."""
    if not limit:
        return 0
    return max(min(level, limit) - limit * minutes, 0)


def _budget_only(key: Key) -> Key:
    return replace(key, requests_per_minute=None, tokens_per_minute=None, max_concurrent=None)


def _limit_state(key: Key, row: _Row, now: float) -> LimitState:
    reserved_tokens = row.reserved_tokens
    if now < row.peer_tokens_expire_at:
        reserved_tokens += row.peer_tokens
    unspent_tokens = math.inf
    if key.token_budget is not None:
        period = key.budget_period
        # Admin keeps only the budget's period current, and the key may just have changed.
        if published := key.spent.get(period):
            row.raise_spent(period, *published)
        unspent_tokens = key.token_budget - row.spent_since(period, period.start(now))
    return LimitState(
        key=key,
        now=now,
        request_level=row.request_level,
        token_level=row.token_level,
        num_running=row.num_running,
        unspent_tokens=unspent_tokens,
        reserved_tokens=reserved_tokens,
    )


def _check_offline_share(state: LimitState, min_tokens: int, max_tokens: int) -> None:
    """Refuses offline work for now if reservations would take over half of what is unspent.

    It can wait, and so need not be shortened, nor hold what live requests need.
    """
    reserved = state.reserved_tokens
    if reserved and min_tokens <= state.unspent_tokens < 2 * (reserved + max_tokens):
        message = "running requests hold half of the budget"
        raise OverLimitError("token_budget_reserved", message, retry_seconds=1, headers={})
