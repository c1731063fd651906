"""The table and API model of budget alerts."""

from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Money, Output
from appliance.access.periods import Period

IDENTITY = "tenant", "budget", "period", "period_start", "limit", "threshold"


class AlertRow(Table, table=True):
    """A threshold that a tenant has reached. Its unique key lets only one appliance record that."""

    __tablename__ = "budget_alerts"
    __table_args__ = (sa.UniqueConstraint(*IDENTITY, name="uq_budget_alerts_identity"),)

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    tenant: str
    budget: str  # The tenant's field.
    period: str
    period_start: int = Field(sa_type=sa.BigInteger)
    limit: str  # A decimal, like the next.
    used: str
    threshold: float = Field(sa_type=sa.Double)
    created_at: float = Field(sa_type=sa.Double)
    delivery: str
    delivery_error: str | None = None
    attempts: int = 0
    next_attempt_at: float | None = Field(default=None, sa_type=sa.Double, index=True)


class AlertEvent(Output):
    """An alert, as its webhook has it. `limit` and `used` are tokens or money, as `budget` says."""

    id: str
    tenant: str
    budget: Literal["token_budget", "spend_limit"]
    period: Period
    period_start: datetime
    threshold: float
    limit: Money
    used: Money
    created_at: datetime


class AlertOut(AlertEvent):
    """An alert, and how its webhook has fared."""

    delivery: Literal["none", "pending", "delivered", "failed"]
    delivery_error: str | None
