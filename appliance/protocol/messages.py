"""The messages on the socket between an engine and its clients: the frontends and admin."""

from msgspec import Struct

from appliance.protocol.commands import Ack, Command
from appliance.protocol.output import Output
from appliance.protocol.request import Request
from appliance.protocol.weights import State

HEARTBEAT_SECONDS = 0.25
BALANCE_WINDOWS = 10, 100, 1000  # In steps.


class Hello(Struct, frozen=True, tag=True):
    """A client's first message, which the engine answers with `EngineInfo`."""

    frontend: int  # The id that its requests will carry.


class Abort(Struct, frozen=True, tag=True):
    """A message that ends sequences early."""

    ids: list[int]


class EngineInfo(Struct, frozen=True, tag=True):
    """The device, limits and memory sizes that an engine settled on at startup."""

    device: str
    dtype: str
    max_request_tokens: int  # Of one sequence, prompt and output together.
    max_total_tokens: int  # The capacity of the KV cache.
    max_running_requests: int
    chunked_prefill_size: int
    weight_bytes: int
    kv_bytes: int
    graph_bytes: int  # Of the CUDA graphs.
    free_bytes: int  # On the GPU, after startup.
    gpu_uuid: str | None
    adapter_slots: int
    adapter_bytes: int
    sampled_ids: int = 0  # Token ids from here on are padding, and are never sampled.
    # The capacities of the KV pools other than that of full attention, by their groups' names.
    group_tokens: dict[str, int] = {}
    ranks: int = 1
    host_tokens: int = 0  # The capacity of the KV cache in host memory.
    quantization_methods: list[str] = []  # As chosen for the device, such as "w8a8_fp8".
    paced_step_size: int = 0  # In tokens. 0 is no pacing.
    paced_step_seconds: float | None = None  # None if a flag gave the size.
    state_bytes: int = 0  # A hybrid model's recurrent states: of the slots, and snapshots.
    max_snapshots: int = 0


class Load(Struct, frozen=True, array_like=True):
    """An engine's sequences and memory use at one moment. Every field adds up across replicas."""

    running: int = 0
    waiting: int = 0
    kv_tokens_in_use: int = 0
    kv_tokens_cached: int = 0  # Held by no request, and evicted when blocks are needed.
    adapters_on_device: int = 0
    adapters_in_use: int = 0  # By a running sequence.
    offline: int = 0  # Of those that run. Offline sequences that wait are counted nowhere.
    group_tokens_in_use: dict[str, int] = {}  # As `EngineInfo.group_tokens`.
    snapshots_in_use: int = 0  # Of recurrent state.
    snapshots_cached: int = 0

    def group_usage(self, name: str, info: EngineInfo) -> float:
        """The fraction of a cache group's pool that is in use, or 0 if there is no such group."""
        return self.group_tokens_in_use.get(name, 0) / (info.group_tokens.get(name) or 1)

    def usage(self, info: EngineInfo) -> float:
        """The fraction of the KV cache that is in use, in its fullest pool."""
        others = [self.group_usage(name, info) for name in info.group_tokens]
        return max([self.kv_tokens_in_use / info.max_total_tokens, *others])


class Rates(Struct, frozen=True, array_like=True):
    """An engine's rates over the last seconds, and the gauges that only heartbeats carry."""

    tokens_per_second: float = 0
    cache_hit_rate: float = 0
    preemptions: int = 0
    accept_length: float = 0  # The mean tokens that a step gives a decoding sequence.
    overall_accept_length: float = 0  # The same, since the engine's start.
    waiting_tokens: int = 0
    compiling: int = 0  # Requests that wait for a grammar.
    grammar_bytes: int = 0
    host_tokens: int = 0  # Offloaded to host memory.
    disk_bytes: int = 0  # Offloaded to disk.
    # With prefill/decode disaggregation: requests that wait for the other worker, and for their KV.
    awaiting_partner: int = 0
    transferring: int = 0
    balance: tuple[float, ...] = ()  # Of the ranks' expert load, over each of BALANCE_WINDOWS.


class Report(Struct, frozen=True, tag=True):
    """One step's outputs for one frontend, with the engine's load.

    A heartbeat is a report that has `rates`, and may have no outputs.
    """

    outputs: list[Output]
    load: Load
    planned_at: float  # When the step admitted its new sequences, on the host's monotonic clock.
    rates: Rates | None = None
    state: State | None = None  # Only in a heartbeat. A change sends one before any later output.
    seen: int = -1  # The id of this frontend's last request that `load` includes.


ToEngine = Hello | Request | Abort | Command
ToFrontend = EngineInfo | Report | Ack
