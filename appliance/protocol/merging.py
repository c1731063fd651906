"""Makes one answer of those of several replicas."""

from statistics import fmean
from typing import Any

from msgspec.structs import astuple, replace

from appliance.protocol.commands import (
    Action,
    FlushCache,
    LocateAdapters,
    RecordExperts,
    RefusedError,
)
from appliance.protocol.messages import EngineInfo, Load, Rates
from appliance.protocol.weights import CheckWeights, ListGroups, ReleaseMemory

_ADDED = "max_total_tokens", "max_running_requests", "window_tokens", "host_tokens", "adapter_slots"
_AVERAGED = "cache_hit_rate", "accept_length", "overall_accept_length"
_WORST_FIRST = "lost", "failed", "joining", "ready"


def whole_info(infos: list[EngineInfo]) -> EngineInfo:
    """Capacities add up, and a request must fit any replica. Bytes stay those of the first."""
    added: dict[str, Any] = {name: sum(getattr(info, name) for info in infos) for name in _ADDED}
    return replace(infos[0], max_request_tokens=min(i.max_request_tokens for i in infos), **added)


def whole_load(loads: list[Load]) -> Load:
    return Load(*map(sum, zip(*map(astuple, loads), strict=True)))


def whole_rates(rates: list[Rates]) -> Rates:
    values: dict[str, Any] = {
        name: (fmean if name in _AVERAGED else sum)([getattr(one, name) for one in rates])
        for name in Rates.__struct_fields__
        if name != "balance"
    }
    return Rates(**values)


def whole_value(action: Action, values: list[Any]) -> Any:
    """Of a command's acknowledgements, as plain data."""
    match action:
        case FlushCache() | ReleaseMemory():
            return sum(values)
        case RecordExperts():
            return [name for names in values for name in names]
        case LocateAdapters():
            return {key: [*{d: 0 for one in values for d in one[key]}] for key in values[0]}
        case ListGroups():  # A replica that has restarted lacks the group, which is then useless.
            return {
                name: min((one[name] for one in values), key=_severity)
                for name in values[0]
                if all(name in one for one in values)
            }
        case CheckWeights() if len(set(values)) > 1:
            raise RefusedError("the replicas' weights differ: send a whole update", "conflict")
    return values[0]


def _severity(group: dict[str, str]) -> int:
    return _WORST_FIRST.index(group["status"])
