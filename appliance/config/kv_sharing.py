"""The settings of KV offloading, of KV transfer between workers, and of KV events for routers."""

from typing import Literal

from msgspec import Struct

PrefetchPolicyName = Literal["timeout", "wait_complete", "best_effort"]


class OffloadConfig(Struct, frozen=True, kw_only=True):
    """KV offloading to host memory, and from there to a disk."""

    # Host memory's size over the KV pool's. With no `host_bytes` either, it is for KV transfer.
    ratio: float | None = None
    host_bytes: int = 0
    folder: str = ""  # Of the disk tier, if there is one.
    disk_bytes: int = 0
    prefetch_policy: PrefetchPolicyName = "timeout"
    saves_pages: bool = True  # Otherwise host memory holds only what a prefill worker sends.
    # No flag asked for it. It is left out where it cannot help, saves only prompts that recur, and
    # takes its memory as it needs it.
    is_automatic: bool = False


class KVTransferConfig(Struct, frozen=True, kw_only=True):
    """One worker's part in prefill/decode disaggregation."""

    mode: Literal["prefill", "decode"]
    host: str
    port: int  # Of the first replica's bootstrap server. Each further replica takes the next.
    peers: list[str] = []  # The prefill workers to which a decode worker may connect.
    secret: str = ""
    timeout_seconds: float = 120
    num_replicas: int = 1


class EventsConfig(Struct, frozen=True, kw_only=True):
    """Where KV events are published. An empty endpoint is off, and frontends need none."""

    endpoint: str = ""
    replay_endpoint: str = ""
    load_endpoint: str = ""
    bind: bool | None = None  # With None, the endpoint's form decides.
    topic: str = ""
    buffer_steps: int = 10_000  # The batches of events that are kept for replay.
    hwm: int = 100_000  # ZMQ's high-water mark.
    as_arrays: bool = False  # Events are encoded as arrays, and not as maps.
