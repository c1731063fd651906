"""The messages between the supervisor and its child processes."""

from msgspec import Struct

from appliance.config.admin import AdminConfig
from appliance.config.engine import EngineConfig
from appliance.config.frontend import FrontendConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.supervisor_status import SupervisorStatus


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


Start = StartEngine | StartFrontend | StartAdmin
ToChild = Start | SupervisorStatus | Drain
ToSupervisor = Progress | Ready | Hung | Failed
