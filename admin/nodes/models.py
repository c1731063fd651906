"""The table of appliances that share a database, and the API models of their status."""

from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel
from sqlmodel import Field, Session, col, select

from admin.db.database import Table, database_time
from admin.fields import Output

ONLINE_SECONDS = 20
SERVING = "ready", "paused"
ApplianceState = Literal["starting", "ready", "paused", "asleep", "draining", "failed"]


class NodeRow(Table, table=True):
    """The heartbeat of one appliance. The nullable columns are null in an older release's row."""

    __tablename__ = "nodes"

    id: str = Field(primary_key=True)
    version: str
    model: str
    state: str
    weight_version: str
    keys_revision: int
    started_at: float = Field(sa_type=sa.Double)
    seen_at: float = Field(sa_type=sa.Double)  # By the database's clock.
    start_id: str | None = None
    in_fleet: bool | None = None
    clock_offset: float | None = Field(default=None, sa_type=sa.Double)
    adapters_revision: int | None = None
    adapters_error: str | None = None
    # Copies that no row named at that revision, and that its requests may still read.
    adapters_held: list[str] | None = Field(default=None, sa_type=sa.JSON, nullable=True)
    weights_origin: str | None = None
    weights_id: str | None = None  # Of its version, or of the fleet's if that is as good.
    weights_error: str | None = None


def seen_within(session: Session, seconds: float = ONLINE_SECONDS) -> sa.ColumnElement[bool]:
    """The SQL condition that an appliance's last heartbeat is at most that old."""
    return col(NodeRow.seen_at) > database_time(session) - seconds


def online_nodes(session: Session) -> Sequence[NodeRow]:
    return session.exec(select(NodeRow).where(seen_within(session))).all()


class NodeOut(Output):
    """An appliance on this database, and whether it has applied the latest changes."""

    id: str
    version: str
    model: str
    state: str
    online: bool
    in_fleet: bool
    keys_revision: int
    keys_current: bool
    adapters_revision: int | None
    adapters_current: bool
    adapters_error: str | None
    weight_version: str
    desired_weight_version: str | None
    weights_current: bool
    weights_error: str | None
    clock_offset: float | None  # Seconds by which its clock is ahead of the database's.
    started_at: datetime
    seen_at: datetime


class Process(BaseModel):
    """A child process of the supervisor."""

    role: str
    name: str
    model: str | None  # Of an engine or a reader.
    pid: int
    restarts: int


class Phase(BaseModel):
    """A phase of the last startup, and how long it took."""

    name: str
    seconds: float


class Memory(BaseModel):
    """The bytes in use on the first replica's first device.

    `state` is a hybrid model's recurrent states. `gpu_used` and `gpu_total` count other programs
    too.
    """

    weights: int
    kv: int
    state: int
    adapters: int
    graphs: int
    gpu_used: int | None
    gpu_total: int | None


class Status(BaseModel):
    """The state and load of this appliance."""

    state: ApplianceState
    node: str
    version: str
    model: str
    weight_version: str
    weights_warning: str | None
    database: Literal["up", "down"]
    phases: list[Phase]
    running_requests: int
    queued_requests: int
    kv_tokens_in_use: int
    kv_tokens_cached: int
    kv_tokens_total: int
    tokens_per_second: float
    cache_hit_rate: float
    device: str | None
    dtype: str | None
    memory: Memory | None = None
    processes: list[Process]
    route: str
    data_port: int | None
    public_url: str | None
    grafana_url: str | None
