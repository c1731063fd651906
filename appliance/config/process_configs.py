"""Builds each process's config from the settings, so that no component reads a flag."""

import logging
import os
import socket
import time

from msgspec.structs import replace

from appliance.config.admin import AdminConfig, ImportConfig, LocalKey
from appliance.config.cache_groups import StateLimits
from appliance.config.engine import (
    MIN_REQUEST_TOKENS,
    AdapterConfig,
    EngineConfig,
    GrammarConfig,
    SpeculationConfig,
    UpdateConfig,
)
from appliance.config.frontend import FrontendConfig, HttpConfig, RequestConfig, TextConfig
from appliance.config.kv_sharing import EventsConfig, KVTransferConfig, OffloadConfig
from appliance.config.layout import adaptable_modules
from appliance.config.model import DraftModel, ModelInfo
from appliance.config.oidc import oidc_config
from appliance.config.parallel import BalanceConfig, RendezvousConfig
from appliance.config.paths import Paths
from appliance.config.ranks import Rank
from appliance.config.settings import Settings
from appliance.protocol.replica_router import ReplicaRouting
from appliance.protocol.supervisor_status import DEFAULT_MODEL

log = logging.getLogger(__name__)


def engine_config(
    settings: Settings, model: ModelInfo, vocabulary_file: str = "", draft: DraftModel | None = None
) -> EngineConfig:
    """The part of the engine's config that all ranks share. `rank_config` completes it."""
    speculation = SpeculationConfig(settings.draft_length, draft)
    if settings.enable_torch_compile:
        log.warning("--enable-torch-compile has no effect: the engine has its own fused kernels")
    return EngineConfig(
        model=model,
        device=settings.device,
        gpu_id=settings.base_gpu_id,
        dtype=settings.dtype,
        kv_dtype=settings.kv_cache_dtype,
        is_deterministic=settings.enable_deterministic_inference,
        dummy_weights=settings.load_format == "dummy",
        memory_fraction=settings.mem_fraction_static,
        memory_utilization=settings.gpu_memory_utilization,
        min_request_tokens=settings.context_length or MIN_REQUEST_TOKENS,
        max_total_tokens=settings.max_total_tokens,
        slots=settings.max_running_requests,
        step_tokens=settings.step_tokens,
        pace=settings.paced_step_size,
        share_prefixes=not settings.disable_radix_cache,
        depth=1 if settings.disable_overlap_schedule else None,
        decode_graphs=not (settings.disable_cuda_graph or settings.disable_decode_cuda_graph),
        prompt_graphs=not (settings.disable_cuda_graph or settings.disable_prefill_cuda_graph),
        max_graph_rows=settings.cuda_graph_max_bs,
        warm_up=not settings.skip_server_warmup,
        adapters=_adapter_config(settings, model),
        updates=UpdateConfig(
            folder=str(settings.folders.weights),
            first_label=settings.weight_version,
            seconds=settings.weight_update_timeout,
            snapshots=settings.weight_snapshots,
            snapshot_folder=str(settings.folders.snapshots),
        ),
        grammars=GrammarConfig(
            vocabulary_file, settings.grammar_timeout, settings.grammar_cache_bytes
        ),
        speculation=speculation if settings.speculative_algorithm else None,
        swa_full_tokens_ratio=settings.swa_full_tokens_ratio,
        state_limits=StateLimits(
            memory_ratio=settings.mamba_full_memory_ratio, max_states=settings.max_mamba_cache_size
        ),
        records_routed_experts=settings.enable_return_routed_experts,
        balance=_balance_config(settings),
        offload=_offload_config(settings),
        kv_transfer=_kv_transfer_config(settings),
        events=_events_config(settings),
    )


def rank_config(
    engine: EngineConfig, settings: Settings, paths: Paths, rank: Rank, num_local_ranks: int
) -> EngineConfig:
    """The config of one rank's process."""
    remote_address = settings.dist_init_addr if settings.nnodes > 1 else None
    rendezvous = RendezvousConfig(
        address=remote_address or paths.rendezvous(rank.replica),
        is_remote=remote_address is not None,
        timeout_seconds=settings.dist_timeout,
        shares_gpu=settings.gpu_id_step == 0,
        num_local_ranks=num_local_ranks,
    )
    return replace(
        engine,
        gpu_id=rank.gpu_id,
        replica=rank.replica,
        parallel=rank.parallel,
        rendezvous=rendezvous,
    )


def _balance_config(settings: Settings) -> BalanceConfig | None:
    if not settings.counts_expert_load:
        return None
    folder = os.environ.get("SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR")
    return BalanceConfig(
        folder=folder or str(settings.folders.experts),
        interval=settings.eplb_rebalance_num_iterations if settings.enable_eplb else 0,
        threshold=settings.eplb_min_rebalancing_utilization_threshold,
    )


def _offload_config(settings: Settings) -> OffloadConfig | None:
    if settings.offloads_kv_by_default:
        return OffloadConfig(ratio=settings.hicache_ratio, is_automatic=True)
    if not settings.offloads_kv:
        return None
    disk_folder = settings.hicache_storage_dir or settings.folders.cache
    is_decode_worker = settings.disaggregation_mode == "decode"
    return OffloadConfig(
        ratio=settings.hicache_ratio if settings.enable_hierarchical_cache else None,
        host_bytes=int(settings.hicache_size * 1e9),
        folder=str(disk_folder) if settings.hicache_storage_backend else "",
        disk_bytes=int(settings.hicache_storage_size * 1e9),
        prefetch_policy=settings.hicache_storage_prefetch_policy,
        saves_pages=not is_decode_worker or settings.disaggregation_decode_enable_offload_kvcache,
    )


