"""The table of people."""

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table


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
    signed_in_at: float = Field(sa_type=sa.Double)
    keys_lapse_at: float = Field(sa_type=sa.Double)  # Unless they sign in again.
