"""The routes that stop the engine for a while: pausing, holding, and releasing memory."""

from typing import Annotated, get_args

from pydantic import Field

from appliance.access.keys import Scope
from appliance.frontend.api.sglang.trainer import Trainer
from appliance.frontend.inputs.body import Body
from appliance.protocol import weights as actions
from appliance.protocol.weights import Memory, PauseMode
from appliance.web.routing import needs, new_router

router = new_router()
_RELEASE = needs(Scope.WEIGHTS, action="memory.release")
_RESUME = needs(Scope.WEIGHTS, action="memory.resume")


class PauseRequest(Body):
    """What becomes of the running requests during a pause."""

    mode: PauseMode = "abort"


class MemoryRequest(Body):
    """The kinds of memory to release or to take back. None means all."""

    tags: Annotated[list[Memory], Field(max_length=8)] = []

    @property
    def chosen(self) -> frozenset[Memory]:
        return frozenset(self.tags or get_args(Memory))


@router.post("/pause_generation", openapi_extra=needs(Scope.WEIGHTS, action="engine.pause"))
async def pause(trainer: Trainer, body: PauseRequest | None = None) -> dict[str, str]:
    mode = (body or PauseRequest()).mode
    await trainer.change(actions.Pause(mode), mode)
    return _ok("Generation is paused.")


@router.post("/continue_generation", openapi_extra=needs(Scope.WEIGHTS, action="engine.continue"))
async def go_on(trainer: Trainer) -> dict[str, str]:
    """Ends a pause, and commits its updates. If one failed: 400, and the old weights go on."""
    await trainer.update(actions.Continue())
    return _ok("Generation continues.")


@router.post("/hold_requests", openapi_extra=needs(Scope.WEIGHTS, action="requests.hold"))
async def hold(trainer: Trainer) -> dict[str, str]:
    await trainer.change(actions.Hold(is_on=True))
    return _ok("New requests wait for /release_requests.")


@router.post("/release_requests", openapi_extra=needs(Scope.WEIGHTS, action="requests.release"))
async def release(trainer: Trainer) -> dict[str, str]:
    await trainer.change(actions.Hold(is_on=False))
    return _ok("The held requests are queued.")


@router.get("/release_memory_occupation", openapi_extra=_RELEASE)
@router.post("/release_memory_occupation", openapi_extra=_RELEASE)
async def release_memory(trainer: Trainer, body: MemoryRequest | None = None) -> None:
    tags = (body or MemoryRequest()).chosen
    await trainer.change(actions.ReleaseMemory(tags), ", ".join(sorted(tags)))


@router.get("/resume_memory_occupation", openapi_extra=_RESUME)
@router.post("/resume_memory_occupation", openapi_extra=_RESUME)
async def resume_memory(trainer: Trainer, body: MemoryRequest | None = None) -> None:
    tags = (body or MemoryRequest()).chosen
    await trainer.change(actions.ResumeMemory(tags), ", ".join(sorted(tags)))


def _ok(message: str) -> dict[str, str]:
    return {"message": message, "status": "ok"}
