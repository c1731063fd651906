"""The configuration of the engine and its parts."""

from msgspec import Struct

from appliance.config.kv_sharing import EventsConfig, KVTransferConfig, OffloadConfig
from appliance.config.model import DraftModel, ModelInfo, PoolingMode
from appliance.config.parallel import BalanceConfig, ParallelConfig, RendezvousConfig


class DraftCosts(Struct, frozen=True):
    """In seconds. The lists go by rows, up to the most that a step with drafts may have."""

    step: list[float]
    feed: list[float]  # Of keeping the draft model's KV current.
    level: list[float]  # Of one more draft from the model, for each row.
    context: float  # Of reading one token's KV.


class DraftingConfig(Struct, frozen=True):
    length: int  # Most drafts of one sequence in one step.
    has_model: bool
    costs: DraftCosts


class SchedulerConfig(Struct, frozen=True):
    pages: int
    slots: int
    step_tokens: int  # A step holds at most this many tokens, plus one for each short row.
    share_prefixes: bool = True
    adapter_slots: int = 0
    adapter_space: int = 0  # Elements of the arena.
    has_kv: bool = True  # An encoder has none, and so takes each prompt in one step.
    drafting: DraftingConfig | None = None
    window: int = 0
    window_pages: int = 0
    attn_dp_size: int = 1  # Each has pools of these sizes.
    stages: int = 1  # Steps that run at once, and so cannot give each other tokens.
    pace: int = 0  # The tokens that make a step just compute-bound; 0 paces none.
    groups_rows: bool = False  # By their shared prefixes.


class SpeculationConfig(Struct, frozen=True):
    length: int
    model: DraftModel | None = None  # With none, drafts are looked up in the sequence itself.
    costs: DraftCosts | None = None  # Default: measured at the start.


class AdapterConfig(Struct, frozen=True):
    """None means that the builder chooses."""

    folder: str = ""
    max_rank: int = 256
    slots: int | None = None
    usual_rank: int = 16  # The arena has room for `slots` of this rank on all linear layers.
    max_on_host: int | None = None


class GrammarConfig(Struct, frozen=True):
    vocabulary_file: str = ""
    seconds: float = 10
    cache_bytes: int = 512 << 20


class UpdateConfig(Struct, frozen=True):
    folder: str = ""
    first_label: str = "default"
    seconds: float = 300
    snapshots: int = 0
    snapshot_folder: str = ""  # Default: in `folder`.


class RunnerConfig(Struct, frozen=True):
    pages: int
    slots: int
    max_rows: int  # In one step: one for each slot, or more with drafts.
    max_tokens: int  # In one step.
    max_length: int  # Of one sequence.
    sampled_ids: int
    adapter_slots: int
    adapter_space: int
    max_rank: int
    pooling: PoolingMode | None = None
    window_pages: int = 0
    records_routed_experts: bool = False
    counts_experts: bool = False
    tapped: tuple[int, ...] = ()  # The layers whose inputs a draft head reads.
    host_pages: int = 0


class EngineConfig(Struct, frozen=True):
    """None means that the builder chooses, from the device."""

    model: ModelInfo
    device: str = "auto"
    gpu_id: int = 0
    dtype: str = "auto"
    kv_dtype: str = "auto"
    is_deterministic: bool = False
    dummy_weights: bool = False
    memory_fraction: float | None = None
    max_total_tokens: int | None = None
    slots: int | None = None
    step_tokens: int | None = None
    pace: int | None = None
    share_prefixes: bool = True
    depth: int | None = None  # Steps in flight.
    decode_graphs: bool = True
    prompt_graphs: bool = True
    max_graph_rows: int | None = None
    warm_up: bool = True
    adapters: AdapterConfig = AdapterConfig()
    updates: UpdateConfig = UpdateConfig()
    grammars: GrammarConfig = GrammarConfig()
    speculation: SpeculationConfig | None = None
    window_ratio: float | None = None  # Of the windowed layers' pool to the main one.
    records_routed_experts: bool = False
    replica: int = 0
    parallel: ParallelConfig = ParallelConfig()
    rendezvous: RendezvousConfig = RendezvousConfig()
    balance: BalanceConfig | None = None
    tiers: OffloadConfig | None = None
    kv_transfer: KVTransferConfig | None = None
    events: EventsConfig | None = None
