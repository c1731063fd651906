"""The routes of `/admin/v1/models`."""

from fastapi import Response

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery
from admin.models.models import DeviceOut, ModelChange, ModelOut, NewModel
from admin.models.views import show_devices
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1")
_READERS = needs(Scope.METRICS, Scope.ADAPTERS, Scope.WEIGHTS)


@router.post("/models", status_code=201, openapi_extra=needs(Scope.ADMIN, action="model.create"))
async def create_model(
    body: NewModel,
    response: Response,
    admin: Admin,
    entry: AuditEntry,
    wait: bool = True,
    dry_run: bool = False,
) -> ModelOut:
    """Adds a model, and starts it. One that cannot fit is refused before any weight is fetched."""
    if dry_run:
        response.status_code = 200
        return await admin.models.check(body.name, body)
    response.status_code = 201 if wait else 202
    return await admin.models.save(body.name, body, entry, waits=wait)


@router.get("/models", openapi_extra=_READERS)
async def list_models(admin: Admin, paging: PagingQuery) -> Page[ModelOut]:
    """Lists the models, newest first. The default one is the last."""
    return await admin.models.page(paging)


@router.get("/devices", openapi_extra=_READERS)
async def list_devices(admin: Admin) -> Page[DeviceOut]:
    """Lists this appliance's devices, with the memory that each model holds."""
    return Page(data=show_devices(admin.deployments.supervisor_status))


@router.get("/models/{name:path}", openapi_extra=_READERS)
async def get_model(name: Id, admin: Admin) -> ModelOut:
    """Returns a model."""
    return await admin.models.get(name)


@router.patch("/models/{name:path}", openapi_extra=needs(Scope.ADMIN, action="model.update"))
async def update_model(
    name: Id,
    body: ModelChange,
    response: Response,
    admin: Admin,
    entry: AuditEntry,
    wait: bool = True,
) -> ModelOut:
    """Changes a model. With a new source or new settings, it serves on until those have started."""
    model = await admin.models.save(name, body, entry, waits=wait)
    response.status_code = 202 if model.is_changing else 200
    return model


@router.post("/models/{name:path}/cancel", openapi_extra=needs(Scope.ADMIN, action="model.cancel"))
async def cancel_change(name: Id, admin: Admin, entry: AuditEntry) -> ModelOut:
    """Cancels a change that is on its way, and deletes its download. The model stays as it was."""
    return await admin.models.cancel(name, entry)


@router.post("/models/{name:path}/sleep", openapi_extra=needs(Scope.ADMIN, action="model.sleep"))
async def sleep_model(name: Id, admin: Admin, entry: AuditEntry) -> ModelOut:
    """Frees a model's device memory, until its next request."""
    return await admin.model_sleep.sleep(name, entry)


@router.post("/models/{name:path}/wake", openapi_extra=needs(Scope.ADMIN, action="model.wake"))
async def wake_model(name: Id, admin: Admin, entry: AuditEntry) -> ModelOut:
    """Wakes a model, or tries one that has failed again."""
    return await admin.model_sleep.wake(name, entry)


@router.delete(
    "/models/{name:path}", status_code=204, openapi_extra=needs(Scope.ADMIN, action="model.delete")
)
async def delete_model(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Deletes a model with its aliases and its download. Running requests finish."""
    await admin.models.delete(name, entry)
