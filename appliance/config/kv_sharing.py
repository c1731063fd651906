"""How KV, and news of it, leave the device: to lower tiers, to other workers, and to routers."""

from typing import Literal

from msgspec import Struct


class OffloadConfig(Struct, frozen=True):
    ratio: float | None = None  # Of the KV pool. With no `host_bytes` either: enough to hand over.
    host_bytes: int = 0
    folder: str = ""  # Of the disk tier, if there is one.
    disk_bytes: int = 0
    writes: bool = True


class KVTransferConfig(Struct, frozen=True):
    mode: Literal["prefill", "decode"]
    host: str
    port: int
    peers: list[str] = []
    secret: str = ""
    seconds: float = 120
    replicas: int = 1


class EventsConfig(Struct, frozen=True):
    """An empty endpoint is off. Fronts can follow the events without any."""

    endpoint: str = ""
    replay_endpoint: str = ""
    load_endpoint: str = ""
    bind: bool | None = None
    topic: str = ""
    buffer_steps: int = 10_000
    hwm: int = 100_000
    as_arrays: bool = False
