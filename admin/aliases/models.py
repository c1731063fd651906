"""The table and API models of aliases."""

from datetime import datetime

import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Source


class AliasRow(Table, table=True):
    """A name that stands for a model."""

    __tablename__ = "aliases"

    number: int | None = Field(default=None, primary_key=True)
    alias: str = Field(unique=True)
    model: str  # The default model is stored as `default`, since a restart may rename it.
    created_at: float = Field(sa_type=sa.Double)
    updated_at: float = Field(sa_type=sa.Double)


class AliasTarget(Input):
    """The model that an alias is to stand for: a base model, or an adapter."""

    model: Source


class AliasOut(Output):
    """An alias, and the model that it stands for."""

    alias: str
    model: str
    created_at: datetime
    updated_at: datetime
