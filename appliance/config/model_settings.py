"""The settings of a model that is added beside the default one."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import msgspec
from pydantic import ValidationError

from appliance.config.errors import StartError, first_line
from appliance.config.ranks import local_ranks
from appliance.config.settings import Settings

# What a model may set for itself. None of them runs code or names a path.
MODEL_SETTINGS = (
    *("context_length", "dtype", "quantization", "kv_cache_dtype", "load_format"),
    *("is_embedding", "language_model_only", "model_impl", "skip_tokenizer_init"),
    *("tool_call_parser", "reasoning_parser", "default_chat_template_kwargs"),
    *("sampling_defaults", "preferred_sampling_params", "allow_auto_truncate"),
    *("max_total_tokens", "max_running_requests", "max_queued_requests", "chunked_prefill_size"),
    *("max_lora_rank", "max_loras_per_batch", "disable_radix_cache", "disable_cuda_graph"),
    *("speculative_algorithm", "speculative_num_steps", "enable_deterministic_inference"),
    *("tp_size", "ep_size", "skip_server_warmup", "weight_version"),
)
# What every model takes from the appliance's own settings. All else is at its default.
_INHERITED = (
    *("device", "data_dir", "shared_dir", "import_root", "tokenizer_worker_num", "gpu_id_step"),
    *("watchdog_timeout", "weight_update_timeout", "dist_timeout", "allowed_media_host"),
    *("grammar_timeout", "grammar_cache_bytes", "max_adapter_bytes", "max_adapter_versions"),
    *("log_level", "log_format", "decode_log_interval", "trace_content", "max_body_bytes"),
    *("stream_interval", "incremental_streaming_output", "schedule_low_priority_values_first"),
    *("max_queued_requests", "max_tenant_response_bytes", "skip_server_warmup"),
)


def checked_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    """A model's own settings as JSON, by their usual names. Raises `StartError` for a bad one."""
    named = {name.lstrip("-").replace("-", "_"): value for name, value in values.items()}
    for name in named.keys() - MODEL_SETTINGS:
        close = [] if name in Settings.model_fields else get_close_matches(name, MODEL_SETTINGS, 1)
        advice = f"did you mean {close[0]}?" if close else f"use {', '.join(MODEL_SETTINGS)}"
        raise StartError(f"{name[:80]!r} is not a setting that a model may have: {advice}")
    given = {name: value for name, value in named.items() if value is not None}
    try:
        settings = Settings(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        raise StartError(
            f"{fault['loc'][0]}: {fault['msg'].removeprefix('Value error, ')}"
        ) from None
    try:
        local_ranks(settings)
    except StartError as error:
        raise StartError(with_setting_names(str(error))) from None
    checked = settings.model_dump(mode="json", include=set(given))
    for name, value in checked.items():
        try:
            msgspec.msgpack.encode(value)  # As it will be, on its way to the other processes.
        except (OverflowError, UnicodeError, RecursionError) as error:
            raise StartError(f"{name}: {first_line(error)}") from None
    return checked


def inherited_settings(appliance: Settings) -> dict[str, Any]:
    """The appliance's part of each added model's settings, as JSON. It holds no secret."""
    inherited = appliance.model_dump(mode="json", include=set(_INHERITED))
    return inherited | {"disable_hierarchical_cache": True}  # The default model alone offloads.


def check_listed_models(appliance: Settings) -> None:
    """Raises `StartError` for a fault in the config file's `models`."""
    names = [name for entry in appliance.models for name in (entry.name, *entry.aliases)]
    for entry in appliance.models:
        try:
            checked_settings(entry.settings)
        except StartError as error:
            raise StartError(f"models: {entry.name}: {error}") from None
    for name in names:
        if names.count(name) > 1:
            raise StartError(f"models: the name {name!r} comes twice")


def with_setting_names(message: str) -> str:
    """A message about an added model, with its settings in place of the flags of that name."""

    def rename(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return name if name in MODEL_SETTINGS else flag[0]

    return re.sub(r"(?<!\S)--([a-z-]+)", rename, message)
