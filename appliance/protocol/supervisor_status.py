"""The supervisor's view of the server's processes."""

from typing import Literal

from msgspec import Struct

ServerState = Literal["starting", "ready", "draining", "failed"]


class SupervisorStatus(Struct, tag=True):
    """The state of all processes, which the supervisor sends to the frontends and admin."""

    state: ServerState = "starting"
    engines: list[str] = []  # The address of each replica.
    pids: dict[str, int] = {}  # By name, which begins with the role: engine-dp1-rank3, front-1.
    restarts: dict[str, int] = {}  # By name.
    phases: dict[str, float] = {}  # The seconds that each phase of startup took.
    is_engine_lost: bool = False  # Every replica keeps failing to start.
