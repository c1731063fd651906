"""The settings of `appliance serve`. Each is a flag, a variable and a key of the config file."""

from typing import Annotated, Any, Literal

from platformdirs import user_data_path
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from appliance.config.paths import DataFolder
from appliance.config.setting_types import (
    AdapterSource,
    Address,
    Algorithm,
    Count,
    DatabaseUrl,
    Dtype,
    Folder,
    Host,
    JsonObject,
    Key,
    KvDtype,
    KvEvents,
    KvEventsJson,
    LoadBalanceMethod,
    LogLevel,
    Network,
    Port,
    Quantization,
    Size,
    Url,
    chunk_size,
    lower,
)
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.plan import PAGE_SIZE

DEFAULT_GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
DEFAULT_CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(BaseModel):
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
    served_model_name: str | None = None
    """The name that requests use. Default: the model path."""
    revision: str | None = None
    """Branch, tag or commit of a Hub model."""
    download_dir: Folder | None = None
    """Where Hub models are kept. Default: Hugging Face's cache."""
    trust_remote_code: bool = False
    """Let the model's config and tokenizer run their own code."""
    load_format: Annotated[Literal["auto", "safetensors", "dummy"], lower] = "auto"
    """`dummy` makes random weights, for benchmarks."""
    json_model_override_args: JsonObject = {}
    """JSON that overrides keys of the model's config.json."""
    context_length: Count | None = None
    """Most tokens in a request, prompt and output together. Default: the model's."""
    device: Annotated[Literal["auto", "cuda", "cpu"], lower] = "auto"
    """Where the model runs. `auto` is the CPU only on a host that shows no GPU."""
    base_gpu_id: Annotated[int, Field(ge=0)] = 0
    """The first GPU."""
    dtype: Dtype = "auto"
    """`auto` is float32 on a CPU; on a GPU it is bfloat16, or float16 if the checkpoint is."""
    quantization: Quantization = None
    """`fp8` converts a 16-bit checkpoint as it loads. A quantized one is known by its config."""
    kv_cache_dtype: KvDtype = "auto"
    """An FP8 holds twice the tokens of 16 bits. `auto` is `--dtype`."""
    weight_version: str = "default"
    """The label of the weights that it starts with, which replies repeat."""

    host: str = "127.0.0.1"
    """Address of the data port."""
    port: Port = 30000
    """The data port; 0 takes a free one."""
    admin_host: str = "127.0.0.1"
    """Address of the admin port."""
    admin_port: Port = 30001
    """The admin API's port; 0 takes a free one."""
    public_url: Url | None = None
    """The data port's URL in the console's snippets. Default: the console's host, and `--port`."""
    grafana_url: Url | None = None
    """Where the console's link to Grafana leads."""
    grpc_port: Port | None = None
    """The gRPC data port, on `--host`; 0 takes a free one. Default: off."""
    database_url: DatabaseUrl | None = None
    """`postgresql://...` or `sqlite:///...`. Default: SQLite in the data folder."""
    data_dir: Folder = Field(default_factory=lambda: user_data_path("appliance"))
    """Keys, the SQLite file, profiles and kernel caches. Default: the user's data folder."""
    shared_dir: Folder | None = None
    """A fleet's one folder of adapters, files and snapshots. Default: they lie in `--data-dir`."""
    api_key: Key | None = None
    """The key for inference. Default: made on first start and kept in `api.key`."""
    admin_api_key: Key | None = None
    """The key for the admin API. Default: made on first start and kept in `admin.key`."""
    metrics_api_key: Key | None = None
    """A key with the scope `metrics`, for Prometheus."""
    no_auth: bool = False
    """The data port needs no key, control routes included. The admin port still does."""
    open_inference: bool = False
    """The data port needs no key for inference. Control routes still do."""
    trusted_network: list[Network] = []
    """A CIDR whose peers may call the data port with no key. Repeatable."""
    allowed_origin: list[str] = []
    """A browser origin that may call the data port. Repeatable."""
    allowed_media_host: list[Host] = []
    """A host whose URLs requests may name as media: `NAME`, `NAME:PORT` or `*.NAME`. Repeatable."""
    max_body_bytes: Count = 16 << 20
    """Larger requests get 413."""
    client_timeout: Annotated[float, Field(ge=0.1)] = 60
    """A client that sends or reads under 16 KiB in so many seconds, while we wait, is cut off."""
    drain_timeout: Annotated[float, Field(ge=0)] = 30
    """Seconds that running requests get to finish after SIGTERM."""
    watchdog_timeout: Annotated[float, Field(ge=1)] = 20
    """Seconds without progress until health fails. At thrice this, the engine is restarted."""
    skip_server_warmup: bool = False
    """Report ready before each kind of step has run once."""
    log_level: LogLevel = "info"
    """Level of our own logs."""
    log_level_http: LogLevel | None = None
    """`warning` drops the line for each call. Default: `--log-level`."""
    log_format: Annotated[Literal["text", "json"], lower] = "text"
    """`json` writes an object on each line."""
    decode_log_interval: Count = 40
    """Steps between two `Decode batch.` lines, or two `Prefill batch.` lines."""
    enable_trace: bool = False
    """Send traces over OTLP. Naming an endpoint, here or in OTEL_* variables, does too."""
    otlp_traces_endpoint: str | None = None
    """The collector. Default: what OTEL_* says, or localhost:4317."""
    trace_content: bool = False
    """Put prompts and outputs in traces."""
    max_running_requests_under_slo: Count | None = None
    """The batch at which the `utilization` metric is 1. Default: `--max-running-requests`."""
    log_requests: bool = False
    """Add details to each request's log line."""
    log_requests_level: Annotated[int, Field(ge=0, le=3)] = 0
    """0 adds its `rid`, 1 its sampling, 2 the start of the text, and 3 all of it."""
    max_profiles: Count = 20
    """Profiling sessions that are kept; older ones are deleted."""
    response_ttl: Annotated[float, Field(gt=0, le=1e9)] = 30 * 86400
    """Seconds for which a stored response is kept."""
    max_tenant_file_bytes: Count = 20 << 30
    """A tenant whose files hold this much can upload no more, and start no batch."""
    max_tenant_response_bytes: Count = 20 << 30
    """A tenant whose stored responses hold this much can store no more."""

    chat_template: str | None = None
    """A Jinja file, or the name of one of the tokenizer's templates or of a built-in one."""
    completion_template: str | None = None
    """How a `suffix` is set into a prompt. Default: chosen from the tokenizer."""
    tool_call_parser: str | None = None
    """The format of the model's tool calls. Default: chosen from its template."""
    reasoning_parser: str | None = None
    """The format of the model's thoughts, or `none`. Default: chosen from its template."""
    grammar_timeout: Annotated[float, Field(gt=0, le=600)] = 10
    """Seconds of CPU time in which a schema, pattern or grammar must compile."""
    grammar_cache_bytes: Count = 512 << 20
    """Memory for compiled grammars that no request is using."""
    is_embedding: bool = False
    """Embed with a model that could generate. Others are known by their files."""
    enable_return_hidden_states: bool = False
    """Let requests ask for the last layer's hidden states."""
    enable_return_routed_experts: bool = False
    """Let requests ask which experts each token went to."""
    skip_tokenizer_init: bool = False
    """Load no tokenizer: /generate takes and gives token ids only."""
    allow_special_tokens: bool = False
    """Read special tokens typed in a chat message as control tokens, not as text."""
    allow_auto_truncate: bool = False
    """Fit the context: drop a chat's oldest turns, cut other prompts, and lower `max_tokens`."""
    stream_interval: Count = 1
    """Least tokens in a streamed event, the first and last aside."""
    incremental_streaming_output: bool = False
    """/generate streams only what is new, not all so far."""
    sampling_defaults: Annotated[Literal["model", "openai"], lower] = "model"
    """`openai` ignores the sampling defaults of the model's generation_config.json."""
    preferred_sampling_params: JsonObject = {}
    """JSON of sampling defaults, which beat the model's."""
    random_seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """Seeds the seeds of requests that bring none."""

    import_root: list[Folder] = []
    """A folder from which API calls may name files. Repeatable. Default: our two folders."""
    lora_paths: list[AdapterSource] = []
    """Adapters to register at the start, each as `NAME=SOURCE` or `SOURCE`."""
    max_lora_rank: Annotated[int, Field(ge=1, le=4096)] | None = None
    """Largest rank of an adapter. Default: 256."""
    max_loras_per_batch: Annotated[int, Field(ge=0, le=4096)] | None = None
    """Adapters on the device at once; 0 sets no memory aside. Default: 128, if they fit."""
    max_loaded_loras: Count | None = None
    """Adapters in host memory. Default: what fits a quarter of the free memory."""
    max_adapter_bytes: Count = 4 << 30
    """Largest adapter, uploaded or unpacked."""
    max_adapter_versions: Count = 10
    """Versions that are kept of each adapter."""

    weight_update_timeout: Annotated[float, Field(gt=0, le=3000)] = 300
    """Seconds for a join, a broadcast, a transaction's next call, running requests, or a hold."""
    weight_snapshots: Annotated[int, Field(ge=0)] = 0
    """How many versions that came over the network are kept on disk, and so can be restored."""
    allow_pickled_tensors: bool = False
    """Let admin keys send SGLang's pickles of CUDA handles to /update_weights_from_tensor."""
    enable_memory_saver: bool = False
    """Only repeated in /server_info, where slime looks. Memory can always be released."""

    mem_fraction_static: Annotated[float, Field(gt=0, le=1)] | None = None
    """Weights and KV pool as a share of the device's memory. Default: from what is free."""
    max_total_tokens: Annotated[int, Field(ge=PAGE_SIZE)] | None = None
    """Size of the KV pool. Default: what fits."""
    swa_full_tokens_ratio: Annotated[float, Field(gt=0, le=1)] | None = None
    """The pool of sliding-window layers, as a share of that size. Default: up to a half."""
    disable_radix_cache: bool = False
    """Share no prefixes between requests."""
    max_running_requests: Count | None = None
    """Sequences in a batch. Default: 64 to 512 on a GPU, by its free memory; 64 on a CPU."""
    max_queued_requests: Annotated[int, Field(ge=0)] = 16384
    """Sequences that may wait; more get 503."""
    chunked_prefill_size: Annotated[int, AfterValidator(chunk_size)] | None = None
    """Tokens in a step; -1 is `--max-prefill-tokens`. Default: GPU 1,024 to 8,192; CPU 512."""
    max_prefill_tokens: Count = 16384
    """Upper bound on the tokens in a step, where it is given or chunking is off."""
    paced_step_size: Annotated[int, Field(ge=0)] | None = None
    """Tokens in a step while few requests decode; 0 paces none. Default: 512 up, on a GPU."""
    disable_overlap_schedule: bool = False
    """Finish each step before planning the next."""
    disable_cuda_graph: bool = False
    """Capture no CUDA graphs."""
    disable_decode_cuda_graph: bool = False
    """Capture no whole-step graphs for decoding."""
    disable_prefill_cuda_graph: bool = False
    """Capture no graphs for steps with prompts."""
    cuda_graph_max_bs: Count | None = None
    """Largest decode batch that gets a graph. Default: `--max-running-requests`."""
    enable_torch_compile: bool = False
    """Accepted, and has no effect: the engine has its own fused kernels."""
    enable_deterministic_inference: bool = False
    """Give the same bits whatever the batch, the chunks and the cache hold. For Hopper GPUs."""

    speculative_algorithm: Algorithm | None = None
    """Where drafts come from: the sequence's own text, a smaller model, EAGLE-3, or an MTP head."""
    speculative_draft_model_path: str | None = None
    """Hub id or folder of the smaller model, or of the head."""
    speculative_draft_model_revision: str | None = None
    """Branch, tag or commit of a draft model on the Hub."""
    speculative_num_steps: Annotated[int, Field(ge=1, le=64)] | None = None
    """Most drafts of a sequence in a step. Default: 8 for NGRAM, and otherwise 4."""
    speculative_num_draft_tokens: Annotated[int, Field(ge=2, le=1024)] | None = None
    """The same limit, plus one. The lower of the two holds."""

    tp_size: Size = 1
    """GPUs among which each layer is divided."""
    pp_size: Size = 1
    """Stages, each with some of the layers and `--tp-size` GPUs."""
    ep_size: Size | None = None
    """Parts of `--tp-size` with experts of their own. Default: 1, or all with `--enable-eplb`."""
    dp_size: Size = 1
    """Whole engines, each with GPUs of its own."""
    enable_dp_attention: bool = False
    """Read `--dp-size` as `--attn-dp-size`."""
    attn_dp_size: Size | None = None
    """Parts of `--tp-size` that attend to sequences of their own. Default: 1."""
    load_balance_method: LoadBalanceMethod = "cache_aware"
    """How a request finds its engine."""
    tokenizer_worker_num: Annotated[int, Field(ge=1, le=64)] = 1
    """Fronts: the processes that parse, tokenize and stream."""
    gpu_id_step: Annotated[int, Field(ge=0)] = 1
    """From one rank's GPU to the next. With 0 they share one, over gloo, which suits tests."""
    nnodes: Size = 1
    """Machines that share the ranks of one engine."""
    node_rank: Annotated[int, Field(ge=0)] = 0
    """Which of them this is. Only 0 serves requests."""
    dist_init_addr: Address | None = None
    """`HOST:PORT` at which node 0 waits for the others."""
    dist_timeout: Annotated[float, Field(gt=0, le=86400)] = 1800
    """Seconds for which ranks wait for one another at the start."""

    enable_eplb: bool = False
    """Move experts among the ranks, to even their load."""
    ep_num_redundant_experts: Annotated[int, Field(ge=0)] = 0
    """Room in each layer for copies of its busiest experts."""
    eplb_rebalance_num_iterations: Count = 1000
    """Steps between two rounds of moves."""
    eplb_min_rebalancing_utilization_threshold: Annotated[float, Field(ge=0, le=1)] = 1.0
    """Skip a round if the last 1,000 steps' mean load over the highest is above this."""
    expert_distribution_recorder_mode: Literal["stat", "stat_approx"] | None = None
    """Count each expert's tokens, for the metrics and the recorder's routes. Both are exact."""

    enable_hierarchical_cache: bool = False
    """Keep prefixes in host memory too."""
    hicache_ratio: Annotated[float, Field(gt=0, le=1000)] = 2.0
    """That memory, as a multiple of the KV pool."""
    hicache_size: Annotated[float, Field(ge=0)] = 0
    """The same in GB for each rank, which beats the ratio."""
    hicache_storage_backend: Annotated[Literal["file"] | None, lower] = None
    """`file` keeps prefixes on disk as well, from one start to the next."""
    hicache_storage_dir: Folder | None = None
    """Where. Workers may share it. Default: `cache` in the data folder."""
    hicache_storage_size: Annotated[float, Field(gt=0)] = 50
    """Most GB there."""
    kv_events_config: KvEventsJson = KvEvents()
    """SGLang's JSON, to publish on ZMQ what the cache stores and evicts."""

    disaggregation_mode: Annotated[Literal["null", "prefill", "decode"], lower] = "null"
    """Do one half of each request, behind a gateway."""
    disaggregation_bootstrap_port: Annotated[int, Field(ge=1, le=65535)] = 8998
    """Where a prefill worker hands KV over, on `--host`. Each further engine takes the next."""
    disaggregation_peer: list[Address] = []
    """`HOST:PORT` of a prefill worker that this decode worker may dial. Repeatable."""
    disaggregation_secret: Key | None = None
    """What both workers must know. It never travels."""
    disaggregation_timeout: Annotated[float, Field(gt=0, le=3600)] = 120
    """Seconds in which a request's partner must come, and for which it may be silent."""
    disaggregation_decode_enable_offload_kvcache: bool = False
    """A decode worker writes its KV to the disk tier, where a next turn's prefill finds it."""

    @property
    def folders(self) -> DataFolder:
        return DataFolder(self.data_dir, self.shared_dir)

    @property
    def replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def inference_needs_key(self) -> bool:
        return not (self.no_auth or self.open_inference)

    @property
    def offloads_kv(self) -> bool:
        """Whether KV blocks go to host memory, as they also do on their way to another worker."""
        return self.enable_hierarchical_cache or self.disaggregation_mode != "null"

    @property
    def counts_expert_load(self) -> bool:
        return self.enable_eplb or self.expert_distribution_recorder_mode is not None

    @property
    def draft_length(self) -> int:
        steps, tokens = self.speculative_num_steps, self.speculative_num_draft_tokens
        if tokens:
            return min(steps or 64, tokens - 1)
        return steps or (8 if self.speculative_algorithm == "NGRAM" else 4)

    @property
    def step_tokens(self) -> int | None:
        size = self.chunked_prefill_size
        if size == -1:
            return self.max_prefill_tokens
        if "max_prefill_tokens" in self.model_fields_set:
            return min(size or self.max_prefill_tokens, self.max_prefill_tokens)
        return size

    @property
    def database(self) -> str:
        if self.database_url:
            return self.database_url.get_secret_value()
        return f"sqlite:///{self.folders.database}"

    def telemetry(self, model_name: str = "") -> TelemetryConfig:
        return TelemetryConfig(
            model_name=self.served_model_name or model_name,
            log_level=self.log_level,
            http_log_level=self.log_level_http or self.log_level,
            json_logs=self.log_format == "json",
            decode_log_interval=self.decode_log_interval,
            slo_running_requests=self.max_running_requests_under_slo,
            trace=self.enable_trace,
            trace_endpoint=self.otlp_traces_endpoint,
            trace_content=self.trace_content,
            engine_type="unified"
            if self.disaggregation_mode == "null"
            else self.disaggregation_mode,
            replicas=self.replicas,
        )

    def public(self) -> dict[str, Any]:
        """The settings as JSON, without the secrets."""
        return self.model_dump(mode="json") | dict.fromkeys(SECRETS)


SECRETS = ("api_key", "admin_api_key", "metrics_api_key", "database_url", "disaggregation_secret")
