"""The table and API models of weight update groups."""

from datetime import datetime
from typing import Annotated, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Name, Output
from appliance.protocol.weights import Backend


class GroupRow(Table, table=True):
    """A group that an appliance has joined, or has tried to."""

    __tablename__ = "weight_groups"
    __table_args__ = (sa.UniqueConstraint("node", "name"),)

    number: int | None = Field(default=None, primary_key=True)
    node: str
    name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    timeout_seconds: float = Field(sa_type=sa.Double)
    created_at: float = Field(sa_type=sa.Double)


class NewGroup(Input):
    """The rendezvous of a trainer's process group, and this appliance's first rank in it."""

    name: Name
    master_address: Annotated[
        str, pydantic.Field(max_length=255, pattern=r"^[A-Za-z0-9_.:%\[\]-]+$")
    ]
    master_port: Annotated[int, pydantic.Field(ge=1, le=65535)]
    rank_offset: Annotated[int, pydantic.Field(ge=1, lt=2**16)] = 1
    world_size: Annotated[int, pydantic.Field(ge=2, le=2**16)] = 2
    backend: Backend | None = None  # By default, the one for the engine's device.
    timeout_seconds: Annotated[float, pydantic.Field(gt=0, le=3000)] | None = None


class GroupOut(Output):
    """A weight update group. It is `lost` once the engine has restarted."""

    name: str
    master_address: str
    master_port: int
    rank_offset: int
    world_size: int
    backend: str
    timeout_seconds: float
    status: Literal["joining", "ready", "failed", "lost"] = "joining"
    error: str | None = None
    created_at: datetime
