from typing import Literal

import sqlalchemy as sa
from sqlmodel import Field

from admin.db import Table
from admin.fields import Input

Status = Literal["queued", "in_progress", "completed", "incomplete", "failed", "cancelled"]


class ResponseRow(Table, table=True):
    __tablename__ = "responses"

    id: str = Field(primary_key=True)
    tenant: str
    status: str
    response: str  # As JSON,
    items: str  # and likewise all of its input, that of earlier responses included.
    updated_at: float = Field(sa_type=sa.Double)
    expires_at: float = Field(sa_type=sa.Double, index=True)


class Saved(Input):
    status: Status
    response: str
    items: str | None = None  # Only the first time.
