"""SGLang's routes for recording the expert distribution of an MoE model."""

from typing import Literal

from fastapi.responses import PlainTextResponse
from msgspec.structs import replace

from appliance.access.journal import Audit
from appliance.access.keys import Scope
from appliance.frontend.context import Frontend, FrontendContext
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RecordExperts, RefusedError
from appliance.web.errors import ApiError, unavailable
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router()
_START = needs(Scope.ADMIN, action="experts.start")
_STOP = needs(Scope.ADMIN, action="experts.stop")
_DUMP = needs(Scope.ADMIN, action="experts.dump")


@router.get("/start_expert_distribution_record", openapi_extra=_START)
@router.post("/start_expert_distribution_record", openapi_extra=_START)
async def start_record(frontend: Frontend, entry: AuditEntry) -> PlainTextResponse:
    return await _record("start", "Start recording the expert distribution.", frontend, entry)


@router.get("/stop_expert_distribution_record", openapi_extra=_STOP)
@router.post("/stop_expert_distribution_record", openapi_extra=_STOP)
async def stop_record(frontend: Frontend, entry: AuditEntry) -> PlainTextResponse:
    return await _record("stop", "Stop recording the expert distribution.", frontend, entry)


@router.get("/dump_expert_distribution_record", openapi_extra=_DUMP)
@router.post("/dump_expert_distribution_record", openapi_extra=_DUMP)
async def dump_record(frontend: Frontend, entry: AuditEntry) -> PlainTextResponse:
    """Writes the record to files. Each line of the reply after the first names one."""
    return await _record("dump", "Dump expert distribution record.", frontend, entry)


async def _record(
    action: Literal["start", "stop", "dump"], message: str, frontend: FrontendContext, entry: Audit
) -> PlainTextResponse:
    try:
        files = (await frontend.service.engine.command(RecordExperts(action))).value
    except RefusedError as error:
        raise ApiError(400, str(error)) from None
    except EngineUnavailableError as error:
        raise unavailable(str(error)) from None
    frontend.journal.write(replace(entry, target="engine", detail=", ".join(files)))
    return PlainTextResponse("\n".join([message, *files, ""]))
