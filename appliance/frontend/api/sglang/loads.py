"""/v1/loads and /get_load: each replica's load, as trainers and gateways poll it."""

from datetime import UTC, datetime
from typing import Any, Literal

from fastapi.responses import PlainTextResponse

from appliance import __version__
from appliance.access.keys import Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.frontend.inputs.replica_routing import check_rank
from appliance.protocol.messages import EngineInfo
from appliance.protocol.replica import Replica
from appliance.web.errors import invalid
from appliance.web.routing import needs, new_router

router = new_router()
LOAD_READERS = needs(Scope.INFERENCE, Scope.WEIGHTS, Scope.METRICS)
_SECTIONS = "all core memory lora queues spec speculative disagg disaggregation"
_LONG_NAMES = {"spec": "speculative", "disagg": "disaggregation"}


@router.get("/v1/loads", openapi_extra=LOAD_READERS)
async def loads(
    frontend: Frontend,
    dp_rank: int | None = None,
    include: str = "all",
    format: Literal["json", "prometheus"] = "json",
) -> Any:
    """Returns an entry for each replica. A section of a feature that is off is left out."""
    wanted = {_LONG_NAMES.get(name, name) for name in include.replace(",", " ").split()}
    if unknown := sorted(wanted - set(_SECTIONS.split())):
        raise invalid("include", f"{unknown[0][:40]!r} is not one of: {_SECTIONS}")
    chosen = replicas(frontend)
    if dp_rank is not None:
        check_rank("dp_rank", dp_rank, len(chosen))
        chosen = [chosen[dp_rank]]
    cores = {replica.number: _core_section(frontend, replica, info) for replica, info in chosen}
    if format == "prometheus":
        lines = [
            f'sglang_{name}{{dp_rank="{rank}"}} {core[name]}\n'
            for name in next(iter(cores.values()))
            for rank, core in cores.items()
        ]
        return PlainTextResponse("".join(lines))
    entries = []
    for replica, info in chosen:
        sections = _optional_sections(frontend, replica, info)
        if "all" not in wanted:
            sections = {name: section for name, section in sections.items() if name in wanted}
        entries.append({"dp_rank": replica.number} | cores[replica.number] | sections)
    return {"timestamp": datetime.now(UTC).isoformat(), "version": __version__, "loads": entries}


@router.get("/get_load", openapi_extra=LOAD_READERS)
async def get_load(frontend: Frontend) -> list[dict[str, float]]:
    return [
        {
            "dp_rank": replica.number,
            "num_reqs": replica.load.running + replica.load.waiting,
            "num_waiting_reqs": replica.load.waiting,
            "num_tokens": _core_section(frontend, replica, info)["num_total_tokens"],
        }
        for replica, info in replicas(frontend)
    ]


def replicas(frontend: FrontendContext) -> list[tuple[Replica, EngineInfo]]:
    """Each replica with its info. One that has not been heard from is taken to be like the rest."""
    frontend.service.require_started()
    all_replicas = frontend.service.engine.replicas
    known_info = next(replica.info for replica in all_replicas if replica.info)
    return [(replica, replica.info or known_info) for replica in all_replicas]


def _core_section(
    frontend: FrontendContext, replica: Replica, info: EngineInfo
) -> dict[str, float]:
    load = replica.load
    rates = replica.rates
    waiting_tokens = rates.waiting_tokens if load.waiting else 0
    slo = frontend.config.public_settings["max_running_requests_under_slo"]
    return {
        "num_running_reqs": load.running,
        "num_waiting_reqs": load.waiting,
        "num_waiting_uncached_tokens": waiting_tokens,
        "num_used_tokens": load.kv_tokens_in_use,
        "num_total_tokens": load.kv_tokens_in_use + waiting_tokens,
        "max_total_num_tokens": info.max_total_tokens,
        "max_running_requests": info.max_running_requests,
        "token_usage": load.usage(info),
        "gen_throughput": rates.tokens_per_second,
        "cache_hit_rate": rates.cache_hit_rate,
        "utilization": max(
            load.running / (slo or info.max_running_requests), load.usage(info) / 0.9
        ),
    }


def _optional_sections(
    frontend: FrontendContext, replica: Replica, info: EngineInfo
) -> dict[str, Any]:
    load = replica.load
    rates = replica.rates
    sections: dict[str, Any] = {
        "memory": {
            "weight_gb": info.weight_bytes / 2**30,
            "kv_cache_gb": info.kv_bytes / 2**30,
            "graph_gb": info.graph_bytes / 2**30,
            "token_capacity": info.max_total_tokens,
        },
        "lora": {
            "slots_used": load.adapters_in_use,
            "slots_total": info.adapter_slots,
            "utilization": load.adapters_in_use / (info.adapter_slots or 1),
        },
        "queues": {
            "waiting": load.waiting,
            "grammar": rates.compiling,
            "paused": load.running + load.waiting if replica.state.paused else 0,
            "retracted": rates.preemptions,
        },
    }
    if frontend.config.requests.speculates:
        sections["speculative"] = {"accept_length": rates.accept_length}
    mode = frontend.config.disaggregation_mode
    if mode != "null":
        transfer_queue = "prefill_inflight" if mode == "prefill" else "decode_transfer"
        sections["disaggregation"] = {
            "mode": mode,
            f"{mode}_prealloc_queue_reqs": rates.awaiting_partner,
            f"{transfer_queue}_queue_reqs": rates.transferring,
        }
    return sections
