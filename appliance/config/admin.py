"""The configuration of the admin process."""

from msgspec import Struct

from appliance.config.model import ModelInfo

ADMIN_KEY_NAME, API_KEY_NAME = "admin-api-key", "api-key"


class LocalKey(Struct, frozen=True):
    """A key from a flag or from the data folder. It opens only the appliances that have it."""

    name: str
    scope: str
    digest: str | None = None  # Either this,
    file: str | None = None  # or this, which a rotation or a restore may rewrite.


class ImportConfig(Struct, frozen=True):
    """What adapters and checkpoints are checked against, and where they may come from."""

    model: ModelInfo
    model_path: str
    base_names: list[str]  # What requests call the base model.
    roots: list[str]
    at_start: list[tuple[str, str, bool]]  # Name, source, pinned.
    max_rank: int  # 0 if the engine has no room for adapters.
    max_bytes: int
    max_versions: int


class AdminConfig(Struct, frozen=True):
    node: str
    started_at: float
    database_url: str
    local_keys: list[LocalKey]
    served_name: str
    home: str  # Like `node`, but the same from one start to the next whatever the port.
    update_seconds: float
    watchdog_seconds: float
    max_profiles: int
    response_seconds: float
    tenant_file_bytes: int
    imports: ImportConfig
    is_in_fleet: bool = False  # It has a --shared-dir.
    frontends: int = 1
    data_url: str = ""  # From this machine.
    public_url: str | None = None
    grafana_url: str | None = None
    route: str = ""  # The one to try first with this model.
