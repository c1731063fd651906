"""Deals the settings out to the components, each of which gets only its own."""

import os
import socket
import time

from appliance.config.admin import AdminConfig, ImportConfig, LocalKey
from appliance.config.engine import (
    AdapterConfig,
    EngineConfig,
    GrammarConfig,
    SpeculationConfig,
    UpdateConfig,
)
from appliance.config.front import FrontConfig, HttpConfig, RequestConfig, TextConfig
from appliance.config.model import DraftModel, ModelInfo
from appliance.config.places import DataFolder
from appliance.config.settings import Settings


def engine_config(
    settings: Settings, model: ModelInfo, vocabulary_file: str = "", draft: DraftModel | None = None
) -> EngineConfig:
    speculation = SpeculationConfig(settings.draft_length, draft)
    return EngineConfig(
        model=model,
        device=settings.device,
        gpu_id=settings.base_gpu_id,
        dtype=settings.dtype,
        kv_dtype=settings.kv_cache_dtype,
        compiles=settings.enable_torch_compile,
        dummy_weights=settings.load_format == "dummy",
        memory_fraction=settings.mem_fraction_static,
        max_total_tokens=settings.max_total_tokens,
        slots=settings.max_running_requests,
        step_tokens=settings.step_tokens,
        share_prefixes=not settings.disable_radix_cache,
        depth=1 if settings.disable_overlap_schedule else None,
        decode_graphs=not (settings.disable_cuda_graph or settings.disable_decode_cuda_graph),
        prompt_graphs=not (settings.disable_cuda_graph or settings.disable_prefill_cuda_graph),
        max_graph_rows=settings.cuda_graph_max_bs,
        warm_up=not settings.skip_server_warmup,
        adapters=_adapter_config(settings, model),
        updates=UpdateConfig(
            folder=str(DataFolder(settings.data_dir).weights),
            first_label=settings.weight_version,
            seconds=settings.weight_update_timeout,
            snapshots=settings.weight_snapshots,
        ),
        grammars=GrammarConfig(
            vocabulary_file, settings.grammar_timeout, settings.grammar_cache_bytes
        ),
        speculation=speculation if settings.speculative_algorithm else None,
        window_ratio=settings.swa_full_tokens_ratio,
        logs_routes=settings.enable_return_routed_experts,
    )


def _adapter_config(settings: Settings, model: ModelInfo) -> AdapterConfig:
    default, slots, rank = AdapterConfig(), settings.max_loras_per_batch, settings.max_lora_rank
    return AdapterConfig(
        folder=str(DataFolder(settings.data_dir).adapters),
        max_rank=rank or default.max_rank,
        slots=0 if model.spec.encoder or model.spec.is_foreign else slots,
        usual_rank=rank if rank and slots else min(rank or default.max_rank, default.usual_rank),
        max_on_host=settings.max_loaded_loras,
    )


def front_config(
    settings: Settings, name: str, model: ModelInfo, text: TextConfig | None
) -> FrontConfig:
    return FrontConfig(
        model=model,
        text=text,
        requests=RequestConfig(
            served_name=settings.served_model_name or name,
            model_path=name,
            preferred_sampling=settings.preferred_sampling_params,
            auto_truncate=settings.allow_auto_truncate,
            stream_interval=settings.stream_interval,
            incremental_streaming=settings.incremental_streaming_output,
            random_seed=settings.random_seed,
            returns_hidden_states=settings.enable_return_hidden_states,
            returns_routes=settings.enable_return_routed_experts,
            speculates=bool(settings.speculative_algorithm),
        ),
        http=HttpConfig(
            no_auth=settings.no_auth,
            trusted_networks=settings.trusted_network,
            allowed_origins=settings.allowed_origin,
            max_body_bytes=settings.max_body_bytes,
            vertex_path="/"
            + (os.environ.get("AIP_PREDICT_ROUTE") or "vertex_generate").lstrip("/"),
        ),
        max_queued=settings.max_queued_requests,
        watchdog_seconds=settings.watchdog_timeout,
        log_requests=settings.log_requests,
        log_requests_level=settings.log_requests_level,
        allow_pickled_tensors=settings.allow_pickled_tensors,
        public_settings=settings.public(),
        media_hosts=settings.allowed_media_host,
    )


def admin_config(
    settings: Settings, name: str, model: ModelInfo, keys: list[LocalKey], port: int
) -> AdminConfig:
    adapters = _adapter_config(settings, model)
    return AdminConfig(
        node=f"{socket.gethostname()}:{port}",
        started_at=time.time(),
        database_url=settings.database,
        local_keys=keys,
        served_name=settings.served_model_name or name,
        home=f"{socket.gethostname()}:{settings.data_dir}",
        update_seconds=settings.weight_update_timeout,
        watchdog_seconds=settings.watchdog_timeout,
        max_profiles=settings.max_profiles,
        response_seconds=settings.response_ttl,
        tenant_file_bytes=settings.max_tenant_file_bytes,
        imports=ImportConfig(
            model=model,
            model_path=name,
            base_names=["default", name, settings.served_model_name or name],
            roots=list(map(str, settings.import_root or [settings.data_dir])),
            at_start=settings.lora_paths,
            max_rank=0 if adapters.slots == 0 else adapters.max_rank,
            max_bytes=settings.max_adapter_bytes,
            max_versions=settings.max_adapter_versions,
        ),
    )
