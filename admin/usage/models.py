"""The tables of the usage ledger and of budgets, and the API model of usage reports."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from types import MappingProxyType
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Field, Session, col

from admin.db.database import Table
from admin.fields import Output
from appliance.access.periods import Period

COUNTS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "aborted_requests",
    "aborted_tokens",
)
# Rows of these periods are deleted after so many seconds; the longer ones hold their sums.
KEPT_FOR: Mapping[Period, int] = MappingProxyType(
    {Period.MINUTE: 2 * 86400, Period.HOUR: 92 * 86400}
)


def all_keys(period: Period) -> str:
    """The `period` of the rows that sum all keys, and whose key and tenant are empty."""
    return f"{period}/all"


class UsageRow(Table, table=True):
    """A row of the usage ledger: one key's sums for one model and one period.

    A request is added to one row of each period, so any range is a sum of a few long ones.
    """

    __tablename__ = "usage"
    __table_args__ = ({"sqlite_with_rowid": False},)

    period: str = Field(primary_key=True)
    start: int = Field(primary_key=True, sa_type=sa.BigInteger)
    key_id: str = Field(primary_key=True)
    model: str = Field(primary_key=True)
    tenant: str = Field(primary_key=True)
    requests: int = Field(sa_type=sa.BigInteger)
    prompt_tokens: int = Field(sa_type=sa.BigInteger)
    cached_tokens: int = Field(sa_type=sa.BigInteger)  # Part of `prompt_tokens`.
    completion_tokens: int = Field(sa_type=sa.BigInteger)
    aborted_requests: int = Field(sa_type=sa.BigInteger)  # Part of `requests`.
    aborted_tokens: int = Field(sa_type=sa.BigInteger)  # Their prompt and completion tokens.


class CursorRow(Table, table=True):
    """How much of a journal file has been applied."""

    __tablename__ = "journal_cursors"

    segment: str = Field(primary_key=True)
    applied_bytes: int = Field(sa_type=sa.BigInteger)


class HoldRow(Table, table=True):
    """What one appliance's running requests have reserved of a budget."""

    __tablename__ = "budget_holds"

    start_id: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)
    tokens: int = Field(sa_type=sa.BigInteger)


class UsageOut(Output):
    """The usage of one group. Of the fields that name a group, only `group_by`'s are present."""

    time: datetime | None = None
    key_id: str | None = None
    key_name: str | None = None
    tenant: str | None = None
    tenant_name: str | None = None  # Without `key_name`: the key's, where it is its own tenant.
    model: str | None = None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    aborted_requests: int
    aborted_tokens: int


class Spending(NamedTuple):
    """The prompt and completion tokens that one key has used in one period."""

    key_id: str
    period: Period
    start: int
    tokens: int


def current_spending(
    session: Session, now: float, key_ids: Any = None, periods: Iterable[Period] = Period
) -> Iterator[Spending]:
    """The keys' spending in each period that contains `now`. `key_ids` is a list or a subquery."""
    tokens = sa.func.sum(col(UsageRow.prompt_tokens) + col(UsageRow.completion_tokens))
    for period in periods:
        start = period.start(now)
        query = sa.select(col(UsageRow.key_id), tokens).filter_by(period=period.value, start=start)
        if key_ids is not None:
            query = query.where(col(UsageRow.key_id).in_(key_ids))
        for key_id, total in session.connection().execute(query.group_by(col(UsageRow.key_id))):
            yield Spending(key_id, period, start, int(total))
