"""The tables and API models of keys."""

from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pydantic
import sqlalchemy as sa
from pydantic import AfterValidator
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Money, Text, Time
from admin.limits import LimitedRow, LimitsChange, LimitsOut, Weight
from appliance.access.keys import Scope


class KeyRow(LimitedRow, table=True):
    """An API key. Only the hashes of its secrets are stored."""

    __tablename__ = "keys"

    name: str = Field(index=True)
    tenant: str = Field(index=True)
    scopes: list[str] = Field(sa_type=sa.JSON)
    is_admin: bool = Field(default=False, index=True)
    prefix: str
    digest: str = Field(unique=True)
    # The digests of the secrets before a rotation, each with the end of its grace period.
    earlier: dict[str, float] = Field(default={}, sa_type=sa.JSON)
    local: bool = False  # From a flag or a key file, and valid only where that still names it.
    weight: float = Field(default=1.0, sa_type=sa.Double)
    owner: str | None = Field(default=None, index=True)  # The id of the person whose own it is.
    is_session: bool = False  # Its secrets are in the owner's cookies. No list of keys shows it.
    # When a person's own key expires, unless they sign in again.
    lapses_at: float | None = Field(default=None, sa_type=sa.Double)
    expires_at: float | None = Field(default=None, sa_type=sa.Double)
    last_used_at: float | None = Field(default=None, sa_type=sa.Double)
    counted_at: float | None = Field(default=None, sa_type=sa.Double)  # When usage was last added.
    revoked_at: float | None = Field(default=None, sa_type=sa.Double)  # Usage still names it.

    @property
    def valid_until(self) -> float | None:
        return min(filter(None, (self.expires_at, self.lapses_at)), default=None)


class RevisionRow(Table, table=True):
    """The one row that counts changes to keys, tenants and adapters.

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


def _assignable(scopes: list[Scope]) -> list[Scope]:
    if Scope.MEMBER in scopes:
        raise ValueError("`member` is for people who sign in, and no key can have it")
    return scopes


_Scopes = Annotated[
    list[Scope],
    pydantic.Field(min_length=1, max_length=16, fail_fast=True),
    AfterValidator(_assignable),
]


class KeyChange(LimitsChange):
    """A change to a key. Only the fields that are sent change, and null lifts a limit."""

    name: Text = ""
    scopes: _Scopes = [Scope.INFERENCE]
    tenant: Text | None = None
    expires_at: Annotated[Time, AfterValidator(_in_future)] | None = None
    weight: Weight = 1.0


class NewKey(KeyChange):
    """A new key. Without a `tenant`, it gets a private one."""

    name: Text


class Rotation(Input):
    """A rotation. The old secret works for `grace_seconds` more."""

    grace_seconds: Annotated[float, pydantic.Field(ge=0, le=366 * 86400)] = 0


class KeyOut(LimitsOut):
    """A key, without its secret."""

    id: str
    name: str
    prefix: str
    scopes: list[Scope]
    tenant: str
    spent: Money = Decimal(0)  # In the budget's current period.
    weight: float
    owner: str | None
    owner_name: str | None = None
    created_at: datetime
    expires_at: datetime | None
    lapses_at: datetime | None
    grace_ends_at: datetime | None = None  # An earlier secret works until then.
    last_used_at: datetime | None


class KeyWithSecret(KeyOut):
    """A key with its secret, which is shown only this once."""

    secret: str
