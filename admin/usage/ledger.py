"""Adds usage records to the usage ledger, within the caller's transaction."""

from collections import defaultdict
from collections.abc import Iterable
from operator import add

import sqlalchemy as sa
from sqlmodel import Session, col

from admin.db.database import Database, database_time
from admin.keys.models import KeyRow
from admin.usage.models import COUNTS, UsageRow, all_keys
from appliance.access.journal import Usage
from appliance.access.periods import current_starts

_PRIMARY_KEY = ("period", "start", "key_id", "model", "tenant")


def add_usage(database: Database, session: Session, usages: Iterable[Usage]) -> None:
    """Adds each record to its key's row and to the row of all keys, for every period."""
    # By the values of `_PRIMARY_KEY`. They are plain tuples, since each record makes twelve.
    sums: defaultdict[tuple[str | int, ...], list[int]] = defaultdict(lambda: [0] * len(COUNTS))
    last_used: dict[str, float] = {}
    for usage in usages:
        last_used[usage.key_id] = usage.time
        counts = _counts(usage)
        for period, start in current_starts(usage.time):
            for_key = sums[period.value, start, usage.key_id, usage.model, usage.tenant]
            for_all_keys = sums[all_keys(period), start, "", usage.model, ""]
            for_key[:] = map(add, for_key, counts)
            for_all_keys[:] = map(add, for_all_keys, counts)
    if not sums:
        return
    # Rows are locked in one order by all appliances, so that none deadlocks another.
    rows = [
        dict(zip(_PRIMARY_KEY + COUNTS, (*primary_key, *totals), strict=True))
        for primary_key, totals in sorted(sums.items())
    ]
    insert = database.insert(UsageRow)
    added = {name: insert.table.c[name] + insert.excluded[name] for name in COUNTS}
    connection = session.connection()
    connection.execute(insert.on_conflict_do_update(index_elements=_PRIMARY_KEY, set_=added), rows)
    touch = sa.update(KeyRow).where(col(KeyRow.id) == sa.bindparam("key"))
    times = [{"key": key, "last_used_at": last_used[key]} for key in sorted(last_used)]
    connection.execute(touch.values(counted_at=database_time(session)), times)


def _counts(usage: Usage) -> tuple[int, ...]:
    """The record's numbers, in the order of `COUNTS`."""
    counts = usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    aborted = (usage.requests, usage.total_tokens) if usage.aborted else (0, 0)
    return counts + aborted
