"""Adds usage records to the usage ledger, within the caller's transaction."""

from collections import defaultdict
from collections.abc import Iterable
from operator import add

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.db.database import Database, database_time
from admin.keys.models import KeyRow
from admin.usage.models import SUMS, UsageRow, UserUsageRow, all_keys, per_tenant, split_cost
from appliance.access.journal import Usage
from appliance.access.periods import Period, current_starts

MAX_USERS = 1000  # That are kept by name, for one tenant in one month.
OTHER_USERS = "(others)"
_PRIMARY_KEY = ("period", "start", "key_id", "model", "tenant")
# The values of `SUMS`, by those of a primary key. They are plain, since each record makes many.
_Sums = defaultdict[tuple[str | int, ...], list[int]]


def add_usage(database: Database, session: Session, usages: Iterable[Usage]) -> None:
    """Adds each record to the rows of its key, its tenant, its user and all keys, by period."""
    by_minute: defaultdict[tuple[int, str, str, str, str], list[int]] = defaultdict(_zeros)
    last_used: dict[str, float] = {}
    for usage in usages:
        last_used[usage.key_id] = usage.time
        minute = Period.MINUTE.start(usage.time)
        _add(by_minute[minute, usage.key_id, usage.model, usage.tenant, usage.user], _counts(usage))
    if not by_minute:
        return
    sums: _Sums = defaultdict(_zeros)
    user_sums: _Sums = defaultdict(_zeros)
    users = _KeptUsers(session)
    for (minute, key_id, model, tenant, user), counts in by_minute.items():
        kept_user = user and users.kept_name(tenant, Period.MONTH.start(minute), user)
        for period, start in current_starts(minute):
            _add(sums[period.value, start, key_id, model, tenant], counts)
            _add(sums[per_tenant(period), start, "", model, tenant], counts)
            _add(sums[all_keys(period), start, "", model, ""], counts)
            if kept_user:
                _add(user_sums[period.value, start, key_id, model, tenant, kept_user], counts)
    _upsert(database, session, UsageRow, _PRIMARY_KEY, sums)
    if user_sums:
        _upsert(database, session, UserUsageRow, (*_PRIMARY_KEY, "user"), user_sums)
    touch = sa.update(KeyRow).where(col(KeyRow.id) == sa.bindparam("key"))
    times = [{"key": key, "last_used_at": last_used[key]} for key in sorted(last_used)]
    session.connection().execute(touch.values(counted_at=database_time(session)), times)


class _KeptUsers:
    """The end users whose names the ledger has, which are the first of each tenant and month."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._known: dict[tuple[str, int], set[str]] = {}

    def kept_name(self, tenant: str, month: int, user: str) -> str:
        if (tenant, month) not in self._known:
            query = select(UserUsageRow.user).distinct()
            query = query.filter_by(period=Period.MONTH.value, start=month, tenant=tenant)
            self._known[tenant, month] = set(self._session.exec(query))
        known = self._known[tenant, month]
        if len(known) < MAX_USERS:
            known.add(user)
        return user if user in known else OTHER_USERS


def _upsert(
    database: Database,
    session: Session,
    table: type[UsageRow | UserUsageRow],
    primary_key: tuple[str, ...],
    sums: _Sums,
) -> None:
    # Rows are locked in one order by all appliances, so that none deadlocks another.
    rows = [
        dict(zip(primary_key + SUMS, (*values, *totals), strict=True))
        for values, totals in sorted(sums.items())
    ]
    insert = database.insert(table)
    added = {name: insert.table.c[name] + insert.excluded[name] for name in SUMS}
    upsert = insert.on_conflict_do_update(index_elements=insert.table.primary_key, set_=added)
    session.connection().execute(upsert, rows)


def _zeros() -> list[int]:
    return [0] * len(SUMS)


def _add(totals: list[int], counts: Iterable[int]) -> None:
    totals[:] = map(add, totals, counts)


def _counts(usage: Usage) -> tuple[int, ...]:
    """The record's numbers, in the order of `SUMS`."""
    counts = usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    aborted = (usage.requests, usage.total_tokens) if usage.aborted else (0, 0)
    return counts + aborted + split_cost(usage.cost)