def _kv_transfer_config(settings: Settings) -> KVTransferConfig | None:
    if settings.disaggregation_mode == "null":
        return None
    secret = settings.disaggregation_secret
    return KVTransferConfig(
        mode=settings.disaggregation_mode,
        host=settings.host,
        port=settings.disaggregation_bootstrap_port,
        peers=settings.disaggregation_peer,
        secret=secret.get_secret_value() if secret else "",
        timeout_seconds=settings.disaggregation_timeout,
        num_replicas=settings.replicas,
    )


def _events_config(settings: Settings) -> EventsConfig | None:
    events = settings.kv_events_config
    if events.publisher == "null":
        # gRPC clients can subscribe to the events, through a frontend.
        return None if settings.grpc_port is None else EventsConfig()
    return EventsConfig(
        endpoint=events.endpoint,
        replay_endpoint=events.replay_endpoint or "",
        load_endpoint=events.load_endpoint or "",
        bind=events.bind,
        topic=events.topic,
        buffer_steps=events.buffer_steps,
        hwm=events.hwm,
        as_arrays=events.encoding == "arrays",
    )


def _adapter_config(settings: Settings, model: ModelInfo) -> AdapterConfig:
    default = AdapterConfig()
    max_rank = settings.max_lora_rank or default.max_rank
    if settings.max_lora_rank and settings.max_loras_per_batch:
        usual_rank = max_rank  # With both flags, that many adapters of that rank must fit.
    else:
        usual_rank = min(max_rank, default.usual_rank)
    supports_lora = bool(adaptable_modules(model.spec))
    return AdapterConfig(
        folder=str(settings.folders.adapters),
        max_rank=max_rank,
        slots=settings.max_loras_per_batch if supports_lora else 0,
        usual_rank=usual_rank,
        max_on_host=settings.max_loaded_loras,
    )


def frontend_config(
    settings: Settings,
    *,
    model_path: str,
    model: ModelInfo,
    text: TextConfig | None,
    grpc_address: str,
) -> FrontendConfig:
    """The config that all frontend processes share."""
    vertex_route = os.environ.get("AIP_PREDICT_ROUTE") or "vertex_generate"
    served_name, *aliases = settings.served_names(model_path)
    return FrontendConfig(
        model=model,
        text=text,
        requests=RequestConfig(
            served_name=served_name,
            aliases=aliases,
            low_priority_first=settings.schedule_low_priority_values_first,
            model_path=model_path,
            preferred_sampling=settings.preferred_sampling_params,
            auto_truncate=settings.allow_auto_truncate,
            stream_interval=settings.stream_interval,
            incremental_streaming=settings.incremental_streaming_output,
            random_seed=settings.random_seed,
            returns_hidden_states=settings.enable_return_hidden_states,
            returns_routed_experts=settings.enable_return_routed_experts,
            speculates=bool(settings.speculative_algorithm),
        ),
        http=HttpConfig(
            no_auth=settings.no_auth,
            open_inference=settings.open_inference,
            trusted_networks=settings.trusted_network,
            allowed_origins=settings.allowed_origin,
            max_body_bytes=settings.max_body_bytes,
            client_seconds=settings.client_timeout,
            vertex_path="/" + vertex_route.lstrip("/"),
        ),
        max_queued=settings.max_queued_requests,
        watchdog_seconds=settings.watchdog_timeout,
        log_requests=settings.log_requests,
        log_requests_level=settings.log_requests_level,
        allow_pickled_tensors=settings.allow_pickled_tensors,
        public_settings=settings.public(),
        tenant_response_bytes=settings.max_tenant_response_bytes,
        media_hosts=settings.allowed_media_host,
        num_frontends=settings.tokenizer_worker_num,
        grpc_address=grpc_address,
        routing=ReplicaRouting(
            method=settings.load_balance_method, is_shared=settings.tokenizer_worker_num > 1
        ),
        disaggregation_mode=settings.disaggregation_mode,
        peers=settings.disaggregation_peer,
    )


def admin_config(
    settings: Settings,
    *,
    model_path: str,
    model: ModelInfo,
    local_keys: list[LocalKey],
    admin_port: int,
    data_url: str,
    example_route: str,
) -> AdminConfig:
    """The config of the admin process."""
    return AdminConfig(
        node=f"{socket.gethostname()}:{admin_port}",
        started_at=time.time(),
        database_url=settings.database,
        local_keys=local_keys,
        served_name=settings.served_names(model_path)[0],
        stable_node=f"{socket.gethostname()}:{settings.data_dir}",
        update_seconds=settings.weight_update_timeout,
        watchdog_seconds=settings.watchdog_timeout,
        max_profiles=settings.max_profiles,
        response_seconds=settings.response_ttl,
        tenant_file_bytes=settings.max_tenant_file_bytes,
        imports=import_config(settings, model_path, model),
        listed_models=[entry.model_dump() for entry in settings.models],
        is_in_fleet=settings.shared_dir is not None,
        num_frontends=settings.tokenizer_worker_num,
        data_url=data_url,
        public_url=settings.public_url,
        console_url=settings.console_url,
        oidc=oidc_config(settings),
        grafana_url=settings.grafana_url,
        currency=settings.currency,
        example_route=example_route,
    )


def import_config(settings: Settings, model_path: str, model: ModelInfo) -> ImportConfig:
    adapters = _adapter_config(settings, model)
    return ImportConfig(
        model=model,
        model_path=model_path,
        base_names=[DEFAULT_MODEL, model_path, *settings.served_names(model_path)],
        roots=[str(root) for root in settings.import_roots],
        startup_adapters=settings.lora_paths,
        max_rank=0 if adapters.slots == 0 else adapters.max_rank,
        max_bytes=settings.max_adapter_bytes,
        max_versions=settings.max_adapter_versions,
    )
