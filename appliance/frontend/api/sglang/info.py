"""The routes for health and metrics, and those that say what is being served."""

from typing import Any

from fastapi import Response

from appliance import __version__
from appliance.access.keys import Scope
from appliance.frontend.api.sglang.loads import replicas
from appliance.frontend.context import Frontend
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.replica import Replica
from appliance.telemetry.exposition import CONTENT_TYPE
from appliance.web.errors import unavailable
from appliance.web.routing import needs, new_router, public

router = new_router()
_GIB = 2**30


@router.get("/health", openapi_extra=public())
@router.get("/health_generate", openapi_extra=public())
@router.get("/ping", openapi_extra=public())
async def health(frontend: Frontend) -> Response:
    """200 once the engine is warm, while its loop makes progress and the server is not draining."""
    if unavailable_reason := frontend.service.unavailable_reason:
        raise unavailable(unavailable_reason)
    return Response()


@router.get("/ready", openapi_extra=public())
async def ready(frontend: Frontend) -> Response:
    """200 as /health does, but 503 while the engine's memory is released."""
    if frontend.service.engine.state.released:
        raise unavailable("the engine's memory is released")
    return await health(frontend)


@router.get("/metrics", openapi_extra=public())
def metrics(frontend: Frontend) -> Response:
    """Prometheus's text, with nothing about keys or tenants."""
    return Response(frontend.exposition.render(), media_type=CONTENT_TYPE)


@router.get("/liveness", openapi_extra=public())
async def liveness() -> Response:
    return Response()


@router.get("/model_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
@router.get("/get_model_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def model_info(frontend: Frontend) -> dict[str, Any]:
    config = frontend.config.requests
    settings = frontend.config.public_settings
    text = frontend.config.text
    engine = frontend.service.engine.info  # None while it starts.
    return {
        "model_path": config.model_path,
        "tokenizer_path": settings["tokenizer_path"] or config.model_path,
        "served_model_name": config.served_name,
        "is_generation": not frontend.config.model.pooling,
        "preferred_sampling_params": config.preferred_sampling or None,
        "weight_version": frontend.service.state.weight_version,
        "model_type": frontend.config.model.model_type,
        "architectures": frontend.config.model.architectures,
        "has_image_understanding": "image" in frontend.media.modalities,
        "has_audio_understanding": "audio" in frontend.media.modalities,
        "reasoning_parser": text.reasoning_format if text else None,
        "tool_call_parser": text.tool_format if text and not text.tool_call_warning else None,
        "tool_call_warning": (text.tool_call_warning or None) if text else None,
        "load_format": settings["load_format"],
        "quantization_methods": engine.quantization_methods if engine else None,
        "disaggregation_mode": frontend.config.disaggregation_mode,
    }


@router.get("/version", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def version() -> dict[str, str]:
    return {"version": __version__}


@router.get("/server_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
@router.get("/get_server_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def server_info(frontend: Frontend) -> dict[str, Any]:
    engine = frontend.service.info
    settings = frontend.config.public_settings
    is_prefill = frontend.config.disaggregation_mode == "prefill"
    port = settings["disaggregation_bootstrap_port"] if is_prefill else None
    # Gateways take `dp_size` for the ranks that a request can be pinned to.
    num_replicas = len(frontend.service.engine.replicas)
    return {
        **settings,
        **await model_info(frontend),
        "dp_size": num_replicas,
        "attn_dp_size": attention_dp_size(settings),
        "ep_size": settings["ep_size"] or (settings["tp_size"] if settings["enable_eplb"] else 1),
        "disaggregation_bootstrap_port": port,
        "kv_events": _kv_events(settings["kv_events_config"], num_replicas),
        "device": engine.device,
        "dtype": engine.dtype,
        "context_length": frontend.config.model.context_length,
        "max_running_requests": engine.max_running_requests,
        "chunked_prefill_size": engine.chunked_prefill_size,
        "paced_step_size": engine.paced_step_size,
        "paced_step_ms": engine.paced_step_seconds and round(1e3 * engine.paced_step_seconds, 1),
        "page_size": PAGE_SIZE,
        "max_total_num_tokens": engine.max_total_tokens,
        "max_req_input_len": engine.max_request_tokens - 1,
        "version": __version__,
        "internal_states": [
            _internal_state(frontend, replica, info) for replica, info in replicas(frontend)
        ],
    }


def attention_dp_size(settings: dict[str, Any]) -> int:
    """The number of DP-attention ranks that the settings give. 1 is no DP attention."""
    implied = settings["dp_size"] if settings["enable_dp_attention"] else 1
    return int(settings["attn_dp_size"] or implied)


def _internal_state(frontend: Frontend, replica: Replica, info: EngineInfo) -> dict[str, Any]:
    load = replica.load
    rates = replica.rates
    state = {
        "last_gen_throughput": rates.tokens_per_second,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.kv_tokens_in_use,
        "num_cached_tokens": load.kv_tokens_cached,
        "num_host_tokens": rates.host_tokens,
        "num_adapters_in_use": load.adapters_in_use,
        "memory_usage": {
            "weight": round(info.weight_bytes / _GIB, 2),
            "kvcache": round(info.kv_bytes / _GIB, 2),
            "graph": round(info.graph_bytes / _GIB, 2),
            "token_capacity": info.max_total_tokens,
        },
    }
    if frontend.config.requests.speculates:
        state["avg_spec_accept_length"] = rates.overall_accept_length
    return state


def _kv_events(given: dict[str, Any], num_replicas: int) -> dict[str, Any] | None:
    """Where KV events are published. None unless another machine can subscribe."""
    if given["publisher"] == "null" or not given["endpoint"].startswith("tcp://"):
        return None
    host, _, port = given["endpoint"].removeprefix("tcp://").rpartition(":")
    return {
        "publisher": given["publisher"],
        "endpoint_host": host,
        "endpoint_port_base": int(port),
        "topic": given["topic"],
        "block_size": PAGE_SIZE,
        "dp_size": num_replicas,
    }
