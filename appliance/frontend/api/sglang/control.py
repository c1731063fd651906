"""SGLang's control routes: aborts, cache flushes, profiles and logging."""

from typing import Annotated, Literal

from fastapi import Depends, Request, Response
from fastapi.responses import PlainTextResponse
from msgspec.structs import replace
from pydantic import Field

from appliance.access.journal import Audit
from appliance.access.keys import Scope
from appliance.config.setting_types import LogLevel
from appliance.frontend.context import Frontend
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.frontend.inputs.known_fields import unsupported_fields
from appliance.protocol.commands import SetLogLevel
from appliance.web.auth import require
from appliance.web.errors import ApiError, invalid
from appliance.web.routing import AuditEntry, caller_of, needs, new_router

router = new_router()
_FLUSH = needs(Scope.WEIGHTS, action="cache.flush")


class AbortRequest(Body):
    """The request to abort, or all."""

    rid: Label = ""
    abort_all: bool = False


class FlushRequest(Body):
    """Whose cached prefixes to flush. With no field, everyone's in the default model."""

    model: Label | None = None
    tenant: Label | None = None
    adapter: Label | None = None


async def _flush_target(
    model: str | None = None,
    tenant: str | None = None,
    adapter: str | None = None,
    body: FlushRequest | None = None,
) -> dict[str, str | None]:
    """The model, the tenant and the adapter that a flush names, in its query or its body."""
    in_query = {"model": model, "tenant": tenant, "adapter": adapter}
    in_body = body.model_dump(exclude_none=True) if body else {}
    for name, value in in_body.items():
        if in_query[name] not in (None, value):
            raise invalid(name, "the query and the body differ: give it once")
    return in_query | in_body


FlushTarget = Annotated[dict[str, str | None] | None, Depends(_flush_target)]


def _of_default(target: dict[str, str | None] | None) -> dict[str, str | None]:
    """The admin API's fields. There, a flush that names no model is one of all models."""
    fields = target or {}
    return fields if fields.get("model") or fields.get("adapter") else fields | {"model": "default"}


class StartProfileRequest(Body):
    """What to profile, and for how many steps."""

    unsupported = unsupported_fields(
        "output_dir profile_stages"
    )  # No request names a path to write to.

    model: Label | None = None
    start_step: int | None = None
    num_steps: int | None = None
    activities: Annotated[list[Literal["CPU", "GPU", "MEM"]], Field(max_length=3)] | None = None
    profile_by_stage: bool = False
    with_stack: bool = False
    record_shapes: bool = False


class LoggingRequest(Body):
    """The log's settings to change."""

    unsupported = unsupported_fields("dump_requests_folder crash_dump_folder")

    log_requests: bool | None = None
    log_requests_level: Annotated[int, Field(ge=0, le=3)] | None = None
    log_level: LogLevel | None = None


@router.get("/flush_cache", openapi_extra=_FLUSH)
@router.post("/flush_cache", openapi_extra=_FLUSH)
async def flush_cache(
    request: Request, frontend: Frontend, target: FlushTarget = None
) -> PlainTextResponse:
    flush = await frontend.admin.call(request, "/cache-flushes", _of_default(target))
    return PlainTextResponse(f"Cache flushed.\n{flush['tokens_freed']} tokens were freed.\n")


@router.get("/clear_hicache_storage_backend", openapi_extra=_FLUSH)
@router.post("/clear_hicache_storage_backend", openapi_extra=_FLUSH)
@router.post("/hicache/storage-backend/clear", openapi_extra=_FLUSH)
async def clear_disk_tier(
    request: Request, frontend: Frontend, target: FlushTarget
) -> PlainTextResponse:
    if not frontend.config.public_settings["hicache_storage_backend"]:
        advice = "start with --enable-hierarchical-cache --hicache-storage-backend file"
        raise ApiError(400, f"there is no disk tier to clear: {advice}")
    await frontend.admin.call(request, "/cache-flushes", _of_default(target) | {"tiers": ["disk"]})
    return PlainTextResponse("Hierarchical cache storage backend cleared.\n")


@router.get("/start_profile", openapi_extra=needs(Scope.ADMIN, action="profile.start"))
@router.post("/start_profile", openapi_extra=needs(Scope.ADMIN, action="profile.start"))
async def start_profile(
    request: Request, frontend: Frontend, body: StartProfileRequest | None = None
) -> PlainTextResponse:
    settings = body or StartProfileRequest()
    fields = settings.model_dump(exclude_none=True)
    fields["by_stage"] = fields.pop("profile_by_stage")
    profile = await frontend.admin.call(request, "/profiles", fields)
    return PlainTextResponse(f"Start profiling.\nThe session is {profile['id']}.\n")


@router.get("/stop_profile", openapi_extra=needs(Scope.ADMIN, action="profile.stop"))
@router.post("/stop_profile", openapi_extra=needs(Scope.ADMIN, action="profile.stop"))
async def stop_profile(request: Request, frontend: Frontend) -> PlainTextResponse:
    profile = await frontend.admin.call(request, "/profiles/current/stop", {})
    return PlainTextResponse(f"Stop profiling.\nGet it: appliance profiles trace {profile['id']}\n")


@router.post(
    "/abort_request", openapi_extra=needs(Scope.INFERENCE, Scope.WEIGHTS, action="request.abort")
)
async def abort_request(
    body: AbortRequest, request: Request, frontend: Frontend, entry: AuditEntry
) -> Response:
    """Ends one of the tenant's own requests; with the scope `weights`, anyone's, or all."""
    await abort(body, request, frontend, entry)
    return Response()


async def abort(body: AbortRequest, request: Request, frontend: Frontend, entry: Audit) -> int:
    """Aborts requests and audits that. Returns the number of sequences."""
    caller = caller_of(request)
    if body.abort_all:
        require(caller, Scope.WEIGHTS)
    elif not body.rid:
        raise invalid("rid", "name a request, or pass abort_all")
    tenant = None if caller.allows(Scope.WEIGHTS) else caller.tenant
    if body.abort_all:  # A trainer's call, which is about the default model.
        num_aborted = await frontend.service.abort(None, tenant)
    else:
        models = list(frontend.served_models.by_deployment.values())
        num_aborted = sum([await each.context.service.abort(body.rid, tenant) for each in models])
    target = "all" if body.abort_all else body.rid
    entry = replace(entry, target=target, detail=f"{num_aborted} sequences")
    if num_aborted:
        frontend.journal.write(entry)
    else:  # These cost a caller nothing to repeat.
        frontend.journal.write_coalesced(entry, entry.outcome)
    return num_aborted


@router.get("/configure_logging", openapi_extra=needs(Scope.ADMIN, action="logging.configure"))
@router.post("/configure_logging", openapi_extra=needs(Scope.ADMIN, action="logging.configure"))
async def configure_logging(
    frontend: Frontend, entry: AuditEntry, body: LoggingRequest | None = None
) -> Response:
    settings = body or LoggingRequest()
    await frontend.log_settings.change(settings.model_dump(exclude_none=True))
    if settings.log_level:
        for model in frontend.served_models.by_deployment.values():
            model.engine.notify(SetLogLevel(settings.log_level))
    frontend.journal.write(
        replace(entry, target="logging", detail=settings.model_dump_json(exclude_none=True))
    )
    return Response()
