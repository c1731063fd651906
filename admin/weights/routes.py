"""The routes of `/admin/v1/weight-versions`."""

from fastapi import Request, Response

from admin.context import NamedModel, Services
from admin.fields import Id, Page, PagingQuery
from admin.weights.models import Activation, NewVersion, WeightsOut
from appliance.access.keys import Scope
from appliance.web.errors import ApiError, invalid, not_found
from appliance.web.routing import AuditEntry, GuardedRoute, needs, new_router


class VersionRoute(GuardedRoute):
    """A route whose failure, however early, also fails the engine's open weight update."""

    async def failed(self, request: Request, error: Exception) -> None:
        admin: Services = request.app.state.services
        # A body that could not be read counts as the default's, and an unknown model as nobody's.
        is_unknown = isinstance(error, ApiError) and error.param == "model"
        name = admin.served.stored_name(request.query_params.get("model"))
        model = getattr(request.state, "model", None) or admin.served.find(name)
        if self.action and model and not is_unknown:
            await model.weights.fail(error, is_restore=self.action == "weights.activate")


router = new_router("/admin/v1/weight-versions", VersionRoute)


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="weights.update"))
async def create_version(
    body: NewVersion, response: Response, model: NamedModel, entry: AuditEntry, wait: bool = True
) -> WeightsOut:
    """Loads a new version, and activates it; or inside a transaction, stages it."""
    await model.weights.check(body)
    if wait:
        model.weight_loads.errors.pop(body.version or "", None)
        return await model.weights.create(body, entry)
    if not body.version:
        raise invalid("version", "it is needed to poll by")
    model.weight_loads.check_idle(body.version)
    work = model.weights.create(body, entry)
    model.weight_loads.start(body.version, model.weights.watch(work, is_restore=False), entry)
    response.status_code = 202
    return WeightsOut(version=body.version, status="loading")


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
async def list_versions(model: NamedModel, paging: PagingQuery) -> Page[WeightsOut]:
    """Lists the weight versions, newest first."""
    return await model.weights.page(paging)


@router.get("/{version:path}", openapi_extra=needs(Scope.WEIGHTS))
async def get_version(version: Id, model: NamedModel) -> WeightsOut:
    """Returns a version, by its label or id."""
    if version in model.weight_loads:
        return WeightsOut(version=version, status="loading")
    error = model.weight_loads.errors.get(version)
    state = model.engine.state
    if error and version not in (state.weight_version, state.version_id):
        return WeightsOut(version=version, status="failed", error=error)
    if found := await model.weights.get(version):
        found.error = error
        return found
    raise not_found("version", version)


@router.post(
    "/{version:path}/activate", openapi_extra=needs(Scope.WEIGHTS, action="weights.activate")
)
async def activate_version(
    version: Id,
    response: Response,
    model: NamedModel,
    entry: AuditEntry,
    body: Activation | None = None,
    wait: bool = True,
) -> WeightsOut:
    """Serves an earlier version again. In a fleet, the other appliances follow."""
    model.weight_loads.check_idle(version)
    work = model.weights.activate(version, (body or Activation()).running_requests, entry)
    if wait:
        return await work
    model.weight_loads.start(version, model.weights.watch(work, is_restore=True), entry)
    response.status_code = 202
    return WeightsOut(version=version, status="loading")
