from typing import Literal

from msgspec import Struct


class Roster(Struct, tag=True):
    """What only the supervisor knows. It tells the front and admin whenever it changes."""

    state: Literal["starting", "ready", "draining", "failed"] = "starting"
    engine_address: str = ""
    pids: dict[str, int] = {}
    restarts: dict[str, int] = {}
    phases: dict[str, float] = {}  # Of the start, in seconds.
