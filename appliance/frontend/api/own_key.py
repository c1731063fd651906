"""The routes by which a key reads its own limits and usage, which admin answers."""

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.admin_proxy import ProxiedResponse
from appliance.frontend.context import Frontend
from appliance.web.routing import needs, new_router

router = new_router("/v1/me")


@router.get("/limits", openapi_extra=needs(*Scope))
async def get_own_limits(request: Request, frontend: Frontend) -> Response:
    """Returns the limits of the caller's key and tenant, and what each has used of its budget."""
    return ProxiedResponse(frontend.admin, request, "/me/limits")


@router.get("/usage", openapi_extra=needs(*Scope))
async def get_own_usage(request: Request, frontend: Frontend) -> Response:
    """Returns the usage of the caller's key. The query is that of the admin API's `/usage`."""
    return ProxiedResponse(frontend.admin, request, "/me/usage")
