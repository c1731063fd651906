from typing import Literal

from msgspec import Struct


class SupervisorStatus(Struct, tag=True):
    """What only the supervisor knows. It tells the front and admin whenever it changes."""

    state: Literal["starting", "ready", "draining", "failed"] = "starting"
    engines: list[str] = []  # The address of each replica.
    pids: dict[str, int] = {}  # By name, which begins with the role: engine-dp1-rank3, front-1.
    restarts: dict[str, int] = {}
    phases: dict[str, float] = {}  # Of the start, in seconds.
    is_engine_lost: bool = False  # Each replica keeps failing to start.
