"""The load, as trainers and gateways poll it."""

from datetime import UTC, datetime
from typing import Any, Literal

from fastapi.responses import PlainTextResponse

from appliance import __version__
from appliance.access.keys import Scope
from appliance.frontend.context import Front, FrontContext
from appliance.web.errors import invalid
from appliance.web.routing import needs, new_router

router = new_router()
_ANY = needs(Scope.INFERENCE, Scope.WEIGHTS, Scope.METRICS)
_SECTIONS = "all core memory lora queues spec speculative disagg disaggregation"


@router.get("/v1/loads", openapi_extra=_ANY)
async def loads(
    front: Front,
    dp_rank: int = 0,
    include: str = "all",
    format: Literal["json", "prometheus"] = "json",
) -> Any:
    """A section of a feature that is off is left out."""
    if dp_rank:
        raise invalid("dp_rank", "there is only rank 0")
    wanted = set(include.replace(",", " ").split())
    if unknown := sorted(wanted - set(_SECTIONS.split())):
        raise invalid("include", f"{unknown[0][:40]!r} is not one of: {_SECTIONS}")
    core = _core(front)
    if format == "prometheus":
        lines = [f'sglang_{name}{{dp_rank="0"}} {value}\n' for name, value in core.items()]
        return PlainTextResponse("".join(lines))
    info, load = front.service.info, front.service.engine.load
    sections = {
        "memory": {
            "weight_gb": info.weight_bytes / 2**30,
            "kv_cache_gb": info.kv_bytes / 2**30,
            "graph_gb": info.graph_bytes / 2**30,
            "token_capacity": info.max_total_tokens,
        },
        "lora": {"slots_used": load.adapters_in_use, "slots_total": info.adapter_slots},
        "queues": {"waiting": load.waiting},
    }
    if front.config.requests.speculates:
        sections["speculative"] = {"accept_length": front.service.engine.rates.accept_length}
        wanted |= {"speculative"} if "spec" in wanted else set()
    chosen = {name: values for name, values in sections.items() if wanted & {name, "all"}}
    now = datetime.now(UTC).isoformat()
    return {"timestamp": now, "version": __version__, "loads": [{"dp_rank": 0} | core | chosen]}


@router.get("/get_load", openapi_extra=_ANY)
async def get_load(front: Front) -> list[dict[str, float]]:
    core = _core(front)
    waiting, tokens = core["num_waiting_reqs"], core["num_total_tokens"]
    total = core["num_running_reqs"] + waiting
    return [{"dp_rank": 0, "num_reqs": total, "num_waiting_reqs": waiting, "num_tokens": tokens}]


def _core(front: FrontContext) -> dict[str, float]:
    info, engine = front.service.info, front.service.engine
    load, usage = engine.load, engine.load.usage(info)
    waiting_tokens = engine.rates.waiting_tokens if load.waiting else 0
    return {
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_waiting_uncached_tokens": waiting_tokens,
        "num_used_tokens": load.kv_tokens_in_use,
        "num_total_tokens": load.kv_tokens_in_use + waiting_tokens,
        "max_total_num_tokens": info.max_total_tokens,
        "max_running_requests": info.max_running_requests,
        "token_usage": usage,
        "gen_throughput": engine.rates.tokens_per_second,
        "cache_hit_rate": engine.rates.cache_hit_rate,
        "utilization": front.exposition.utilization(info),
    }
