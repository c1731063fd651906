"""The configuration of the admin process."""

from typing import Any, NamedTuple

from msgspec import Struct

from appliance.config.model import ModelInfo

ADMIN_KEY_NAME = "admin-api-key"
API_KEY_NAME = "api-key"


class LocalKey(Struct, frozen=True):
    """A key from a flag or from the data folder. It works only on servers started with it.

    Exactly one of `digest` and `file` is set.
    """

    name: str
    scope: str
    digest: str | None = None
    file: str | None = None  # A rotation or a restore may rewrite it.


class StartupAdapter(NamedTuple):
    """An adapter that `--lora-paths` registers at startup."""

    name: str
    source: str
    pinned: bool


class ImportConfig(Struct, frozen=True):
    """What adapters and checkpoints are checked against, and where they may come from."""

    model: ModelInfo
    model_path: str
    base_names: list[str]  # The names by which requests select the base model.
    roots: list[str]  # The folders in which API calls may name files.
    startup_adapters: list[StartupAdapter]
    max_rank: int  # 0 if the engine has no memory for adapters.
    max_bytes: int  # Of one adapter.
    max_versions: int  # Kept of each adapter.


class OidcConfig(Struct, frozen=True, kw_only=True):
    """Sign-in through an OpenID Connect provider."""

    issuer: str  # With no slash at its end.
    client_id: str
    client_secret: str | None
    admin_group: str | None
    groups_claim: str
    scopes: list[str]  # With none, they are chosen from what the provider offers.
    session_seconds: float
    key_seconds: float  # How long a person's own keys outlast their last sign-in.


class AdminConfig(Struct, frozen=True, kw_only=True):
    """The settings that the admin process needs."""

    node: str  # HOST:ADMIN_PORT, which names this appliance in a fleet.
    started_at: float
    database_url: str
    local_keys: list[LocalKey]
    served_name: str
    stable_node: str  # HOST:DATA_DIR, which unlike `node` survives a restart on another port.
    update_seconds: float  # The timeout of a weight update.
    watchdog_seconds: float
    max_profiles: int
    response_seconds: float  # How long a stored response is kept.
    tenant_file_bytes: int  # The limit on one tenant's files.
    imports: ImportConfig
    listed_models: list[dict[str, Any]] = []  # Of the config file.
    is_in_fleet: bool = False  # Whether --shared-dir is set.
    num_frontends: int = 1
    data_url: str = ""  # As reached from this machine.
    public_url: str | None = None
    console_url: str | None = None
    oidc: OidcConfig | None = None
    grafana_url: str | None = None
    currency: str = "USD"
    example_route: str = ""  # The route to try first with this model.
