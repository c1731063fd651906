from fastapi import Request, Response

from admin.context import Admin, Services
from admin.fields import Id, Page, PageOf
from admin.weights.models import Activation, NewVersion, WeightsOut
from appliance.access.keys import Scope
from appliance.web.errors import invalid, not_found
from appliance.web.routing import AuditEntry, GuardedRoute, needs, new_router


class VersionRoute(GuardedRoute):
    async def failed(self, request: Request, error: Exception) -> None:
        if self.action:
            admin: Services = request.app.state.services
            await admin.weights.fail(error)


router = new_router("/admin/v1/weight-versions", VersionRoute)


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="weights.update"))
async def create_version(
    body: NewVersion, response: Response, admin: Admin, entry: AuditEntry, wait: bool = True
) -> WeightsOut:
    """Activates it; or, inside a transaction, stages it."""
    await admin.weights.check(body)
    if wait:
        admin.loads.errors.pop(body.version or "", None)
        return await admin.weights.create(body, entry)
    if not body.version:
        raise invalid("version", "it is needed to poll by")
    admin.loads.claim(body.version)
    admin.loads.start(body.version, admin.weights.watch(admin.weights.create(body, entry)), entry)
    response.status_code = 202
    return WeightsOut(version=body.version, status="loading")


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def list_versions(admin: Admin, paging: PageOf) -> Page[WeightsOut]:
    return await admin.weights.page(paging)


@router.get("/{version:path}", openapi_extra=needs(Scope.WEIGHTS))
async def get_version(version: Id, admin: Admin) -> WeightsOut:
    """By label or id."""
    if (error := admin.loads.errors.get(version)) or version in admin.loads:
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
    admin.loads.claim(version)
    work = admin.weights.activate(version, (body or Activation()).running_requests, entry)
    if wait:
        return await work
    admin.loads.start(version, admin.weights.watch(work), entry)
    response.status_code = 202
    return WeightsOut(version=version, status="loading")
