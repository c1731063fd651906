"""The table and API models of tenants."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated

import httpx
import pydantic
import sqlalchemy as sa
from pydantic import AfterValidator, HttpUrl
from sqlmodel import Field, col

from admin.fields import AS_TEXT, Money, Name, Text
from admin.limits import LimitedRow, LimitsChange, LimitsOut, SpendLimit, Weight
from appliance.access.accounts import Account, Spent

_DEFAULT_ALERTS = 0.8, 1.0


class TenantRow(LimitedRow, table=True):
    """A tenant that has a name. A key's private tenant has no row, unless an admin makes one."""

    __tablename__ = "tenants"

    name: str = Field(unique=True)  # What keys, usage and stored things call it.
    spend_limit: str | None = None  # A decimal.
    weight: float | None = Field(default=None, sa_type=sa.Double)  # With none, each key's holds.
    alert_at: list[float] = Field(default=list(_DEFAULT_ALERTS), sa_type=sa.JSON)
    webhook_url: str | None = None
    webhook_secret: str | None = None
    lead_groups: list[str] = Field(default=[], sa_type=sa.JSON)
    member_groups: list[str] = Field(default=[], sa_type=sa.JSON)

    def to_account(self, spent: Spent, epoch: str) -> Account:
        spend_limit = None if self.spend_limit is None else Decimal(self.spend_limit)
        return Account(
            **self.account_fields(),
            name=self.name,
            spend_limit=spend_limit,
            spent=spent,
            epoch=epoch,
        )


HAS_BUDGET = sa.or_(
    col(TenantRow.token_budget).is_not(None), col(TenantRow.spend_limit).is_not(None)
)


def _sorted_once(shares: list[float]) -> list[float]:
    return sorted(set(shares))


def _sendable(url: HttpUrl) -> HttpUrl:
    httpx.Request("POST", str(url))  # It raises `ValueError` for a host that it cannot encode.
    return url


_Shares = Annotated[
    list[Annotated[float, pydantic.Field(gt=0, le=1)]],
    pydantic.Field(max_length=10),
    AfterValidator(_sorted_once),
]
_Groups = Annotated[list[Text], pydantic.Field(max_length=64)]


class TenantChange(LimitsChange):
    """A change to a tenant. Only the fields that are sent change, and null lifts a limit."""

    spend_limit: Annotated[SpendLimit, AS_TEXT] | None = None
    weight: Weight | None = None
    alert_at: _Shares = list(_DEFAULT_ALERTS)
    webhook_url: Annotated[HttpUrl, AfterValidator(_sendable)] | None = None
    lead_groups: _Groups = []
    member_groups: _Groups = []


class NewTenant(TenantChange):
    """A new tenant."""

    name: Name


class TenantLimits(LimitsOut):
    """A tenant's limits, and what its keys have used of them together."""

    name: str
    spend_limit: Money | None
    spent: Money = Decimal(0)  # In the budget's current period.
    weight: float | None


class TenantOut(TenantLimits):
    """A tenant. Only an admin sees its `webhook_url`."""

    id: str
    num_keys: int = 0
    alert_at: list[float]
    webhook_url: str | None
    lead_groups: list[str]
    member_groups: list[str]
    created_at: datetime


class TenantWithSecret(TenantOut):
    """A tenant, with the secret of a webhook that the call has set. It is shown only this once."""

    webhook_secret: str | None = None
