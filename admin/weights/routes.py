"""The routes of `/admin/v1/weight-versions`."""

from fastapi import Request, Response

from admin.context import Admin, Services
from admin.fields import Id, Page, PagingQuery
from admin.weights.models import Activation, NewVersion, WeightsOut
from appliance.access.keys import Scope
from appliance.web.errors import invalid, not_found
from appliance.web.routing import AuditEntry, GuardedRoute, needs, new_router


class VersionRoute(GuardedRoute):
    """A route whose failure, however early, also fails the engine's open weight update."""

    async def failed(self, request: Request, error: Exception) -> None:
        if self.action:
            admin: Services = request.app.state.services
            await admin.weights.fail(error)


router = new_router("/admin/v1/weight-versions", VersionRoute)


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="weights.update"))
async def create_version(
    body: NewVersion, response: Response, admin: Admin, entry: AuditEntry, wait: bool = True
) -> WeightsOut:
    """Loads a new version, and activates it; or inside a transaction, stages it."""
    await admin.weights.check(body)
    if wait:
        admin.weight_loads.errors.pop(body.version or "", None)
        return await admin.weights.create(body, entry)
    if not body.version:
        raise invalid("version", "it is needed to poll by")
    admin.weight_loads.check_idle(body.version)
    work = admin.weights.create(body, entry)
    admin.weight_loads.start(body.version, admin.weights.watch(work), entry)
    response.status_code = 202
    return WeightsOut(version=body.version, status="loading")


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def list_versions(admin: Admin, paging: PagingQuery) -> Page[WeightsOut]:
    """Lists the weight versions, newest first."""
    return await admin.weights.page(paging)


@router.get("/{version:path}", openapi_extra=needs(Scope.WEIGHTS))
async def get_version(version: Id, admin: Admin) -> WeightsOut:
    """Returns a version, by its label or id."""
    error = admin.weight_loads.errors.get(version)
    if error or version in admin.weight_loads:
        return WeightsOut(version=version, status="failed" if error else "loading", error=error)
    if found := await admin.weights.get(version):
        return found
    raise not_found("version", version)


@router.post(
    "/{version:path}/activate", openapi_extra=needs(Scope.WEIGHTS, action="weights.activate")
)
async def activate_version(
    version: Id,
    response: Response,
    admin: Admin,
    entry: AuditEntry,
    body: Activation | None = None,
    wait: bool = True,
) -> WeightsOut:
    """Serves an earlier version again. In a fleet, the other appliances follow."""
    admin.weight_loads.check_idle(version)
    work = admin.weights.activate(version, (body or Activation()).running_requests, entry)
    if wait:
        return await work
    admin.weight_loads.start(version, admin.weights.watch(work), entry)
    response.status_code = 202
    return WeightsOut(version=version, status="loading")
