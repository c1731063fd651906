"""The tables and API models of LoRA adapters."""

from datetime import datetime
from typing import Annotated, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Name, Output, Source, Text
from appliance.protocol.supervisor_status import DEFAULT_MODEL


class AdapterRow(Table, table=True):
    """A named adapter."""

    __tablename__ = "adapters"

    number: int | None = Field(default=None, primary_key=True)
    name: str = Field(unique=True)
    model: str = Field(default=DEFAULT_MODEL, sa_column_kwargs={"server_default": DEFAULT_MODEL})
    version: int  # The one that is served.
    pinned: bool
    created_at: float = Field(sa_type=sa.Double)


class AdapterVersionRow(Table, table=True):
    """One version of an adapter, whose content is in the adapter store under `digest`."""

    __tablename__ = "adapter_versions"

    name: str = Field(primary_key=True)
    version: int = Field(primary_key=True)
    digest: str
    source: str
    rank: int
    size: int = Field(sa_type=sa.BigInteger)  # Elements on the device.
    base: str  # A hash of the shapes of the model that it was checked against.
    created_at: float = Field(sa_type=sa.Double)


class AdapterChange(Input):
    """A change to an adapter. With a source or an upload, it makes a new version."""

    name: Name | None = None
    source: Source | None = None
    pinned: bool | None = None


class NewAdapter(AdapterChange):
    """A new adapter, from a source or an upload. With no `model`, it is the default model's."""

    name: Name
    model: Text | None = None


class Rollback(Input):
    """The version to serve again. By default, the one before the current one."""

    version: Annotated[int, pydantic.Field(ge=1, lt=2**31)] | None = None


class VersionOut(Output):
    """One stored version of an adapter."""

    version: int
    digest: str
    source: str
    rank: int
    created_at: datetime


class AdapterOut(Output):
    """An adapter, with the fields of the version that is served."""

    name: str
    model: str | None = None  # Its base.
    status: Literal["ready", "loading", "failed", "unavailable"]
    error: str | None = None  # Why it is unavailable, or why its last import failed.
    bytes_received: int | None = None  # While it is loading.
    pinned: bool = False
    source: str | None = None
    digest: str | None = None
    version: int | None = None
    rank: int | None = None
    residency: Literal["device", "host", "disk"] | None = None
    created_at: datetime | None = None
    versions: list[VersionOut] = []
