"""The counters behind limits and budgets, in one table that outlives any front and admin."""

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

_ROW_BYTES = 2048  # Room for the reservations of 64 fronts.
_ROWS_AT_ONCE = 128
_RETRY_SPENT = 3600  # A budget for life does not renew, but an operator may raise it.


class _Row(Struct, array_like=True):
    key_id: str
    epoch: str
    spent: dict[Period, tuple[int, int]]  # Every period is counted, so a key may change its own.
    # Each per-minute limit is a bucket that drains at its rate. These are its levels at `time`.
    time: float = 0
    requests: float = 0
    tokens: float = 0
    held: dict[int, tuple[int, int]] = {}  # (requests, tokens) reserved, by their front's pid.
    settled: int = 0  # Tokens, by this appliance alone.
    elsewhere: tuple[int, float] = 0, 0  # Tokens that other appliances hold, and until when.

    def spent_since(self, period: Period, start: int) -> int:
        counted_from, tokens = self.spent.get(period, (0, 0))
        return tokens if counted_from == start else 0

    def raise_spent(self, period: Period, start: int, tokens: int) -> None:
        """Counts at least `tokens` for that period, unless a later one has begun."""
        if self.spent.get(period, (0, 0))[0] <= start:
            self.spent = self.spent | {
                period: (start, max(self.spent_since(period, start), tokens))
            }


class Share(NamedTuple):
    """This appliance's tokens of one key."""

    reserved: int = 0
    settled: int = 0


@dataclass(frozen=True, slots=True)
class Reservation:
    key: Key
    tokens: int
    headers: dict[str, str]
    is_offline: bool = False


class OverLimitError(Exception):
    def __init__(self, limit: str, message: str, wait: float, headers: dict[str, str]) -> None:
        super().__init__(message)
        self.limit = limit
        self.headers = headers | {"Retry-After": str(max(math.ceil(round(wait, 3)), 1))}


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
        """Takes `most` tokens, or what is left if that is at least `least`.

        Offline work counts against the budget alone, and leaves the other limits to live requests.
        """
        with self._row(given := key, now) as row:
            if is_offline:
                limits = "requests_per_minute", "tokens_per_minute", "max_concurrent"
                key = replace(key, **dict.fromkeys(limits))
            running, reserved = (sum(pair[i] for pair in row.held.values()) for i in (0, 1))
            reserved += row.elsewhere[0] * (now < row.elsewhere[1])
            unspent = math.inf
            if key.token_budget is not None:
                # Admin keeps only the budget's period current, and the key may just have changed.
                if published := key.spent.get(key.budget_period):
                    row.raise_spent(key.budget_period, *published)
                unspent = key.token_budget - row.spent_since(
                    key.budget_period, key.budget_period.start(now)
                )
            if is_offline and reserved and min_tokens <= unspent < 2 * (reserved + max_tokens):
                # It can wait, and so need not be shortened, nor hold what live requests need.
                message = "running requests hold half of the budget"
                raise OverLimitError("token_budget_reserved", message, 1, {})
            if refusal := _refusal(key, row, running, unspent, reserved, min_tokens, now):
                raise OverLimitError(*refusal, _headers(key, row, unspent - reserved, now))
            tokens = int(
                min(
                    max_tokens, unspent - reserved, (key.tokens_per_minute or math.inf) - row.tokens
                )
            )
            is_live = not is_offline
            row.requests += is_live
            row.tokens += tokens * is_live
            self._hold(row, is_live, tokens)
            headers = _headers(key, row, unspent - reserved - tokens, now)
            return Reservation(given, tokens, headers, is_offline)

    def settle(self, reservation: Reservation, used: int, now: float) -> None:
        with self._row(reservation.key, now, reseed=False) as row:
            is_live = not reservation.is_offline
            self._hold(row, -is_live, -reservation.tokens)
            row.tokens = max(row.tokens - (reservation.tokens - used) * is_live, 0)
            row.spent = {
                p: (start, row.spent_since(p, start) + used) for p, start in current_starts(now)
            }
            row.settled += used

    def shrink(self, reservation: Reservation, tokens: int) -> Reservation:
        """Gives back all but `tokens` of an offline reservation."""
        with self._row(reservation.key, None, reseed=False) as row:
            self._hold(row, 0, tokens - reservation.tokens)
        return Reservation(reservation.key, tokens, reservation.headers, is_offline=True)

    def catch_up(self, key: Key, stored: int, now: float) -> None:
        """Counts at least the `stored` tokens that the ledger has for the budget's period."""
        with self._row(key, None) as row:
            row.raise_spent(key.budget_period, key.budget_period.start(now), stored)

    def shares(self) -> dict[str, Share]:
        """By the id of each key that has been used."""
        found, step = {}, _ROWS_AT_ONCE * _ROW_BYTES
        for first in range(0, os.fstat(self._file).st_size, step):
            with self._lock():
                data = memoryview(os.pread(self._file, step, first))
            for offset in range(0, len(data), _ROW_BYTES):
                if row := self._read(data[offset:]):
                    found[row.key_id] = Share(sum(n for _, n in row.held.values()), row.settled)
        return found

    def learn(
        self, key: Key, stored: int, settled: int, elsewhere: int, now: float, until: float
    ) -> None:
        """Takes in what all appliances have `stored` in the budget's period, and others hold.

        `stored` has our first `settled` tokens, and perhaps later ones. What may so be counted
        twice is only held, and the next call sets it right.
        """
        period, start = key.budget_period, key.budget_period.start(now)
        with self._row(key, None) as row:
            spent = max(row.spent_since(period, start), stored)
            doubtful = max(stored + row.settled - settled - spent, 0)
            row.raise_spent(period, start, stored)
            row.elsewhere = elsewhere + doubtful, until

    def _hold(self, row: _Row, requests: int, tokens: int) -> None:
        had_requests, had_tokens = row.held.pop(self._pid, (0, 0))
        if had_tokens + tokens > 0:
            row.held[self._pid] = had_requests + requests, had_tokens + tokens

    @contextmanager
    def _row(self, key: Key, now: float | None, reseed: bool = True) -> Iterator[_Row]:
        """With `now`, the buckets are drained up to then."""
        with self._lock():
            row = self._read(os.pread(self._file, _ROW_BYTES, key.number * _ROW_BYTES))
            if row is None or (row.key_id != key.id and reseed):
                row = _Row(key.id, key.epoch, key.spent)
            elif row.epoch != key.epoch and reseed:
                row.epoch, row.spent = key.epoch, key.spent
            if now is not None:
                minutes, row.time = max(now - row.time, 0) / 60, now
                row.requests = _drained(row.requests, key.requests_per_minute, minutes)
                row.tokens = _drained(row.tokens, key.tokens_per_minute, minutes)
            yield row
            if row.key_id == key.id:  # A restore may have given its number to another key.
                data = msgspec.msgpack.encode(row)
                os.pwrite(self._file, len(data).to_bytes(2) + data, key.number * _ROW_BYTES)

    def _read(self, data: bytes | memoryview) -> _Row | None:
        if not (size := int.from_bytes(data[:2])):
            return None
        row = self._decode(data[2 : 2 + size])
        for pid in [pid for pid in row.held if pid != self._pid and not psutil.pid_exists(pid)]:
            del row.held[pid]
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
    return max(min(level, limit) - limit * minutes, 0) if limit else 0


