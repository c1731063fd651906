"""The tables of the usage ledger and of budgets, and the API model of usage reports."""

from collections.abc import Mapping
from datetime import datetime
from decimal import Decimal
from types import MappingProxyType

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Money, Output, Page
from appliance.access.periods import Period

COUNTS = (
    "requests",
    "prompt_tokens",
    "cached_tokens",
    "completion_tokens",
    "aborted_requests",
    "aborted_tokens",
)
SUMS = *COUNTS, "cost_micros", "cost_picos"
# Rows of these periods are deleted after so many seconds; the longer ones hold their sums.
KEPT_FOR: Mapping[Period, int] = MappingProxyType(
    {Period.MINUTE: 2 * 86400, Period.HOUR: 92 * 86400}
)


def all_keys(period: Period) -> str:
    """The `period` of the rows that sum all keys, and whose key and tenant are empty."""
    return f"{period}/all"


def per_tenant(period: Period) -> str:
    """The `period` of the rows that sum each tenant's keys, and whose key is empty."""
    return f"{period}/tenant"


def split_cost(cost: Decimal) -> tuple[int, int]:
    """A cost as `cost_micros` and `cost_picos`."""
    return divmod(int(cost.scaleb(12)), 10**6)


def join_cost(micros: int, picos: int) -> Decimal:
    return Decimal(micros * 10**6 + picos).scaleb(-12)


class _Sums(Table):
    """The columns that the ledger's tables add up."""

    requests: int = Field(sa_type=sa.BigInteger)
    prompt_tokens: int = Field(sa_type=sa.BigInteger)
    cached_tokens: int = Field(sa_type=sa.BigInteger)  # Part of `prompt_tokens`.
    completion_tokens: int = Field(sa_type=sa.BigInteger)
    aborted_requests: int = Field(sa_type=sa.BigInteger)  # Part of `requests`.
    aborted_tokens: int = Field(sa_type=sa.BigInteger)  # Their prompt and completion tokens.
    # SQLite has no decimals, and one integer would overflow at 9 million. Each is summed alone.
    cost_micros: int = Field(default=0, sa_type=sa.BigInteger)
    cost_picos: int = Field(default=0, sa_type=sa.BigInteger)


class UsageRow(_Sums, table=True):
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


class UserUsageRow(_Sums, table=True):
    """Like a `UsageRow`, for the requests that name one end user."""

    __tablename__ = "usage_by_user"
    __table_args__ = ({"sqlite_with_rowid": False},)

    period: str = Field(primary_key=True)
    start: int = Field(primary_key=True, sa_type=sa.BigInteger)
    tenant: str = Field(primary_key=True)
    user: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)
    model: str = Field(primary_key=True)


class CursorRow(Table, table=True):
    """How much of a journal file has been applied."""

    __tablename__ = "journal_cursors"

    segment: str = Field(primary_key=True)
    applied_bytes: int = Field(sa_type=sa.BigInteger)


class HoldRow(Table, table=True):
    """What one appliance's running requests have reserved of a budget."""

    __tablename__ = "budget_holds"

    start_id: str = Field(primary_key=True)
    key_id: str = Field(primary_key=True)  # Or a tenant's id.
    tokens: int = Field(sa_type=sa.BigInteger)
    cost: str = "0"


class UsageOut(Output):
    """The usage of one group. Of the fields that name a group, only `group_by`'s are present."""

    time: datetime | None = None
    key_id: str | None = None
    key_name: str | None = None
    tenant: str | None = None
    tenant_name: str | None = None  # The key's name, where it is its own tenant.
    model: str | None = None
    user: str | None = None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    aborted_requests: int
    aborted_tokens: int
    cost: Money


class StatementOut(Page[UsageOut]):
    """A month's usage by tenant, key and model, with the total of all its pages."""

    month: str
    currency: str
    total: UsageOut
