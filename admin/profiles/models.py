"""The table and API models of profiling sessions."""

from datetime import datetime
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from pydantic import BaseModel, BeforeValidator
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Text
from appliance.protocol.supervisor_status import DEFAULT_MODEL

Stage = Literal["prompt", "decode"]
_Activity = Annotated[
    Literal["CPU", "GPU", "MEM"], BeforeValidator(lambda v: v.upper() if isinstance(v, str) else v)
]


class ProfileRow(Table, table=True):
    """A profiling session. Its traces are in the data folder of its `node`."""

    __tablename__ = "profiles"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    node: str
    model: str = Field(sa_column_kwargs={"server_default": DEFAULT_MODEL})
    engine: str  # The address of the engine that records it, which no other ever has.
    status: str = Field(index=True)
    num_steps: int | None
    duration_seconds: float | None = Field(sa_type=sa.Double)
    activities: list[str] = Field(sa_type=sa.JSON)
    by_stage: bool
    summary: dict[str, Any] | None = Field(default=None, sa_type=sa.JSON, nullable=True)
    error: str | None = None
    created_at: float = Field(sa_type=sa.Double)
    ended_at: float | None = Field(default=None, sa_type=sa.Double)


class NewProfile(Input):
    """A new session. With neither `num_steps` nor `duration_seconds`, it runs until stopped."""

    model: Text | None = None  # By default, the default model.
    num_steps: Annotated[int, pydantic.Field(ge=1, le=100_000)] | None = None
    duration_seconds: Annotated[float, pydantic.Field(gt=0, le=3600)] | None = None
    activities: Annotated[list[_Activity], pydantic.Field(min_length=1, max_length=3)] = [
        "CPU",
        "GPU",
    ]
    by_stage: bool = False
    start_step: Annotated[int, pydantic.Field(ge=0, le=2**31)] = 0  # Steps to let pass first.
    with_stack: bool = False
    record_shapes: bool = False


class Kernel(BaseModel):
    """The time spent in one kernel; or on a CPU, in one operator."""

    name: str
    calls: int
    total_ms: float
    share: float  # Of the device's busy time.


class Summary(BaseModel):
    """The time of some steps, and the kernels that took most of it."""

    steps: int
    wall_ms: float
    idle_share: float
    top_kernels: list[Kernel]


class SessionSummary(Summary):
    """The summary of a whole session, and of each stage if it was recorded by stage."""

    stages: dict[str, Summary] | None = None


class ProfileOut(Output):
    """A profiling session, with its summary once it is done."""

    id: str
    node: str
    model: str
    status: Literal["running", "done", "failed"]
    num_steps: int | None
    duration_seconds: float | None
    activities: list[str]
    by_stage: bool
    summary: SessionSummary | None
    error: str | None
    created_at: datetime
    ended_at: datetime | None