def _refusal(
    key: Key, row: _Row, running: int, unspent: float, reserved: int, tokens: int, now: float
) -> tuple[str, str, float] | None:
    """The limit that is in the way, a message, and the seconds to wait."""
    needs = f"this request needs {tokens:,} tokens"
    if tokens > unspent:
        renews = key.budget_period is not Period.LIFE
        message = f"{needs}, but {max(unspent, 0):,} of a budget of {key.token_budget:,} are left"
        return "token_budget", message, key.budget_period.end(now) - now if renews else _RETRY_SPENT
    if tokens > unspent - reserved:
        message = f"{needs}, but running requests hold the rest of the budget: give them max_tokens"
        return "token_budget_reserved", message, 1
    if key.max_concurrent and running >= key.max_concurrent:
        return "max_concurrent", f"this key may run {key.max_concurrent:,} requests at once", 1
    if (limit := key.requests_per_minute) and row.requests + 1 > limit:
        wait = (row.requests + 1 - limit) / limit * 60
        return "requests_per_minute", f"this key may make {limit:,} requests a minute", wait
    if (limit := key.tokens_per_minute) and row.tokens + tokens > limit:
        message = f"{needs}, but {int(limit - row.tokens):,} of {limit:,} a minute are left"
        if tokens > limit:
            message = f"{needs}, more than the key's {limit:,} a minute: make it smaller"
        return "tokens_per_minute", message, min((row.tokens + tokens - limit) / limit, 1) * 60
    return None


def _headers(key: Key, row: _Row, budget_left: float, now: float) -> dict[str, str]:
    """OpenAI's. For tokens they describe whichever of the rate and the budget has less left."""
    states: dict[str, tuple[int, float, float | None]] = {}
    if limit := key.requests_per_minute:
        states["requests"] = limit, limit - row.requests, row.requests / limit * 60
    if limit := key.tokens_per_minute:
        states["tokens"] = limit, limit - row.tokens, row.tokens / limit * 60
    if key.token_budget is not None and (not limit or budget_left < limit - row.tokens):
        renews = key.budget_period is not Period.LIFE
        states["tokens"] = (
            key.token_budget,
            budget_left,
            key.budget_period.end(now) - now if renews else None,
        )
    headers = {}
    for unit, (limit, left, reset) in states.items():
        headers[f"x-ratelimit-limit-{unit}"] = str(limit)
        headers[f"x-ratelimit-remaining-{unit}"] = str(max(int(left), 0))
        if reset is not None:
            headers[f"x-ratelimit-reset-{unit}"] = f"{reset:.3f}s"
    return headers
