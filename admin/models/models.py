"""The table and API models of served models."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pydantic
import sqlalchemy as sa
from pydantic import BaseModel
from sqlmodel import Field

from admin.db.database import Table
from admin.fields import AS_TEXT, Input, Name, Output, Source, Text
from admin.limits import NO_SIGN
from appliance.access.amounts import Prices
from appliance.config.deployments import Deployment
from appliance.protocol.supervisor_status import ModelKind

Names = Annotated[list[Name], pydantic.Field(max_length=64)]
Revision = Annotated[str, pydantic.Field(max_length=256, pattern=r"^\w[\w./-]*$")]
_Price = Annotated[Decimal, pydantic.Field(ge=0, le=10**9, decimal_places=6), NO_SIGN, AS_TEXT]


class ModelPrices(Input):
    """A model's prices, each for a million tokens. Without `cached_input`, that costs `input`."""

    input: _Price
    cached_input: _Price | None = None
    output: _Price

    def to_prices(self) -> Prices:
        cached_input = self.input if self.cached_input is None else self.cached_input
        return Prices(self.input, cached_input, self.output)


class ModelRow(Table, table=True):
    """An added model. A row named `default` has only that one's `pinned` and `prices`."""

    __tablename__ = "models"

    number: int | None = Field(default=None, primary_key=True)
    id: str = Field(unique=True)
    name: str = Field(unique=True)
    deployment: str  # It changes with the source, the revision or the settings.
    source: str
    revision: str | None = None
    commit: str | None = None  # Every appliance serves this one, wherever the revision has moved.
    settings: dict[str, Any] = Field(sa_type=sa.JSON)
    pinned: bool
    nodes: list[str] = Field(sa_type=sa.JSON)  # With none, all appliances serve it.
    prices: dict[str, str | None] | None = Field(default=None, sa_type=sa.JSON, nullable=True)
    is_confined: bool
    listed_as: str | None = None  # A hash of the config file's entry that was last applied.
    created_at: float = Field(sa_type=sa.Double)

    def is_for(self, node: str) -> bool:
        """Whether the appliance HOST:ADMIN_PORT serves it."""
        return not self.nodes or node in self.nodes or node.rpartition(":")[0] in self.nodes

    def to_deployment(self) -> Deployment:
        return Deployment(
            id=self.deployment,
            name=self.name,
            model_id=self.id,
            source=self.source,
            revision=self.revision,
            commit=self.commit,
            settings=self.settings,
            is_pinned=self.pinned,
            is_confined=self.is_confined,
        )


class ModelChange(Input):
    """The fields to change. `aliases`, `settings`, `nodes` and `prices` are replaced whole."""

    source: Source | None = None
    revision: Revision | None = None
    aliases: Names | None = None
    settings: dict[str, Any] | None = None
    pinned: bool | None = None
    prices: ModelPrices | None = None  # Null removes them.
    nodes: Annotated[list[Text], pydantic.Field(max_length=1024)] | None = None


class NewModel(ModelChange):
    """A model to add, from a Hub id or a folder under an import root."""

    name: Name
    source: Source


class FitOut(BaseModel):
    """What a model needs of each of its devices, in bytes."""

    weights: int  # Of one rank.
    needed: int  # The least with which it is awake.
    available: int  # The most that it can have, beside the pinned models.
    beside_others: int  # The most that it can have with no other model put to sleep.


class ModelOut(Output):
    """A model, and how it is on this appliance."""

    name: str
    source: str
    revision: str | None = None
    commit: str | None = None
    aliases: list[str] = []
    settings: dict[str, Any] = {}
    pinned: bool = False
    nodes: list[str] = []
    prices: ModelPrices | None = None
    is_default: bool = False
    is_stored: bool = True  # A new model is stored once it has started.
    kind: ModelKind | None = None
    # A model is `elsewhere` if `nodes` leaves this appliance out, and `checked` after a dry run.
    status: Literal["downloading", "starting", "ready", "asleep", "failed", "elsewhere", "checked"]
    error: str | None = None  # With another status than `failed`, it is that of the last change.
    is_changing: bool = False  # A new source or new settings are on their way.
    progress: float | None = None  # Of a download, from 0 to 1.
    download_bytes: int = 0
    memory_bytes: int = 0  # Of its devices together.
    host_bytes: int = 0  # None of an `asleep` model that has been unloaded.
    devices: list[int] = []  # One for each rank.
    fit: FitOut | None = None
    max_request_tokens: int | None = None
    weight_version: str | None = None
    weights_warning: str | None = None
    is_paused: bool = False  # Its running requests are frozen.
    running_requests: int = 0
    queued_requests: int = 0
    tokens_per_second: float = 0
    cache_hit_rate: float = 0
    kv_tokens_in_use: int = 0
    kv_tokens_cached: int = 0
    kv_tokens_total: int = 0
    created_at: datetime | None = None


class DeviceOut(BaseModel):
    """A GPU, or the CPU, and the bytes that each model holds of it."""

    index: int
    total_bytes: int  # What all models may have together.
    models: dict[str, int]
