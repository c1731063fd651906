"""/open_session and /close_session."""

from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from appliance.access.keys import Scope
from appliance.frontend.context import NamedFrontend
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_NEEDS = needs(Scope.INFERENCE, is_rate_limited=False)  # Sessions have limits of their own.


class OpenRequest(Body):
    """The session to open, which closes after `timeout` seconds without use.

    `capacity_of_str_len` and `streaming` are hints, which the prefix cache makes needless.
    """

    hints = frozenset(["capacity_of_str_len", "streaming"])

    model: Label = "default"
    session_id: Label | None = None
    timeout: Annotated[float, Field(gt=0, le=86400)] = 3600


class CloseRequest(Body):
    """The session to close."""

    model: Label = "default"
    session_id: Label


@router.get("/open_session", openapi_extra=_NEEDS)
@router.post("/open_session", openapi_extra=_NEEDS)
async def open_session(body: OpenRequest, request: Request, frontend: NamedFrontend) -> str:
    frontend.models.check_known(caller_of(request), body.model)
    return await frontend.sessions.open(caller_of(request).tenant, body.session_id, body.timeout)


@router.get("/close_session", openapi_extra=_NEEDS)
@router.post("/close_session", openapi_extra=_NEEDS)
async def close_session(body: CloseRequest, request: Request, frontend: NamedFrontend) -> Response:
    frontend.models.check_known(caller_of(request), body.model)
    await frontend.sessions.close(caller_of(request).tenant, body.session_id)
    return Response()
