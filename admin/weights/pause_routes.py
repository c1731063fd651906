"""The routes of `/admin/v1/generation`: pausing, resuming, and the pending weight version."""

from typing import Literal

from msgspec.structs import replace
from pydantic import BaseModel

from admin.context import Admin, NamedModel
from admin.fields import Input, Text
from appliance.access.keys import Scope
from appliance.protocol.weights import Continue, Pause, PauseMode
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/generation")


class NewPause(Input):
    """What running requests do during a pause."""

    model: Text | None = None
    mode: PauseMode = "in_place"


class Withdrawal(Input):
    """The pending version to withdraw. By default, whichever is pending."""

    model: Text | None = None
    version: Text | None = None


class PendingOut(BaseModel):
    """A version that is being read, is staged in a transaction, or waits for running requests."""

    version: str | None
    status: Literal["loading", "staged", "waiting"]


class GenerationOut(BaseModel):
    """Whether generation is paused, and the active, staged and pending weight versions."""

    paused: bool
    weight_version: str
    staged_version: str | None
    pending: PendingOut | None


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def get_generation(model: NamedModel) -> GenerationOut:
    """Returns whether generation is paused, and any weight version that is pending."""
    state = model.engine.state
    pending = state.pending
    return GenerationOut(
        paused=state.paused,
        weight_version=state.weight_version,
        staged_version=state.staged_version,
        pending=PendingOut(version=pending.label, status=pending.status) if pending else None,
    )


@router.post("/pause", openapi_extra=needs(Scope.WEIGHTS, action="engine.pause"))
async def pause(
    admin: Admin, model: NamedModel, entry: AuditEntry, body: NewPause | None = None
) -> GenerationOut:
    """Pauses generation. New requests wait in the queue."""
    mode = (body or NewPause()).mode
    await model.engine.command(Pause(mode))
    admin.journal.write(replace(entry, target="engine", detail=mode))
    return await get_generation(model)


@router.post("/resume", openapi_extra=needs(Scope.WEIGHTS, action="engine.continue"))
async def resume(admin: Admin, model: NamedModel, entry: AuditEntry) -> GenerationOut:
    """Commits the weight updates since the pause, and resumes generation."""
    version = (await model.engine.command(Continue())).value
    target = f"{version['label']} {version['id']}" if version else "engine"
    admin.journal.write(replace(entry, target=target))
    return await get_generation(model)


@router.post("/withdraw", openapi_extra=needs(Scope.WEIGHTS, action="weights.withdraw"))
async def withdraw(
    model: NamedModel, entry: AuditEntry, body: Withdrawal | None = None
) -> GenerationOut:
    """Drops the pending weight version, and frees the requests that it holds. A pause stays."""
    await model.weights.withdraw(body.version if body else None, entry)
    return await get_generation(model)
