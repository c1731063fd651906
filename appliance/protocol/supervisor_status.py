"""The supervisor's view of the server's processes and models."""

from typing import Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from appliance.protocol.memory import MemoryNeeds

DEFAULT_MODEL = "default"  # The model of --model-path: a name of it, and its deployment's id.
ServerState = Literal["starting", "ready", "draining", "failed"]
ModelKind = Literal["generation", "embedding", "classification", "reranking"]
# An `unloaded` model has no engine. One that was only to be checked ends as `checked`.
ModelState = Literal[
    "checking", "checked", "downloading", "starting", "ready", "asleep", "unloaded", "failed"
]


class ModelStatus(Struct, frozen=True, kw_only=True):
    """One deployment: a model with one source and one set of settings."""

    name: str
    state: ModelState
    error: str | None = None
    is_disk_full: bool = False  # That is the error's cause.
    kind: ModelKind | None = None
    commit: str | None = None  # Of a model from the Hub.
    download_bytes: int = 0
    progress: float | None = None  # Of the download, from 0 to 1.
    is_described: bool = False  # Its `ModelConfigs` are in the runtime folder.
    is_retiring: bool = False  # It stops once the frontends have no call for it left.
    is_pinned: bool = False
    can_sleep: bool = True  # Its weights have somewhere to go.
    engines: list[str] = []  # The address of each replica.
    processes: list[str] = []
    devices: tuple[int, ...] = ()  # One for each rank.
    needs: MemoryNeeds | None = None
    rank_bytes: int = 0  # What each rank holds of its device.
    host_bytes: int = 0
    num_sleeps: int = 0
    num_refusals: int = 0  # Times that it was to change its memory, and could not.


class SupervisorStatus(Struct, tag=True):
    """The state of all processes, which the supervisor sends to the frontends and admin."""

    state: ServerState = "starting"
    engines: list[str] = []  # The address of each replica of the default model.
    pids: dict[str, int] = {}  # By name, which begins with the role: engine-dp1-rank3, front-1.
    restarts: dict[str, int] = {}  # By name.
    phases: dict[str, float] = {}  # The seconds that each phase of startup took.
    is_engine_lost: bool = False  # Every replica keeps failing to start.
    is_engine_unloaded: bool = False  # It was stopped to make room, and has not died.
    models: dict[str, ModelStatus] = {}  # By deployment id, the default's too.
    device_bytes: dict[int, int] = {}  # What all models may have of each device.
    max_host_bytes: int = 0  # For the weights of those that sleep.

    def of(self, deployment: str) -> Self:
        """The status as the client of one deployment's engines needs it."""
        if deployment == DEFAULT_MODEL:
            return self
        model = self.models[deployment]
        return replace(
            self,
            engines=model.engines,
            is_engine_lost=model.state == "failed",
            is_engine_unloaded=model.state == "unloaded",
        )
