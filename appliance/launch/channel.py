"""What the supervisor and a child tell each other."""

from msgspec import Struct

from appliance.config.admin import AdminConfig
from appliance.config.engine import EngineConfig
from appliance.config.frontend import FrontendConfig
from appliance.config.paths import Paths
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.supervisor_status import SupervisorStatus


class StartEngine(Struct, tag=True):
    config: EngineConfig
    address: str
    telemetry: TelemetryConfig
    name: str


class StartFrontend(Struct, tag=True):
    config: FrontendConfig
    paths: Paths
    listener: int  # An inherited, listening socket.
    telemetry: TelemetryConfig
    number: int = 0  # Among the fronts.


class StartAdmin(Struct, tag=True):
    config: AdminConfig
    paths: Paths
    listener: int
    telemetry: TelemetryConfig


class Drain(Struct, tag=True):
    seconds: float


class Progress(Struct, tag=True):
    phases: dict[str, float]  # Those of a start that have ended.


class Ready(Struct, tag=True):
    pass


class Hung(Struct, tag=True):
    engine_address: str


class Failed(Struct, tag=True):
    message: str
    is_echo: bool = False  # It only follows from another's fault.


Start = StartEngine | StartFrontend | StartAdmin
ToChild = Start | SupervisorStatus | Drain
ToSupervisor = Progress | Ready | Hung | Failed
