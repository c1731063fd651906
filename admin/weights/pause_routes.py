"""The routes of `/admin/v1/generation`: admin's /pause_generation and /continue_generation."""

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


class GenerationOut(BaseModel):
    """Whether generation is paused, and the active and staged weight versions."""

    paused: bool
    weight_version: str
    staged_version: str | None


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def get_generation(model: NamedModel) -> GenerationOut:
    """Returns whether generation is paused."""
    return GenerationOut.model_validate(model.engine.state, from_attributes=True)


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
