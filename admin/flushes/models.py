"""The table and API models of cache flushes."""

from datetime import datetime
from typing import Annotated

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Text
from appliance.protocol.commands import CacheTier


class FlushRow(Table, table=True):
    """The record of a flush."""

    __tablename__ = "cache_flushes"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    node: str
    model: str | None = None  # With none, it was of all.
    tenant: str | None
    adapter: str | None
    tiers: list[str] | None = Field(sa_type=sa.JSON, nullable=True)
    tokens_freed: int = Field(sa_type=sa.BigInteger)
    created_at: float = Field(sa_type=sa.Double)


class NewFlush(Input):
    """What to flush: with no field, everything. A private tenant goes by its key's name or id."""

    model: Text | None = None
    tenant: Text | None = None
    adapter: Text | None = None
    tiers: Annotated[list[CacheTier], pydantic.Field(min_length=1, max_length=8)] | None = None


class FlushOut(Output):
    """A flush that was carried out."""

    id: str
    node: str
    model: str | None
    tenant: str | None
    tenant_name: str | None = None  # The key's, where the tenant is a key's own.
    adapter: str | None
    tiers: list[str] | None
    tokens_freed: int
    created_at: datetime
