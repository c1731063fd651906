"""Shows models and devices, from the stored rows and the supervisor's status."""

from admin.models.models import DeviceOut, FitOut, ModelOut, ModelRow
from admin.models.served import ServedModels
from appliance.config.admin import AdminConfig
from appliance.placement.fit import Placed, fit_of
from appliance.protocol.supervisor_status import DEFAULT_MODEL, ModelStatus, SupervisorStatus

_SHOWN_STATES = {"checking": "starting", "unloaded": "asleep"}


def show_model(
    row: ModelRow, aliases: list[str], served: ServedModels, config: AdminConfig
) -> ModelOut:
    supervisor = served.deployments.supervisor_status
    is_stored = row.number is not None or row.name == DEFAULT_MODEL
    fields = row.model_dump() | {"aliases": aliases, "is_stored": is_stored}
    if row.name == DEFAULT_MODEL:
        fields |= {
            "name": config.served_name,
            "source": config.imports.model_path,
            "is_default": True,
            "created_at": config.started_at,
        }
    status = supervisor.models.get(row.deployment)
    if status is None or (status.is_retiring and not row.is_for(config.node)):
        state = "starting" if row.is_for(config.node) else "elsewhere"
        return ModelOut.model_validate(fields | {"status": state})
    fields |= {
        "status": _SHOWN_STATES.get(status.state, status.state),
        "commit": row.commit or status.commit,
        "kind": status.kind,
        "error": status.error,
        "progress": status.progress,
        "download_bytes": status.download_bytes,
        "memory_bytes": status.rank_bytes * len(status.devices),
        "host_bytes": status.host_bytes,
        "devices": status.devices,
        "fit": _fit(row.deployment, supervisor),
    }
    model = served.by_deployment.get(row.deployment)
    if model and (info := model.engine.info):
        fields |= {
            "max_request_tokens": info.max_request_tokens,
            "weight_version": model.engine.state.weight_version,
            "weights_warning": model.engine.state.warning or model.weight_sync.error,
            "is_paused": bool(model.engine.state.paused or model.engine.state.released),
            "running_requests": model.engine.load.running,
            "queued_requests": model.engine.load.waiting,
            "tokens_per_second": model.engine.rates.tokens_per_second,
            "cache_hit_rate": model.engine.rates.cache_hit_rate,
            "kv_tokens_in_use": model.engine.load.kv_tokens_in_use,
            "kv_tokens_cached": model.engine.load.kv_tokens_cached,
            "kv_tokens_total": info.max_total_tokens,
        }
    return ModelOut.model_validate(fields)


def show_devices(supervisor: SupervisorStatus) -> list[DeviceOut]:
    devices = {
        index: DeviceOut(index=index, total_bytes=total, models={})
        for index, total in sorted(supervisor.device_bytes.items())
    }
    for status in supervisor.models.values():
        for index in status.devices if status.rank_bytes else ():
            held = devices[index].models
            held[status.name] = held.get(status.name, 0) + status.rank_bytes
    return [*devices.values()]


def placed_beside(
    deployment: str, supervisor: SupervisorStatus
) -> tuple[Placed, list[Placed]] | None:
    """A deployment, and the other models that have a claim on the devices. None if it has none."""
    model = _placed(deployment, supervisor.models[deployment])
    others = [
        other
        for id_, status in supervisor.models.items()
        if status.state not in ("failed", "checked") and (other := _placed(id_, status))
    ]
    return model and (model, [other for other in others if other.name != model.name])


def _placed(deployment: str, status: ModelStatus) -> Placed | None:
    if not (status.needs and status.devices):
        return None
    is_default = deployment == DEFAULT_MODEL
    stays = status.is_pinned or not status.can_sleep
    return Placed(status.name, status.needs, status.devices, stays, is_default)


def _fit(deployment: str, supervisor: SupervisorStatus) -> FitOut | None:
    if not (found := placed_beside(deployment, supervisor)):
        return None
    model, others = found
    awake = {
        each.name for each in supervisor.models.values() if each.state in ("ready", "starting")
    }
    all_staying = [other._replace(is_pinned=other.name in awake) for other in others]
    fit = fit_of(model, others, supervisor.device_bytes)
    return FitOut(
        weights=model.needs.weights,
        needed=fit.needed_bytes,
        available=fit.available_bytes,
        beside_others=fit_of(model, all_staying, supervisor.device_bytes).available_bytes,
    )
