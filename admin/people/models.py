"""The table and API models of people."""

from datetime import datetime
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Output


class Identity(NamedTuple):
    """What the provider says of someone who is signing in."""

    subject: str
    name: str
    groups: list[str]


class PersonRow(Table, table=True):
    """Someone who has signed in, as the provider last described them."""

    __tablename__ = "people"
    __table_args__ = (sa.UniqueConstraint("issuer", "subject"),)

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    issuer: str
    subject: str
    name: str
    groups: list[str] = Field(sa_type=sa.JSON)
    # Their role in each of their tenants, which is kept current while they have a key or session.
    memberships: dict[str, str] = Field(default={}, sa_type=sa.JSON)
    signed_in_at: float = Field(sa_type=sa.Double)
    keys_lapse_at: float = Field(sa_type=sa.Double)  # Unless they sign in again.


class PersonOut(Output):
    """A person, with the number of their own keys that have not been revoked."""

    id: str
    name: str
    signed_in_at: datetime
    num_keys: int = 0
