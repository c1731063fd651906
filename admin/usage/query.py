"""A usage report's parameters, and the SQL that answers them from the ledger's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import col

from admin.keys.models import KeyRow
from admin.tenants.names import shown_name
from admin.usage.models import KEPT_FOR, SUMS, UsageRow, all_keys, per_tenant
from appliance.access.periods import FOREVER, Period
from appliance.web.errors import invalid

_GROUP_COLUMNS = ("key_id", "tenant", "model", "user")
_PERIODS: list[Period] = [period for period in Period if period is not Period.LIFE]


class _Span(NamedTuple):
    """The consecutive rows of one period that start from `first` on, and before `end`."""

    period: Period
    first: int
    end: int


@dataclass(frozen=True, kw_only=True)
class UsageQuery:
    """What a usage report asks for."""

    filters: dict[str, str]
    since: float
    until: float
    group_columns: list[str]
    period: Period | None  # The one that it is grouped by.
    order: str | None = None  # `tokens`, `requests` or `cost`. Otherwise by time and name.

    @classmethod
    def parse(
        cls,
        filters: dict[str, str | None],
        since: datetime | None,
        until: datetime | None,
        group_by: list[str],
        order: str | None = None,
    ) -> "UsageQuery":
        """Validates a request's parameters. Each of `group_by` may hold several, with commas."""
        words = {word.strip() for words in group_by for word in words.split(",")} - {"", "none"}
        words = {"key_id" if word == "key" else word for word in words}
        periods = [period for period in _PERIODS if period in words]
        if len(periods) > 1 or not words <= {*_GROUP_COLUMNS, *periods}:
            message = f"name any of {', '.join(_GROUP_COLUMNS)}, and one of {', '.join(_PERIODS)}"
            raise invalid("group_by", message)
        if since and until and since > until:
            raise invalid("since", "it is after until")
        return cls(
            filters={name: value for name, value in filters.items() if value is not None},
            since=max(since.timestamp(), 0) if since else 0,
            until=max(until.timestamp(), 0) if until else FOREVER,
            group_columns=[name for name in _GROUP_COLUMNS if name in words],
            period=periods[0] if periods else None,
            order=order,
        )

    @classmethod
    def of_month(cls, month: str, tenant: str | None) -> "UsageQuery":
        """The lines of a statement. `month` is YYYY-MM."""
        start = datetime.strptime(month, "%Y-%m").replace(tzinfo=UTC).timestamp()
        return cls(
            filters={"tenant": tenant} if tenant else {},
            since=start,
            until=Period.MONTH.end(start),
            group_columns=["tenant", "key_id", "model"],
            period=None,
        )

    def to_sql(self, now: float, offset: int = 0, limit: int | None = None) -> sa.Select[Any]:
        """The statement that gives the report's rows."""
        rows = sa.union_all(*(self._select_span(span) for span in self._spans(now))).subquery()
        names = ["time", *self.group_columns] if self.period else self.group_columns
        groups = [rows.c[name] for name in names]
        sums = [
            sa.cast(sa.func.coalesce(sa.func.sum(rows.c[name]), 0), sa.BigInteger).label(name)
            for name in SUMS
        ]
        columns = {column.name: column for column in (*groups, *sums)}
        report = sa.select(*groups, *sums).group_by(*groups).order_by(*self._order_by(columns))
        if limit is not None:
            report = report.slice(offset, offset + limit)
        page = report.subquery()  # Names are looked up for this page's rows alone.
        return sa.select(page, *_name_columns(page)).order_by(*self._order_by(page.c))

    def _spans(self, now: float) -> list[_Span]:
        """The fewest spans of ledger rows that add up to the range. There is at least one."""
        period = self.period
        if period and period in KEPT_FOR and self.since and now - self.since > KEPT_FOR[period]:
            days = KEPT_FOR[period] // 86400
            raise invalid("since", f"usage by {period} is kept for {days} days")
        # Both ends round down, so that ranges that meet share nothing. The current minute is open.
        since = _round_down(self.since, now)
        until = FOREVER if self.until > Period.MINUTE.start(now) else _round_down(self.until, now)
        periods = _PERIODS[_PERIODS.index(period) :] if period else list(Period)
        return list(_cover(since, until, periods)) or [_Span(periods[0], 0, 0)]

    def _select_span(self, span: _Span) -> sa.Select[Any]:
        named = {*self.group_columns, *self.filters}
        table = UsageRow.metadata.tables["usage_by_user" if "user" in named else "usage"]
        columns: list[Any] = [table.c[name] for name in (*self.group_columns, *SUMS)]
        if span.period is self.period:
            columns.append(table.c.start.label("time"))
        elif self.period:  # A span of shorter rows lies within one row of the period asked for.
            columns.append(sa.literal(self.period.start(span.first), sa.BigInteger).label("time"))
        label = span.period.value
        if not named & {"key_id", "user"}:
            label = per_tenant(span.period) if "tenant" in named else all_keys(span.period)
        select = sa.select(*columns).filter_by(period=label, **self.filters)
        if ("tenant" if "user" in named else "key_id") in self.filters:
            # That column follows `start` in the primary key, so a list of starts spares a scan.
            return select.where(table.c.start.in_(_starts_with_usage(span)))
        return select.where(table.c.start >= span.first, table.c.start < span.end)

    def _order_by(self, columns: Any) -> list[Any]:
        terms = []
        if self.order == "tokens":
            terms.append((columns["prompt_tokens"] + columns["completion_tokens"]).desc())
        elif self.order == "requests":
            terms.append(columns["requests"].desc())
        elif self.order == "cost":
            terms.append((columns["cost_micros"] + columns["cost_picos"] // 10**6).desc())
        if self.period:
            terms.append(columns["time"].desc())
        return terms + [columns[name] for name in self.group_columns]


def _starts_with_usage(span: _Span) -> sa.Select[Any]:
    totals = UsageRow.metadata.tables["usage"].alias()
    starts = sa.select(totals.c.start).filter_by(period=all_keys(span.period))
    return starts.where(totals.c.start >= span.first, totals.c.start < span.end)


def _name_columns(page: sa.Subquery) -> list[sa.Label[Any]]:
    """The names of the key and of the tenant, where the report has their ids."""
    columns: list[sa.Label[Any]] = []
    if "key_id" in page.c:
        name = sa.select(col(KeyRow.name)).where(col(KeyRow.id) == page.c.key_id)
        columns.append(sa.func.coalesce(name.scalar_subquery(), page.c.key_id).label("key_name"))
    if "tenant" in page.c:
        columns.append(shown_name(page.c.tenant).label("tenant_name"))
    return columns


def _cover(since: int, until: int, periods: Sequence[Period]) -> Iterator[_Span]:
    """Covers a range with rows of the longest periods that fit, and shorter ones at its ends."""
    if since >= until:
        return
    period, *shorter = periods
    if not shorter:
        yield _Span(period, since, until)
        return
    first = since if period.start(since) == since else period.end(since)
    end = until if until == FOREVER else period.start(until)
    if first > end:
        yield from _cover(since, until, shorter)
        return
    yield from _cover(since, first, shorter)
    if first < end:
        yield _Span(period, first, end)
    yield from _cover(end, until, shorter)


def _round_down(moment: float, now: float) -> int:
    """The start of the shortest period whose rows are still kept for that moment."""
    age = now - moment
    shortest = next(period for period in reversed(_PERIODS) if age <= KEPT_FOR.get(period, FOREVER))
    return shortest.start(moment)
