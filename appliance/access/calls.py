"""Counts the calls of keys and tenants, for `requests_per_minute` and `max_concurrent`."""

from pathlib import Path

from msgspec import Struct

from appliance.access.accounts import Account
from appliance.access.rate_limits import OverLimitError, check_concurrent, rate_headers
from appliance.access.row_file import RowFile

_ROW_BYTES = 1024  # Enough for the calls of 64 frontends.


class _CallRow(Struct, array_like=True):
    """One account's calls. Its rate is a leaky bucket, which had `level` at `drained_at`."""

    account_id: str
    drained_at: float = 0
    level: float = 0
    running: dict[int, int] = {}  # By their frontend's pid.


class CallTable:
    """The calls of all frontends. A call counts for all of its accounts, or for none."""

    def __init__(self, path: Path) -> None:
        self._file = RowFile(path, _CallRow, _ROW_BYTES)

    def begin(self, accounts: list[Account], now: float) -> dict[str, str]:
        """Counts a call and returns its rate limit headers, or raises `OverLimitError`."""
        file = self._file
        with file:
            rows = [(account, self._read(account, now)) for account in accounts]
            try:
                for account, row in rows:
                    _check(account, row)
            except OverLimitError as over:
                over.headers |= _headers(rows)
                raise
            for account, row in rows:
                row.level += 1
                if account.max_concurrent:
                    row.running[file.pid] = row.running.get(file.pid, 0) + 1
                file.write(account.number, row)
        return _headers(rows)

    def end(self, accounts: list[Account]) -> None:
        file = self._file
        with file:
            for account in accounts:
                row = file.read(account.number) if account.max_concurrent else None
                if row and row.account_id == account.id:
                    if (still_running := row.running.pop(file.pid, 0) - 1) > 0:
                        row.running[file.pid] = still_running
                    file.write(account.number, row)

    def _read(self, account: Account, now: float) -> _CallRow:
        row = self._file.read(account.number)
        if row is None or row.account_id != account.id:
            return _CallRow(account.id, drained_at=now)
        self._file.drop_dead(row.running)
        limit = account.requests_per_minute or 0
        minutes = max(now - row.drained_at, 0) / 60
        row.level = max(min(row.level, limit) - limit * minutes, 0)
        row.drained_at = now
        return row


def _check(account: Account, row: _CallRow) -> None:
    check_concurrent(account, sum(row.running.values()))
    limit = account.requests_per_minute
    if limit and row.level + 1 > limit:
        excess = row.level + 1 - limit
        message = f"{account.subject} may make {limit:,} requests a minute"
        raise OverLimitError("requests_per_minute", message, retry_seconds=excess / limit * 60)


def _headers(rows: list[tuple[Account, _CallRow]]) -> dict[str, str]:
    """The headers of whichever rate has the least left."""
    rates = [
        (limit - row.level, limit, row.level / limit * 60)
        for account, row in rows
        if (limit := account.requests_per_minute)
    ]
    return rate_headers("requests", *min(rates)) if rates else {}
