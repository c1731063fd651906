"""Control commands. The engine applies each between two steps, and then acknowledges it."""

from msgspec import Struct

PROFILE_DONE = "done"  # The file that the engine leaves when a session ends, with any error.


class Flush(Struct, frozen=True, tag=True):
    """Its acknowledgement carries the number of tokens."""

    tenant: str | None = None


class StartProfile(Struct, frozen=True, tag=True):
    folder: str
    activities: list[str]
    num_steps: int | None = None
    duration_seconds: float | None = None
    by_stage: bool = False
    start_step: int = 0
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    folder: str


class SetLogLevel(Struct, frozen=True, tag=True):
    level: str


Action = Flush | StartProfile | StopProfile | SetLogLevel


class Command(Struct, frozen=True, tag=True):
    id: int
    action: Action


class Ack(Struct, frozen=True, tag=True):
    id: int
    value: int = 0
