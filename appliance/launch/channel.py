"""The messages between the supervisor and its child processes."""

from typing import Any

from msgspec import Struct

from appliance.config.admin import AdminConfig
from appliance.config.deployments import Deployment
from appliance.config.engine import EngineConfig
from appliance.config.frontend import FrontendConfig, TextConfig
from appliance.config.model import DraftModel, ModelInfo
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.memory import EngineUse, Grant, MemoryNeeds
from appliance.protocol.supervisor_status import ModelKind, SupervisorStatus


class StartEngine(Struct, tag=True):
    """The first message to an engine's rank."""

    config: EngineConfig
    address: str  # The ZMQ address on which rank 0 serves.
    telemetry: TelemetryConfig
    name: str  # Of the process, in logs.


class StartFrontend(Struct, tag=True):
    """The first message to a frontend."""

    config: FrontendConfig
    paths: Paths
    listener: int  # The file descriptor of an inherited, listening socket.
    telemetry: TelemetryConfig
    number: int = 0  # Among the frontends.


class StartAdmin(Struct, tag=True):
    """The first message to admin."""

    config: AdminConfig
    paths: Paths
    listener: int  # The file descriptor of an inherited, listening socket.
    telemetry: TelemetryConfig


class StartReader(Struct, tag=True, kw_only=True):
    """The first message to the reader of an added model."""

    deployment: Deployment
    settings: dict[str, Any]  # The model's own, and those that it inherits.
    download_folder: str  # Empty for a model in a folder.
    cache: str  # --download-dir, if that is given.
    paths: Paths
    telemetry: TelemetryConfig
    name: str  # Of the process, in logs.


class Checked(Struct, tag=True, kw_only=True):
    """What a reader knows of its model before it has fetched any weight."""

    kind: ModelKind
    commit: str | None
    needs: MemoryNeeds
    free_gpu_bytes: dict[int, int]
    download_bytes: int


class Fetch(Struct, tag=True):
    """Tells a reader that its model fits."""


class Downloaded(Struct, tag=True):
    """A reader's progress."""

    num_bytes: int


class Read(Struct, tag=True):
    """A reader's last message: its model is on disk."""

    model: ModelInfo
    text: TextConfig | None
    draft: DraftModel | None


class Deploy(Struct, tag=True):
    """Admin's list of all models that are to run beside the default one."""

    deployments: list[Deployment]
    is_default_pinned: bool


class Wanted(Struct, tag=True):
    """Asks that a model be woken, or loaded."""

    deployment: str
    retries: bool = False  # If it has failed, it is tried again at once.


class Sleep(Struct, tag=True):
    """Asks that a model sleep until its next request."""

    deployment: str


class Released(Struct, tag=True):
    """A frontend's report that it has no call left for a retiring model."""

    deployment: str


class Drain(Struct, tag=True):
    """Tells a child to finish its running requests within `seconds`, and then exit."""

    seconds: float


class Progress(Struct, tag=True):
    """An engine's report of the phases of startup that have ended."""

    phases: dict[str, float]  # In seconds.


class Ready(Struct, tag=True):
    """A child's report that it has started."""


class Hung(Struct, tag=True):
    """A frontend's report that an engine hangs, and should be killed."""

    engine_address: str


class Failed(Struct, tag=True):
    """A child's last message, with the reason to show the operator."""

    message: str
    is_secondary: bool = False  # The failure only follows from another process's.
    is_disk_full: bool = False


Start = StartEngine | StartFrontend | StartAdmin | StartReader
ToChild = Start | SupervisorStatus | Drain | Grant | Fetch
_AboutModels = EngineUse | Checked | Downloaded | Read | Deploy | Wanted | Sleep | Released
ToSupervisor = Progress | Ready | Hung | Failed | _AboutModels
