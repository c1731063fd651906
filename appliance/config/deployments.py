"""The models that admin has the supervisor run beside the default one."""

from typing import Any

from msgspec import Struct

from appliance.config.admin import ImportConfig
from appliance.config.frontend import FrontendConfig
from appliance.config.telemetry import TelemetryConfig


class Deployment(Struct, frozen=True, kw_only=True):
    """A model with one source and one set of settings. A change of those makes another."""

    id: str
    name: str
    model_id: str  # It lasts through such changes.
    source: str  # A folder's absolute path, or a Hub id.
    revision: str | None = None
    commit: str | None = None  # What the revision was when the model was added.
    settings: dict[str, Any] = {}
    is_pinned: bool = False
    is_confined: bool = True  # To the import roots. A model of the config file is not.
    is_new: bool = False  # It must prove that it starts, even if others have to sleep for that.
    is_only_checked: bool = False

    @property
    def is_from_hub(self) -> bool:
        return not self.source.startswith("/")


class ModelConfigs(Struct, frozen=True):
    """What the frontends and admin need to serve a deployment, once its files have been read."""

    frontend: FrontendConfig
    imports: ImportConfig
    telemetry: TelemetryConfig
