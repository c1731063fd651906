"""The messages on the socket between the engine and a front, or admin."""

from msgspec import Struct

from appliance.protocol.commands import Ack, Command
from appliance.protocol.output import Output
from appliance.protocol.request import Request
from appliance.protocol.weights import State

HEARTBEAT_SECONDS = 0.25
BALANCE_WINDOWS = 10, 100, 1000


class Hello(Struct, frozen=True, tag=True):
    """A front introduces itself, and is answered with `EngineInfo`."""

    frontend: int


class Abort(Struct, frozen=True, tag=True):
    ids: list[int]


class EngineInfo(Struct, frozen=True, tag=True):
    """What the engine settled on at its start."""

    device: str
    dtype: str
    max_request_tokens: int
    max_total_tokens: int
    max_running_requests: int
    chunked_prefill_size: int
    weight_bytes: int
    kv_bytes: int
    graph_bytes: int
    free_bytes: int
    gpu_uuid: str | None
    adapter_slots: int
    adapter_bytes: int
    sampled_ids: int = 0
    window_tokens: int = 0  # The size of the windowed layers' pool.
    ranks: int = 1
    host_tokens: int = 0  # The size of the cache's tier in host memory.


class Load(Struct, frozen=True, array_like=True):
    running: int = 0
    waiting: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens_cached: int = 0  # Held by no request, and evicted when room is needed.
    adapters_on_device: int = 0
    adapters_in_use: int = 0  # By a running sequence.
    offline: int = 0  # Of those that run. Those that wait count nowhere.
    window_tokens_in_use: int = 0

    def window_usage(self, info: EngineInfo) -> float:
        return self.window_tokens_in_use / (info.window_tokens or 1)

    def usage(self, info: EngineInfo) -> float:
        """Of the fuller pool."""
        return max(self.kv_tokens_in_use / info.max_total_tokens, self.window_usage(info))


class Rates(Struct, frozen=True, array_like=True):
    """Over the last seconds."""

    tokens_per_second: float = 0
    cache_hit_rate: float = 0
    preemptions: int = 0
    accept_length: float = 0  # Tokens that a step gives a decoding sequence,
    overall_accept_length: float = 0  # and the same since the engine's start.
    waiting_tokens: int = 0
    compiling: int = 0  # Requests that wait for a grammar.
    grammar_bytes: int = 0
    host_tokens: int = 0  # In the cache's lower tiers.
    disk_bytes: int = 0
    # Requests of a prefill or a decode worker that wait for their partner, and for the transfer.
    awaiting_partner: int = 0
    transferring: int = 0
    balance: tuple[float, ...] = ()  # Of the ranks' experts, over each of BALANCE_WINDOWS steps.


class Report(Struct, frozen=True, tag=True):
    """One step's outputs for one front. A heartbeat is one that may have none."""

    outputs: list[Output]
    load: Load
    planned_at: float  # On the host's monotonic clock: when those that were admitted were.
    rates: Rates | None = None  # Only with a heartbeat.
    state: State | None = None  # Likewise. A change sends one before any output that it affects.
    seen: int = -1  # The id of this front's last request that `load` includes.


ToEngine = Hello | Request | Abort | Command
ToFrontend = EngineInfo | Report | Ack
