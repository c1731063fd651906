"""The configuration of the engine and of its parts."""

from dataclasses import dataclass

from msgspec import Struct

from appliance.config.cache_groups import CachePool, StateLimits
from appliance.config.kv_sharing import EventsConfig, KVTransferConfig, OffloadConfig
from appliance.config.model import DraftModel, ModelInfo, PoolingMode
from appliance.config.parallel import BalanceConfig, ParallelConfig, RendezvousConfig

MIN_REQUEST_TOKENS = 8192  # For which the pools keep room, when they shrink for other models.


class DraftCosts(Struct, frozen=True, kw_only=True):
    """What speculative decoding costs on this device, in seconds.

    The lists go by a step's rows, up to the most that a step with draft tokens may have.
    """

    step: list[float]  # The target model's forward pass and sampling.
    drafter_update: list[float]  # Keeping the draft model's KV current.
    draft_token: list[float]  # One more token from the draft model, for each row.
    kv_token: float  # Reading one token's KV.


class DraftingConfig(Struct, frozen=True, kw_only=True):
    """Speculative decoding, as the scheduler sees it."""

    length: int  # The most draft tokens of one sequence in one step.
    has_model: bool
    costs: DraftCosts


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    """The sizes and policies of the scheduler."""

    pools: tuple[CachePool, ...]  # By cache group. An encoder has none.
    num_slots: int  # The most sequences that run.
    step_tokens: int  # A step holds at most this many tokens, plus one for each decode.
    pace: int = 0  # The tokens of a step with prefills beside a few decodes; 0 paces none.
    burst_tokens: int = 0  # The most tokens of any step with decodes; 0 sets no limit.
    enable_prefix_caching: bool = True
    # Attention reads shared prefixes once if that saves so many tokens. With None, it never does.
    shared_prefix_min_saved_tokens: int | None = None
    adapter_slots: int = 0
    adapter_space: int = 0  # Elements of the adapters' arena.
    drafting: DraftingConfig | None = None
    attn_dp_size: int = 1
    pp_size: int = 1  # So many steps run at once, and cannot give each other tokens.


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """The sizes of the model runner's buffers, and what it records."""

    pools: tuple[CachePool, ...]  # By cache group.
    num_slots: int
    max_rows: int  # In one step: one for each slot, or more with draft tokens.
    max_tokens: int  # In one step.
    max_length: int  # Of one sequence.
    sampled_ids: int  # Token ids from here on are never sampled.
    adapter_slots: int
    adapter_space: int
    max_lora_rank: int
    host_pages: int = 0  # For KV offloading.
    host_pages_per_snapshot: int = 0  # So many of them hold a snapshot of recurrent state.
    pooling: PoolingMode | None = None
    records_routed_experts: bool = False
    counts_expert_loads: bool = False
    aux_layers: tuple[int, ...] = ()  # The layers whose inputs a draft head reads.


class SpeculationConfig(Struct, frozen=True):
    """Speculative decoding, as the flags ask for it."""

    length: int
    model: DraftModel | None = None  # With none, n-grams of the sequence itself give the drafts.
    costs: DraftCosts | None = None  # Default: measured at the start.


class AdapterConfig(Struct, frozen=True):
    """The limits on LoRA adapters. None leaves the choice to the memory plan."""

    folder: str = ""
    max_rank: int = 256
    slots: int | None = None
    usual_rank: int = 16  # The arena has room for `slots` of this rank on all linear layers.
    max_on_host: int | None = None


class GrammarConfig(Struct, frozen=True):
    """The limits on compiling grammars."""

    vocabulary_file: str = ""
    seconds: float = 10
    cache_bytes: int = 512 << 20


class UpdateConfig(Struct, frozen=True):
    """Where weight versions are kept, and how long an update may take."""

    folder: str = ""
    first_label: str = "default"
    seconds: float = 300
    snapshots: int = 0
    snapshot_folder: str = ""  # Default: in `folder`.
    model_id: str = ""  # Keeps an added model's history from that of others with its checkpoint.


class EngineConfig(Struct, frozen=True):
    """All that one rank of an engine is started with. None leaves the choice to the builder."""

    model: ModelInfo
    device: str = "auto"
    gpu_id: int = 0
    dtype: str = "auto"
    kv_dtype: str = "auto"
    is_deterministic: bool = False
    dummy_weights: bool = False

    # Memory and scheduling:
    memory_fraction: float | None = None  # Of the device's memory, for weights and KV.
    memory_utilization: float | None = None  # The same, with a step's working memory.
    memory_limit: int | None = None  # A rank's bytes of a device that other models share.
    min_request_tokens: int = MIN_REQUEST_TOKENS
    max_total_tokens: int | None = None
    swa_full_tokens_ratio: float | None = None
    state_limits: StateLimits = StateLimits()
    slots: int | None = None  # The most sequences that run.
    step_tokens: int | None = None  # The most prefill tokens in a step.
    pace: int | None = None
    share_prefixes: bool = True  # The prefix cache is on.
    depth: int | None = None  # Steps in flight.

    # CUDA graphs:
    decode_graphs: bool = True
    prompt_graphs: bool = True
    max_graph_rows: int | None = None
    warm_up: bool = True

    # Features:
    adapters: AdapterConfig = AdapterConfig()
    updates: UpdateConfig = UpdateConfig()
    grammars: GrammarConfig = GrammarConfig()
    speculation: SpeculationConfig | None = None
    records_routed_experts: bool = False
    offload: OffloadConfig | None = None
    kv_transfer: KVTransferConfig | None = None
    events: EventsConfig | None = None

    # Its place among other engines and ranks:
    replica: int = 0
    parallel: ParallelConfig = ParallelConfig()
    rendezvous: RendezvousConfig = RendezvousConfig()
    balance: BalanceConfig | None = None
