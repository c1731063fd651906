"""The tables and API models of keys."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from pydantic import AfterValidator, BeforeValidator
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Text, Time
from appliance.access.keys import Scope


class KeyRow(Table, table=True):
    """An API key. Only the hashes of its secrets are stored."""

    __tablename__ = "keys"

    id: str = Field(primary_key=True)
    number: int = Field(unique=True)
    revision: int = Field(index=True)  # Of its last change.
    name: str = Field(index=True)
    tenant: str
    scopes: list[str] = Field(sa_type=sa.JSON)
    is_admin: bool = Field(default=False, index=True)
    models: list[str] | None = Field(default=None, sa_type=sa.JSON, nullable=True)
    prefix: str
    digest: str = Field(unique=True)
    # The digests of the secrets before a rotation, each with the end of its grace period.
    earlier: dict[str, float] = Field(default={}, sa_type=sa.JSON)
    local: bool = False  # From a flag or a key file, and valid only where that still names it.
    requests_per_minute: int | None = Field(default=None, sa_type=sa.BigInteger)
    tokens_per_minute: int | None = Field(default=None, sa_type=sa.BigInteger)
    max_concurrent: int | None = Field(default=None, sa_type=sa.BigInteger)
    token_budget: int | None = Field(default=None, sa_type=sa.BigInteger)
    budget_period: str | None = None
    weight: float = Field(default=1.0, sa_type=sa.Double)
    created_at: float = Field(sa_type=sa.Double)
    expires_at: float | None = Field(default=None, sa_type=sa.Double)
    last_used_at: float | None = Field(default=None, sa_type=sa.Double)
    counted_at: float | None = Field(default=None, sa_type=sa.Double)  # When usage was last added.
    revoked_at: float | None = Field(default=None, sa_type=sa.Double)  # Usage still names it.


class RevisionRow(Table, table=True):
    """The one row that counts changes to keys and adapters.

    Its lock orders those changes, and appliances poll it to learn of them.
    """

    __tablename__ = "key_revision"

    id: int = Field(primary_key=True, sa_column_kwargs={"autoincrement": False})
    revision: int
    epoch: str
    fleet_id: str | None = None  # Also in a file of the shared folder.


def _in_future(time: datetime) -> datetime:
    if time <= datetime.now(UTC):
        raise ValueError("it is in the past")
    return time


def _normalize_period(name: Any) -> Any:
    spellings = {"hourly": "hour", "daily": "day", "weekly": "week", "monthly": "month"}
    return spellings.get(name, name) if isinstance(name, str) else name


_Limit = Annotated[int, pydantic.Field(ge=1, le=2**53, strict=True)]
_Scopes = Annotated[list[Scope], pydantic.Field(min_length=1, max_length=16, fail_fast=True)]
_Weight = Annotated[float, pydantic.Field(ge=0.001, le=1000)]
BudgetPeriod = Literal["minute", "hour", "day", "week", "month"]


class KeyChange(Input):
    """A change to a key. Only the fields that are sent change, and null lifts a limit."""

    name: Text = ""
    scopes: _Scopes = [Scope.INFERENCE]
    tenant: Text | None = None
    models: Annotated[list[Text], pydantic.Field(max_length=4096, fail_fast=True)] | None = None
    expires_at: Annotated[Time, AfterValidator(_in_future)] | None = None
    requests_per_minute: _Limit | None = None
    tokens_per_minute: _Limit | None = None
    max_concurrent: _Limit | None = None
    token_budget: Annotated[int, pydantic.Field(ge=0, le=2**53, strict=True)] | None = None
    budget_period: Annotated[BudgetPeriod, BeforeValidator(_normalize_period)] | None = None
    weight: _Weight = 1.0


class NewKey(KeyChange):
    """A new key. Without a `tenant`, it gets a private one."""

    name: Text


class Rotation(Input):
    """A rotation. The old secret works for `grace_seconds` more."""

    grace_seconds: Annotated[float, pydantic.Field(ge=0, le=366 * 86400)] = 0


class KeyOut(Output):
    """A key, without its secret."""

    id: str
    name: str
    prefix: str
    scopes: list[Scope]
    tenant: str
    models: list[str] | None
    requests_per_minute: int | None
    tokens_per_minute: int | None
    max_concurrent: int | None
    token_budget: int | None
    budget_period: BudgetPeriod | None
    budget_used: int = 0
    weight: float
    created_at: datetime
    expires_at: datetime | None
    last_used_at: datetime | None


class KeyWithSecret(KeyOut):
    """A key with its secret, which is shown only this once."""

    secret: str
