"""Merges the figures and command results of several replicas into one."""

from statistics import fmean
from typing import Any

from msgspec.structs import replace

from appliance.protocol.commands import (
    Action,
    FlushCache,
    LocateAdapters,
    RecordExperts,
    RefusedError,
)
from appliance.protocol.messages import EngineInfo, Load, Rates
from appliance.protocol.weights import CheckWeights, ListGroups, ReleaseMemory

_SUMMED_CAPACITIES = (
    "max_total_tokens",
    "max_running_requests",
    "host_tokens",
    "adapter_slots",
    "max_snapshots",
)
_AVERAGED_RATES = ("cache_hit_rate", "accept_length", "overall_accept_length")
_GROUP_STATUSES_WORST_FIRST = ("lost", "failed", "joining", "ready")


def merge_infos(infos: list[EngineInfo]) -> EngineInfo:
    """Sums the capacities. A request must fit any replica, and byte sizes stay the first's."""
    if len(infos) == 1:
        return infos[0]
    capacities: dict[str, Any] = {
        name: sum(getattr(info, name) for info in infos) for name in _SUMMED_CAPACITIES
    }
    max_request_tokens = min(info.max_request_tokens for info in infos)
    capacities["group_tokens"] = _sum_by_name([info.group_tokens for info in infos])
    return replace(infos[0], max_request_tokens=max_request_tokens, **capacities)


def merge_loads(loads: list[Load]) -> Load:
    """Sums each field."""
    if len(loads) == 1:
        return loads[0]
    sums: dict[str, Any] = {
        name: sum(getattr(load, name) for load in loads)
        for name in Load.__struct_fields__
        if name != "group_tokens_in_use"
    }
    by_group = _sum_by_name([load.group_tokens_in_use for load in loads])
    return Load(group_tokens_in_use=by_group, **sums)


def _sum_by_name(counts: list[dict[str, int]]) -> dict[str, int]:
    names = {name for each in counts for name in each}
    return {name: sum(each.get(name, 0) for each in counts) for name in names}


def merge_rates(rates: list[Rates]) -> Rates:
    """Sums or averages each field. The expert balance of several replicas is left out."""
    if len(rates) == 1:
        return rates[0]
    merged: dict[str, Any] = {}
    for name in Rates.__struct_fields__:
        if name != "balance":
            values = [getattr(one, name) for one in rates]
            merged[name] = fmean(values) if name in _AVERAGED_RATES else sum(values)
    return Rates(**merged)


def merge_results(action: Action, results: list[Any]) -> Any:
    """Merges the values of a command's acknowledgements, which are plain data."""
    match action:
        case FlushCache() | ReleaseMemory():
            return sum(results)
        case RecordExperts():
            return [name for file_names in results for name in file_names]
        case LocateAdapters():
            return {field: _union([result[field] for result in results]) for field in results[0]}
        case ListGroups():  # A replica that has restarted lacks the group, which is then useless.
            return {
                name: min((groups[name] for groups in results), key=_group_health)
                for name in results[0]
                if all(name in groups for groups in results)
            }
        case CheckWeights() if len(set(results)) > 1:
            raise RefusedError("the replicas' weights differ: send a whole update", "conflict")
    return results[0]


def _union(lists: list[list[str]]) -> list[str]:
    return list(dict.fromkeys(item for items in lists for item in items))


def _group_health(group: dict[str, str]) -> int:
    return _GROUP_STATUSES_WORST_FIRST.index(group["status"])
