"""Health, and what is being served."""

from typing import Any

from fastapi import Response

from appliance import __version__
from appliance.access.keys import Scope
from appliance.frontend.context import Front
from appliance.protocol.plan import PAGE_SIZE
from appliance.telemetry.exposition import CONTENT_TYPE
from appliance.web.errors import unavailable
from appliance.web.routing import needs, new_router, public

router = new_router()
_GIB = 2**30


@router.get("/health", openapi_extra=public())
@router.get("/health_generate", openapi_extra=public())
@router.get("/ping", openapi_extra=public())
async def health(front: Front) -> Response:
    """200 once the engine is warm, while its loop makes progress and the server is not draining."""
    if obstacle := front.service.obstacle:
        raise unavailable(obstacle)
    return Response()


@router.get("/ready", openapi_extra=public())
async def ready(front: Front) -> Response:
    """As /health, but 503 while memory is released."""
    if front.service.engine.state.released:
        raise unavailable("the engine's memory is released")
    return await health(front)


@router.get("/metrics", openapi_extra=public())
def metrics(front: Front) -> Response:
    """Prometheus's text, with nothing about keys or tenants."""
    return Response(front.exposition.render(), media_type=CONTENT_TYPE)


@router.get("/liveness", openapi_extra=public())
async def liveness() -> Response:
    return Response()


@router.get("/model_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
@router.get("/get_model_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def model_info(front: Front) -> dict[str, Any]:
    config, settings, text = front.config.requests, front.config.public_settings, front.config.text
    return {
        "model_path": config.model_path,
        "tokenizer_path": settings["tokenizer_path"] or config.model_path,
        "served_model_name": config.served_name,
        "is_generation": not front.config.model.pooling,
        "preferred_sampling_params": config.preferred_sampling or None,
        "weight_version": front.service.state.weight_version,
        "model_type": front.config.model.model_type,
        "architectures": front.config.model.architectures,
        "has_image_understanding": "image" in front.media.modalities,
        "has_audio_understanding": "audio" in front.media.modalities,
        "reasoning_parser": text.thought_format if text else None,
        "tool_call_parser": text.tool_format if text else None,
        "load_format": settings["load_format"],
        "disaggregation_mode": "null",
    }


@router.get("/server_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
@router.get("/get_server_info", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS))
async def server_info(front: Front) -> dict[str, Any]:
    engine, load = front.service.info, front.service.engine.load
    state = {
        "last_gen_throughput": front.service.engine.rates.tokens_per_second,
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_used_tokens": load.kv_tokens_in_use,
        "num_cached_tokens": load.kv_tokens_cached,
        "num_adapters_in_use": load.adapters_in_use,
        "memory_usage": {
            "weight": round(engine.weight_bytes / _GIB, 2),
            "kvcache": round(engine.kv_bytes / _GIB, 2),
            "graph": round(engine.graph_bytes / _GIB, 2),
            "token_capacity": engine.max_total_tokens,
        },
    }
    if front.config.requests.speculates:
        state["avg_spec_accept_length"] = front.service.engine.rates.overall_accept_length
    return {
        **front.config.public_settings,
        **await model_info(front),
        **dict.fromkeys(["tp_size", "dp_size", "pp_size", "ep_size"], 1),
        "disaggregation_bootstrap_port": None,
        "device": engine.device,
        "dtype": engine.dtype,
        "context_length": front.config.model.context_length,
        "max_running_requests": engine.max_running_requests,
        "chunked_prefill_size": engine.chunked_prefill_size,
        "page_size": PAGE_SIZE,
        "max_total_num_tokens": engine.max_total_tokens,
        "max_req_input_len": engine.max_request_tokens - 1,
        "version": __version__,
        "internal_states": [state],
    }
