"""The limits that keys and tenants both have: their columns, and their fields in the API."""

from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from pydantic import AfterValidator, BeforeValidator
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Text
from appliance.access.periods import Period

RATE_LIMITS = "requests_per_minute", "tokens_per_minute", "max_concurrent"


class LimitedRow(Table):
    """The base of the tables of keys and of tenants."""

    id: str = Field(primary_key=True)
    number: int = Field(unique=True)  # Its row in the quota table, unique over both tables.
    revision: int = Field(index=True)  # Of its last change.
    models: list[str] | None = Field(default=None, sa_type=sa.JSON, nullable=True)
    requests_per_minute: int | None = Field(default=None, sa_type=sa.BigInteger)
    tokens_per_minute: int | None = Field(default=None, sa_type=sa.BigInteger)
    max_concurrent: int | None = Field(default=None, sa_type=sa.BigInteger)
    token_budget: int | None = Field(default=None, sa_type=sa.BigInteger)
    budget_period: str | None = None
    created_at: float = Field(sa_type=sa.Double)

    @property
    def period(self) -> Period:
        return Period(self.budget_period or Period.LIFE)

    def account_fields(self) -> dict[str, Any]:
        """The fields of its published `Account`."""
        fields = {
            name: getattr(self, name) for name in ("id", "number", "token_budget", *RATE_LIMITS)
        }
        models = None if self.models is None else frozenset(self.models)
        return fields | {"models": models, "budget_period": self.period}


def _normalize_period(name: Any) -> Any:
    spellings = {"hourly": "hour", "daily": "day", "weekly": "week", "monthly": "month"}
    return spellings.get(name, name) if isinstance(name, str) else name


_Limit = Annotated[int, pydantic.Field(ge=1, le=2**53, strict=True)]
Weight = Annotated[float, pydantic.Field(ge=0.001, le=1000)]
BudgetPeriod = Literal["minute", "hour", "day", "week", "month"]
NO_SIGN = AfterValidator(lambda money: money.copy_abs())  # -0 is not below 0.
SpendLimit = Annotated[Decimal, pydantic.Field(ge=0, le=10**12, decimal_places=12), NO_SIGN]


class LimitsChange(Input):
    """Limits to change. Null lifts one."""

    models: Annotated[list[Text], pydantic.Field(max_length=4096, fail_fast=True)] | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    max_concurrent: _Limit | None = None
    token_budget: Annotated[int, pydantic.Field(ge=0, le=2**53, strict=True)] | None = None
    budget_period: Annotated[BudgetPeriod, BeforeValidator(_normalize_period)] | None = None


class LimitsOut(Output):
    """Limits, and the tokens that were used in the budget's current period."""

    models: list[str] | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None
    token_budget: int | None
    budget_period: BudgetPeriod | None
    budget_used: int = 0
    is_refusing: bool = False  # The budget is spent, or has too little left for the last request.
