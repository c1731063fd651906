"""The settings of `appliance serve`. Each is a flag, a variable and a key of the config file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from platformdirs import user_data_path
from pydantic import BaseModel, ConfigDict, Field

from appliance.config.kv_sharing import PrefetchPolicyName
from appliance.config.paths import DataFolder
from appliance.config.setting_types import (
    AdapterSource,
    Address,
    ChunkSize,
    ContextLength,
    Count,
    DatabaseUrl,
    Dtype,
    Folder,
    Host,
    Issuer,
    JsonObject,
    Key,
    KvDtype,
    KvEvents,
    KvEventsJson,
    ListedModel,
    LoadBalanceMethod,
    LoadFormat,
    LogLevel,
    ModelImpl,
    Network,
    ParallelSize,
    Port,
    Quantization,
    Secret,
    SpeculativeAlgorithm,
    Url,
    Word,
    lower,
)
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.plan import PAGE_SIZE

DEFAULT_GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(BaseModel):
    """The validated settings. A field's docstring is its text in `--help` and docs/flags.md."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    model_path: str | None = None
    """Hub id or folder. Default: Qwen3-4B-Instruct-2507 on a GPU, SmolLM2-135M-Instruct without."""
    tokenizer_path: str | None = None
    """Hub id or folder of the tokenizer. Default: the model's."""
    served_model_name: list[str] = []
    """The name that requests use, and then any aliases of it. Default: the model path."""
    revision: str | None = None
    """Branch, tag or commit of a Hub model."""
    download_dir: Folder | None = None
    """Where Hub models are downloaded. Default: Hugging Face's cache."""
    trust_remote_code: bool = False
    """Let the model's config and tokenizer run their own code."""
    load_format: LoadFormat = "auto"
    """`dummy` uses random weights, for benchmarks."""
    json_model_override_args: JsonObject = {}
    """JSON that overrides keys of the model's config.json."""
    context_length: ContextLength = None
    """Maximum tokens in a request, prompt and output together. Default: the model's."""
    device: Annotated[Literal["auto", "cuda", "cpu"], lower] = "auto"
    """Where the model runs. `auto` is the CPU only on a host with no GPU."""
    base_gpu_id: Annotated[int, Field(ge=0)] = 0
    """Index of the first GPU to use."""
    dtype: Dtype = "auto"
    """`auto` is float32 on a CPU; on a GPU it is bfloat16, or float16 if the checkpoint is."""
    quantization: Quantization = None
    """`fp8` quantizes a 16-bit checkpoint. `w8a8_fp8` and `w8a16_fp8` fix the activations' bits."""
    kv_cache_dtype: KvDtype = "auto"
    """An FP8 KV cache holds twice the tokens of a 16-bit one. `auto` is `--dtype`."""
    weight_version: str = "default"
    """The version label of the initial weights, which replies report."""

    host: str = "127.0.0.1"
    """Address of the data port."""
    port: Port = 30000
    """The data port; 0 picks a free one."""
    admin_host: str = "127.0.0.1"
    """Address of the admin port."""
    admin_port: Port = 30001
    """The admin API's port; 0 picks a free one."""
    public_url: Url | None = None
    """The data port's URL in the console's snippets. Default: the console's host, and `--port`."""
    grafana_url: Url | None = None
    """The target of the console's link to Grafana."""
    currency: Annotated[str, Field(pattern=r"^[^\W_]{1,16}$")] = "USD"
    """The label of prices and costs. Changing it converts nothing."""
    grpc_port: Port | None = None
    """The gRPC data port, on `--host`; 0 picks a free one. Default: off."""
    database_url: DatabaseUrl | None = None
    """`postgresql://...` or `sqlite:///...`. Default: SQLite in the data folder."""
    data_dir: Folder = Field(default_factory=lambda: user_data_path("appliance"))
    """Holds keys, the SQLite file, profiles and kernel caches. Default: the user's data folder."""
    shared_dir: Folder | None = None
    """The folder of adapters, files and snapshots that a fleet shares. Default: `--data-dir`."""
    api_key: Key | None = None
    """The key for inference. Default: generated on first start and kept in `api.key`."""
    admin_api_key: Key | None = None
    """The key for the admin API. Default: generated on first start and kept in `admin.key`."""
    metrics_api_key: Key | None = None
    """A key with the scope `metrics`, for Prometheus."""
    no_auth: bool = False
    """The data port needs no key, control routes included. The admin port still does."""
    open_inference: bool = False
    """The data port needs no key for inference. Control routes still do."""
    trusted_network: list[Network] = []
    """A CIDR block whose clients may call the data port with no key. Repeatable."""
    allowed_origin: list[str] = []
    """A browser origin that may call the data port (CORS). Repeatable."""
    allowed_media_host: list[Host] = []
    """A host that media URLs may point to: `NAME`, `NAME:PORT` or `*.NAME`. Repeatable."""
    max_body_bytes: Count = 16 << 20
    """Maximum size of a request's body. Larger ones get 413."""
    client_timeout: Annotated[float, Field(ge=0.1)] = 60
    """Disconnect a client that keeps us waiting: under 16 KiB sent or read in this many seconds."""
    drain_timeout: Annotated[float, Field(ge=0)] = 30
    """Seconds that running requests get to finish after SIGTERM."""
    watchdog_timeout: Annotated[float, Field(ge=1)] = 20
    """Seconds without progress until health checks fail. At 3 times this, the engine restarts."""
    skip_server_warmup: bool = False
    """Report ready without first running each kind of step once."""
    log_level: LogLevel = "info"
    """Level of the server's own logs."""
    log_level_http: LogLevel | None = None
    """Level of the access log; `warning` drops its per-request line. Default: `--log-level`."""
    log_format: Annotated[Literal["text", "json"], lower] = "text"
    """`json` writes one JSON object on each line."""
    decode_log_interval: Count = 40
    """Steps between two `Decode batch.` lines, or two `Prefill batch.` lines."""
    enable_trace: bool = False
    """Send traces over OTLP. Setting an endpoint, by flag or by OTEL_* variable, also does."""
    otlp_traces_endpoint: str | None = None
    """The OTLP collector. Default: from the OTEL_* variables, or else localhost:4317."""
    trace_content: bool = False
    """Include prompts and outputs in traces."""
    max_running_requests_under_slo: Count | None = None
    """The batch size at which the `utilization` metric is 1. Default: `--max-running-requests`."""
    log_requests: bool = False
    """Add details to each request's log line."""
    log_requests_level: Annotated[int, Field(ge=0, le=3)] = 0
    """0 logs the `rid`, 1 adds sampling parameters, 2 the start of the text, and 3 all of it."""
    max_profiles: Count = 20
    """Number of profiles to keep; older ones are deleted."""
    response_ttl: Annotated[float, Field(gt=0, le=1e9)] = 30 * 86400
    """Seconds for which a stored response or chat completion is kept."""
    max_tenant_file_bytes: Count = 20 << 30
    """A tenant whose files total this size can upload no more, and start no batch."""
    max_tenant_response_bytes: Count = 20 << 30
    """A tenant whose stored responses and chat completions total this size can store no more."""

    oidc_issuer: Issuer | None = None
    """The URL of the OpenID Connect provider through which people sign in. Default: off."""
    oidc_client_id: Word | None = None
    """The console's client id at that provider."""
    oidc_client_secret: Secret | None = None
    """That client's secret. A public client has none."""
    oidc_admin_group: Word | None = None
    """The provider's group whose members are admins."""
    oidc_groups_claim: Word = "groups"
    """The claim that lists a person's groups."""
    oidc_scopes: list[str] = []
    """The scopes to ask for beside `openid`. Default: `email`, `profile` and any `groups`."""
    oidc_session_ttl: Annotated[float, Field(ge=1, le=7 * 86400)] = 3600
    """Seconds for which a sign-in lasts."""
    oidc_key_ttl: Annotated[float, Field(ge=1, le=1e9)] = 30 * 86400
    """Seconds after a member's last sign-in at which their own keys lapse."""
    console_url: Url | None = None
    """The console's URL in browsers, to which the provider returns. Default: the request's."""

    chat_template: str | None = None
    """A Jinja file, or the name of one of the tokenizer's templates or of a built-in one."""
    default_chat_template_kwargs: JsonObject = {}
    """JSON with the chat template's variables, for requests that do not set them."""
    completion_template: str | None = None
    """The fill-in-the-middle format for a `suffix`. Default: detected from the tokenizer."""
    tool_call_parser: str | None = None
    """The format of the model's tool calls. Default: detected from its chat template."""
    reasoning_parser: str | None = None
    """The format of the model's reasoning, or `none`. Default: detected from its chat template."""
    grammar_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    """Seconds of CPU time in which a JSON schema, regex or grammar must compile."""
    grammar_cache_bytes: Count = 512 << 20
    """Memory for compiled grammars that no request is using."""
    is_embedding: bool = False
    """Serve embeddings from a generative model. Embedding models are detected without it."""
    language_model_only: bool = False
    """Serve a multimodal model's text alone, and leave its towers unloaded."""
    model_impl: ModelImpl = "auto"
    """With `transformers`, even a decoder of our own families runs on the Transformers backend."""
    enable_return_hidden_states: bool = False
    """Let requests ask for the last layer's hidden states."""
    enable_return_routed_experts: bool = False
    """Let requests ask which experts each token was routed to."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: /generate takes and returns only token ids."""
    allow_special_tokens: bool = False
    """Read special tokens typed in a chat message as control tokens, not as text."""
    allow_auto_truncate: bool = False
    """Fit the context: drop a chat's oldest turns, cut other prompts, lower `max_tokens`."""
    stream_interval: Count = 1
    """Minimum tokens in a streamed event, except for the first and the last."""
    incremental_streaming_output: bool = False
    """Each event of a /generate stream has only the new output, not all of it so far."""
    sampling_defaults: Annotated[Literal["model", "openai"], lower] = "model"
    """`openai` ignores the sampling defaults of the model's generation_config.json."""
    preferred_sampling_params: JsonObject = {}
    """Default sampling parameters as JSON, which override the model's."""
    random_seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """Seed from which requests without a `seed` get theirs."""

    models: list[ListedModel] = []
    """More models, each as JSON or a mapping of the config file, with `name` and `source`."""
    max_sleeping_bytes: Annotated[int, Field(ge=0)] | None = None
    """Host memory for sleeping models; past it they are unloaded. Default: half of what is free."""

    import_root: list[Folder] = []
    """A folder that API calls may import from. Repeatable. Default: the data and shared folders."""
    lora_paths: list[AdapterSource] = []
    """LoRA adapters to register at startup, each as `NAME=SOURCE` or `SOURCE`."""
    max_lora_rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Maximum rank of an adapter. Default: 256."""
    max_loras_per_batch: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Maximum adapters on the device at once; 0 reserves no memory. Default: 128, if they fit."""
    max_loaded_loras: Count | None = None
    """Maximum adapters in host memory. Default: as many as fit a quarter of the free memory."""
    max_adapter_bytes: Count = 4 << 30
    """Maximum size of an adapter, uploaded or unpacked."""
    max_adapter_versions: Count = 10
    """Number of versions to keep of each adapter."""

    weight_update_timeout: Annotated[float, Field(gt=0, le=3000)] = 300
    """Seconds to wait for a join, broadcast, transaction's next call, running requests, or hold."""
    weight_snapshots: Annotated[int, Field(ge=0)] = 0
    """Number of weight versions received over the network to keep on disk, for rollback."""
    allow_pickled_tensors: bool = False
    """Let admin keys send SGLang's pickles of CUDA handles to /update_weights_from_tensor."""
    enable_memory_saver: bool = False
    """Has no effect but to show in /server_info, for slime. Memory can always be released."""

    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] | None = None
    """Fraction of the device's memory for weights and KV cache. Default: from what is free."""
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] | None = None
    """The same with a step's working memory, as in vLLM, and for all models together."""
    max_total_tokens: Annotated[int, Field(ge=PAGE_SIZE)] | None = None
    """Size of the KV cache, in tokens. Default: what fits."""
    swa_full_tokens_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """KV cache of the sliding-window layers, as a fraction of that size. Default: up to 0.5."""
    mamba_full_memory_ratio: Annotated[float, Field(gt=0, le=100)] | None = None
    """Most memory for recurrent states, as a multiple of the KV cache's. Default: 0.9 or more."""
    max_mamba_cache_size: Annotated[int, Field(ge=2)] | None = None
    """Number of those states: one for each sequence, and the rest snapshots. Default: by ratio."""
    disable_radix_cache: bool = False
    """Turn off prefix caching."""
    max_running_requests: Count | None = None
    """Maximum sequences in a batch. Default: 64 to 512 on a GPU, by free memory; 64 on a CPU."""
    max_queued_requests: Annotated[int, Field(ge=0)] = 16384
    """Maximum sequences that wait; more get 503."""
    schedule_low_priority_values_first: bool = False
    """Among a tenant's requests, run the lowest `priority` first, and not the highest."""
    chunked_prefill_size: ChunkSize | None = None
    """Tokens per step; -1 is `--max-prefill-tokens`. Default: GPU 1,024 to 8,192; CPU 512."""
    max_prefill_tokens: Count = 16384
    """Upper bound on the tokens per step. It applies if given, or if chunked prefill is off."""
    paced_step_size: Annotated[int, Field(ge=0)] | None = None
    """Fewer tokens per step while few requests decode; 0 is off. Default: measured on a GPU."""
    disable_overlap_schedule: bool = False
    """Finish each step before scheduling the next."""
    disable_cuda_graph: bool = False
    """Capture no CUDA graphs."""
    disable_decode_cuda_graph: bool = False
    """Capture no CUDA graphs for decode steps."""
    disable_prefill_cuda_graph: bool = False
    """Capture no CUDA graphs for prefill steps."""
    cuda_graph_max_bs: Count | None = None
    """Largest decode batch that gets a CUDA graph. Default: `--max-running-requests`."""
    enable_torch_compile: bool = False
    """Accepted, and has no effect: the engine has its own fused kernels."""
    enable_deterministic_inference: bool = False
    """Give bit-identical results whatever the batch, chunking and cache hits. For Hopper GPUs."""

    speculative_algorithm: SpeculativeAlgorithm | None = None
    """Source of draft tokens: n-gram lookup, a smaller model, an EAGLE-3 head, or an MTP head."""
    speculative_draft_model_path: str | None = None
    """Hub id or folder of the draft model, or of the EAGLE-3 head."""
    speculative_draft_model_revision: str | None = None
    """Branch, tag or commit of a draft model on the Hub."""
    speculative_num_steps: Annotated[int, Field(ge=1, le=64)] | None = None
    """Maximum draft tokens of a sequence in a step. Default: 8 for NGRAM, and otherwise 4."""
    speculative_num_draft_tokens: Annotated[int, Field(ge=2, le=1024)] | None = None
    """`--speculative-num-steps` plus one. If both are given, the lower limit applies."""

    tp_size: ParallelSize = 1
    """Tensor parallel size: the GPUs across which each layer is sharded."""
    pp_size: ParallelSize = 1
    """Pipeline parallel size: stages, each with some of the layers and `--tp-size` GPUs."""
    ep_size: ParallelSize | None = None
    """Expert parallel size, which divides `--tp-size`. Default: 1, or that with `--enable-eplb`."""
    enable_expert_parallel: bool = False
    """As in vLLM: spread experts over `--tp-size` times `--dp-size` GPUs, with DP attention."""
    dp_size: ParallelSize = 1
    """Data parallel size: replicas of the engine, each with its own GPUs."""
    enable_dp_attention: bool = False
    """Read `--dp-size` as `--attn-dp-size`."""
    attn_dp_size: ParallelSize | None = None
    """DP attention size: groups within `--tp-size`, each with its own sequences. Default: 1."""
    load_balance_method: LoadBalanceMethod = "cache_aware"
    """How requests are routed among the `--dp-size` replicas."""
    tokenizer_worker_num: Annotated[int, Field(ge=1, le=64)] = 1
    """Number of frontend processes, which parse, tokenize and stream."""
    gpu_id_step: Annotated[int, Field(ge=0)] = 1
    """Step between the ranks' GPU indexes. With 0 they share one GPU over gloo, for tests."""
    nnodes: ParallelSize = 1
    """Number of machines that share the ranks of one engine."""
    node_rank: Annotated[int, Field(ge=0)] = 0
    """Index of this machine among them. Only node 0 serves requests."""
    dist_init_addr: Address | None = None
    """`HOST:PORT` at which node 0 waits for the others."""
    dist_timeout: Annotated[float, Field(gt=0, le=86400)] = 1800
    """Seconds for which ranks wait for one another at startup."""

    enable_eplb: bool = False
    """Expert parallel load balancing: move experts among the ranks, to even their load."""
    ep_num_redundant_experts: Annotated[int, Field(ge=0)] = 0
    """Extra slots in each MoE layer, for copies of its busiest experts."""
    eplb_rebalance_num_iterations: Count = 1000
    """Steps between two rebalances."""
    eplb_min_rebalancing_utilization_threshold: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Skip a rebalance if mean over maximum load, in the last 1,000 steps, is above this."""
    expert_distribution_recorder_mode: Literal["stat", "stat_approx"] | None = None
    """Count each expert's tokens, for the metrics and the recorder's routes. Both are exact."""

    enable_hierarchical_cache: bool = False
    """Offload every prefix's KV to host memory. By default, a GPU offloads those that recur."""
    disable_hierarchical_cache: bool = False
    """Turn the default KV offloading off."""
    hicache_ratio: Annotated[float, Field(gt=0, le=1000)] = 2.0
    """Size of the host cache, as a multiple of the KV cache on the device."""
    hicache_size: Annotated[float, Field(ge=0)] = 0
    """Size of the host cache in GB for each rank, which overrides the ratio."""
    hicache_storage_backend: Annotated[Literal["file"] | None, lower] = None
    """`file` also keeps prefixes on disk, where they outlive a restart."""
    hicache_storage_dir: Folder | None = None
    """Folder of the disk cache, which workers may share. Default: `cache` in the data folder."""
    hicache_storage_size: Annotated[float, Field(gt=0)] = 50
    """Maximum size of the disk cache, in GB."""
    hicache_storage_prefetch_policy: Annotated[PrefetchPolicyName, lower] = "timeout"
    """How long a request waits for the disk. `timeout`: while the disk is faster than prefill."""
    kv_events_config: KvEventsJson = KvEvents()
    """SGLang's JSON for publishing KV events on ZMQ: the blocks that are stored and evicted."""

    disaggregation_mode: Annotated[Literal["null", "prefill", "decode"], lower] = "null"
    """Prefill/decode disaggregation: run only one phase of each request, behind a gateway."""
    disaggregation_bootstrap_port: Annotated[int, Field(ge=1, le=65535)] = 8998
    """A prefill worker's port for KV transfer, on `--host`. Each further replica takes the next."""
    disaggregation_peer: list[Address] = []
    """`HOST:PORT` of a prefill worker that this decode worker may connect to. Repeatable."""
    disaggregation_secret: Key | None = None
    """A secret that both workers must have. It is never sent."""
    disaggregation_timeout: Annotated[float, Field(gt=0, le=3600)] = 120
    """Seconds to wait for a request to reach the other worker, and for each of its messages."""
    disaggregation_decode_enable_offload_kvcache: bool = False
    """A decode worker writes its KV to the disk cache, where the next turn's prefill finds it."""

    def with_expert_parallel_sizes(self) -> Self:
        """The settings with the parallel sizes that `--enable-expert-parallel` stands for."""
        if not self.enable_expert_parallel:
            return self
        sizes = {"tp_size": self.tp_size}
        if self.replicas > 1 and not self.attn_dp_size:
            world_size = self.tp_size * self.dp_size
            sizes = {"tp_size": world_size, "attn_dp_size": self.dp_size, "dp_size": 1}
        return self.model_copy(update=sizes | {"ep_size": self.ep_size or sizes["tp_size"]})

    def served_names(self, model_path: str) -> list[str]:
        """The model's name, and then its aliases."""
        return list(dict.fromkeys(filter(None, self.served_model_name))) or [model_path]

    @property
    def folders(self) -> DataFolder:
        return DataFolder(self.data_dir, self.shared_dir)

    @property
    def import_roots(self) -> list[Path]:
        return self.import_root or list(dict.fromkeys([self.data_dir, self.folders.shared]))

    @property
    def replicas(self) -> int:
        """The number of data-parallel engines."""
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def inference_needs_key(self) -> bool:
        return not (self.no_auth or self.open_inference)

    @property
    def offloads_kv(self) -> bool:
        """Whether a flag sends KV to host memory, through which it also goes to another worker."""
        return self.enable_hierarchical_cache or self.disaggregation_mode != "null"

    @property
    def offloads_kv_by_default(self) -> bool:
        """Whether no flag speaks for or against offloading. The engine may still find no room."""
        return not (
            self.offloads_kv
            or self.disable_hierarchical_cache
            or "enable_hierarchical_cache" in self.model_fields_set  # It was set to false.
            or self.disable_radix_cache
            or self.nnodes > 1  # Rank 0 watches only its own machine's memory.
        )

    @property
    def counts_expert_load(self) -> bool:
        return self.enable_eplb or self.expert_distribution_recorder_mode is not None

    @property
    def draft_length(self) -> int:
        """The maximum draft tokens of a sequence in a step."""
        steps = self.speculative_num_steps
        if self.speculative_num_draft_tokens:
            return min(steps or 64, self.speculative_num_draft_tokens - 1)
        return steps or (8 if self.speculative_algorithm == "NGRAM" else 4)

    @property
    def step_tokens(self) -> int | None:
        """The token budget of a step, or None if the engine is to choose it."""
        size = self.chunked_prefill_size
        if size == -1:
            return self.max_prefill_tokens
        if "max_prefill_tokens" in self.model_fields_set:
            return min(size or self.max_prefill_tokens, self.max_prefill_tokens)
        return size

    @property
    def database(self) -> str:
        """The database's URL, with any password."""
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.folders.database}"

    def telemetry(self, model_name: str = "") -> TelemetryConfig:
        mode = self.disaggregation_mode
        return TelemetryConfig(
            model_name=self.served_names(model_name)[0],
            log_level=self.log_level,
            http_log_level=self.log_level_http or self.log_level,
            json_logs=self.log_format == "json",
            decode_log_interval=self.decode_log_interval,
            slo_running_requests=self.max_running_requests_under_slo,
            trace=self.enable_trace,
            trace_endpoint=self.otlp_traces_endpoint,
            trace_content=self.trace_content,
            engine_type="unified" if mode == "null" else mode,
            replicas=self.replicas,
        )

    def public(self) -> dict[str, Any]:
        """The settings as JSON, without the secrets."""
        return self.model_dump(mode="json") | dict.fromkeys(SECRETS)


SECRETS = (
    "api_key",
    "admin_api_key",
    "metrics_api_key",
    "database_url",
    "disaggregation_secret",
    "oidc_client_secret",
)
