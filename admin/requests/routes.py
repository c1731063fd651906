"""The routes of `/admin/v1/requests` and `/admin/v1/latency`."""

from typing import Annotated, Literal

from fastapi import Query

from admin.context import Admin
from admin.fields import Id
from admin.requests.models import Latency, RequestPage
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1")


@router.get("/requests", openapi_extra=needs(Scope.METRICS))
async def list_requests(
    admin: Admin,
    state: Literal["live", "slowest"] = "live",
    limit: Annotated[int, Query(ge=1, le=100)] = 100,
) -> RequestPage:
    """Lists the running and queued requests, or the slowest of the last 15 minutes.

    The longest come first.
    """
    return await admin.requests.longest(limit, are_live=state == "live")


@router.delete(
    "/requests/{name}", status_code=204, openapi_extra=needs(Scope.WEIGHTS, action="request.abort")
)
async def abort_request(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Aborts a running or queued request, by its `id` in the list."""
    await admin.requests.abort(name, entry)


@router.get("/latency", openapi_extra=needs(Scope.METRICS))
async def get_latency(admin: Admin) -> Latency:
    """Returns the time to first token and the total time of the last minute's requests."""
    return await admin.requests.latency()
