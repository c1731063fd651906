import csv
import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import col

from admin.db.database import Database
from admin.fields import Page, Paging
from admin.keys.models import KeyRow
from admin.usage.models import COUNTS, KEPT_FOR, UsageOut, UsageRow, all_keys
from admin.workers.ingest import Ingester
from appliance.access.periods import FOREVER, Period
from appliance.web.errors import invalid

_NAMES = ("key_id", "tenant", "model")
_PERIODS: list[Period] = [period for period in Period if period is not Period.LIFE]
_CSV_BYTES = 64 << 10


@dataclass(frozen=True)
class Question:
    equal: dict[str, str]
    since: float
    until: float
    names: list[str]
    period: Period | None
    largest: str | None = None  # What it is sorted by, if not by time and name.

    @classmethod
    def parse(
        cls,
        equal: dict[str, str | None],
        since: datetime | None,
        until: datetime | None,
        group_by: list[str],
        largest: str | None = None,
    ) -> "Question":
        asked = [word.strip() for words in group_by for word in words.split(",")]
        asked = ["key_id" if word == "key" else word for word in asked if word not in ("", "none")]
        periods = [period for period in _PERIODS if period in asked]
        if len(periods) > 1 or not set(asked) <= {*_NAMES, *periods}:
            raise invalid(
                "group_by", f"name any of {', '.join(_NAMES)}, and one of {', '.join(_PERIODS)}"
            )
        if since and until and since > until:
            raise invalid("since", "it is after until")
        return cls(
            {name: value for name, value in equal.items() if value is not None},
            max(since.timestamp(), 0) if since else 0,
            max(until.timestamp(), 0) if until else FOREVER,
            [name for name in _NAMES if name in asked],
            periods[0] if periods else None,
            largest,
        )


class UsageReports:
    def __init__(self, database: Database, ingester: Ingester) -> None:
        self._database = database
        self._ingester = ingester

    def page(self, question: Question, paging: Paging) -> Page[UsageOut]:
        self._ingester.ingest()
        offset = paging.cursor or 0
        with self._database.engine.connect() as connection:
            query = _query(question, time.time(), slice(offset, offset + paging.limit + 1))
            rows = connection.execute(query).mappings().all()
        data = [UsageOut.model_validate(dict(row)) for row in rows[: paging.limit]]
        return Page(
            data=data, next_cursor=str(offset + len(data)) if len(rows) > len(data) else None
        )

    def csv(self, question: Question) -> Iterator[str]:
        """All the rows, a piece at a time."""
        self._ingester.ingest()
        return self._csv(_query(question, time.time(), slice(None)))

    def _csv(self, query: sa.Select[Any]) -> Iterator[str]:
        out = io.StringIO()
        writer = csv.writer(out)
        with self._database.engine.connect() as connection:
            result = connection.execution_options(yield_per=1000).execute(query)
            writer.writerow(result.keys())
            for row in result.mappings():
                writer.writerow(_cell(name, value) for name, value in row.items())
                if out.tell() > _CSV_BYTES:
                    yield out.getvalue()
                    out.seek(0)
                    out.truncate()
        yield out.getvalue()


def _cell(name: str, value: Any) -> Any:
    if name == "time":
        return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value


def cover(since: int, until: int, periods: Sequence[Period]) -> Iterator[tuple[Period, int, int]]:
    """Tiles the range with the longest periods that fit: (period, first start, last end)."""
    if since >= until:
        return
    period, *shorter = periods
    if not shorter:
        yield period, since, until
        return
    first = since if period.start(since) == since else period.end(since)
    last = until if until == FOREVER else period.start(until)
    if first > last:
        yield from cover(since, until, shorter)
        return
    yield from cover(since, first, shorter)
    if first < last:
        yield period, first, last
    yield from cover(last, until, shorter)


def _finest(moment: float, now: float) -> Period:
    """The shortest period whose rows are still kept for that moment."""
    kept = (
        period for period in reversed(_PERIODS) if now - moment <= KEPT_FOR.get(period, FOREVER)
    )
    return next(kept)


def _query(question: Question, now: float, window: slice) -> sa.Select[Any]:
    since, until, period = question.since, question.until, question.period
    if period and period in KEPT_FOR and since and now - since > KEPT_FOR[period]:
        raise invalid("since", f"usage by {period} is kept for {KEPT_FOR[period] // 86400} days")
    # Both ends round down, so that ranges that meet share nothing. The current minute is open.
    since = _finest(since, now).start(since)
    until = FOREVER if until > Period.MINUTE.start(now) else _finest(until, now).start(until)
    periods = _PERIODS[_PERIODS.index(period) :] if period else list(Period)
    table = UsageRow.metadata.tables["usage"]
    by_key = {*question.names, *question.equal} - {"model"}
    pieces = []
    for grain, first, last in [*cover(since, int(until), periods)] or [(periods[0], 0, 0)]:
        columns: list[Any] = [table.c[name] for name in (*question.names, *COUNTS)]
        if period:  # A tile of shorter rows lies within one row of the period asked for.
            fixed = sa.literal(period.start(first), sa.BigInteger)
            columns.append((table.c.start if grain is period else fixed).label("time"))
        piece = sa.select(*columns).filter_by(
            period=grain.value if by_key else all_keys(grain), **question.equal
        )
        pieces.append(piece.where(table.c.start >= first, table.c.start < last))
    rows = sa.union_all(*pieces).subquery()

    def order(columns: Any) -> list[Any]:
        tokens = columns["prompt_tokens"] + columns["completion_tokens"]
        amounts = {"tokens": [tokens.desc()], "requests": [columns["requests"].desc()]}
        newest_first = [columns["time"].desc()] if period else []
        return (
            amounts.get(question.largest or "", [])
            + newest_first
            + [columns[n] for n in question.names]
        )

    groups = [rows.c[name] for name in ["time"] * bool(period) + question.names]
    sums = [
        sa.cast(sa.func.coalesce(sa.func.sum(rows.c[n]), 0), sa.BigInteger).label(n) for n in COUNTS
    ]
    shown = {column.name: column for column in (*groups, *sums)}
    query = sa.select(*groups, *sums).group_by(*groups).order_by(*order(shown))
    page = (query.slice(window.start, window.stop) if window.stop else query).subquery()
    query = sa.select(page).order_by(*order(page.c))
    # A key that is its own tenant lends that its name.
    field, label = ("key_id", "key_name") if "key_id" in page.c else ("tenant", "tenant_name")
    if field not in page.c:
        return query
    name = sa.select(col(KeyRow.name)).where(col(KeyRow.id) == page.c[field]).scalar_subquery()
    return query.add_columns(sa.func.coalesce(name, page.c[field]).label(label))
