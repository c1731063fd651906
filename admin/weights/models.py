"""The tables and API models of weight versions."""

from datetime import datetime
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import Input, Output, Source, Text
from appliance.protocol.weights import RunningPolicy
from appliance.web.fields import PerTensor


class VersionRow(Table, table=True):
    """A weight version. `origin` names the startup weights that it descends from."""

    __tablename__ = "weight_versions"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    label: str
    origin: str = Field(index=True)
    source: str
    checksum: str | None
    recipe: list[list[str]] | None = Field(sa_type=sa.JSON, nullable=True)
    created_at: float = Field(sa_type=sa.Double)


class ChoiceRow(Table, table=True):
    """The version that a fleet's appliances with one origin are to serve."""

    __tablename__ = "weight_choices"

    origin: str = Field(primary_key=True)
    # The version itself, and not its id, since the history is pruned and restored.
    version: dict[str, Any] = Field(sa_type=sa.JSON)
    is_new: bool  # It was chosen by being made, and not by a later activation.
    chosen_at: float = Field(sa_type=sa.Double)  # By the database's clock. The later one stands.


class Activation(Input):
    """What running requests do when a version is activated."""

    model: Text | None = None
    running_requests: RunningPolicy = "wait"


class NewVersion(Input):
    """A new version: from `model_path`, or from a `group` with `names`, `dtypes` and `shapes`."""

    model: Text | None = None  # By default, the default model.
    # Null is the data port's default: "wait", unless generation is paused or memory is released.
    running_requests: RunningPolicy | None = "wait"
    version: Text | None = None  # By default, one is made from the checksum.
    model_path: Source | None = None
    group: Text | None = None
    names: PerTensor[str] = []
    dtypes: PerTensor[str] = []
    shapes: PerTensor[list[Annotated[int, pydantic.Field(gt=-(2**63), lt=2**63)]]] = []
    load_format: Literal["flattened_bucket"] | None = None
    reuse_label: bool = False
    keep_pause: bool = False


class WeightsOut(Output):
    """A weight version. It is `restorable` if its files can still be read."""

    id: str | None = None
    version: str | None
    status: Literal["stored", "staged", "loading", "failed"] = "stored"
    error: str | None = None
    active: bool = False
    restorable: bool = False
    checksum: str | None = None
    source: str | None = None
    created_at: datetime | None = None
