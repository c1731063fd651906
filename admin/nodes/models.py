import time
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel
from sqlmodel import Field, Session, select

from admin.db import Table
from admin.fields import Output

ONLINE_SECONDS = 20
ApplianceState = Literal["starting", "ready", "paused", "asleep", "draining", "failed"]


class NodeRow(Table, table=True):
    __tablename__ = "nodes"

    id: str = Field(primary_key=True)
    version: str
    model: str
    state: str
    weight_version: str
    keys_revision: int
    started_at: float = Field(sa_type=sa.Double)
    seen_at: float = Field(sa_type=sa.Double)


def online_nodes(session: Session) -> Sequence[NodeRow]:
    return session.exec(select(NodeRow).where(NodeRow.seen_at > time.time() - ONLINE_SECONDS)).all()


class NodeOut(Output):
    id: str
    version: str
    model: str
    state: str
    weight_version: str
    keys_revision: int
    keys_current: bool = False
    online: bool = False
    started_at: datetime
    seen_at: datetime


class Process(BaseModel):
    role: str
    name: str
    pid: int
    restarts: int


class Phase(BaseModel):
    name: str
    seconds: float


class Status(BaseModel):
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
    processes: list[Process]
