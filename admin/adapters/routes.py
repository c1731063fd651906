"""The routes of `/admin/v1/adapters`."""

import asyncio

from fastapi import Request, Response
from msgspec.structs import replace
from starlette.requests import ClientDisconnect

from admin.adapters.models import AdapterChange, AdapterOut, NewAdapter, Rollback
from admin.adapters.sources import Uploads
from admin.context import Admin, Services
from admin.fields import Id, Page, PagingQuery, Text
from admin.uploads import body_schema, read_body
from admin.workers.background import Cancellation
from appliance.access.journal import Audit
from appliance.access.keys import Scope
from appliance.web.errors import ApiError, conflict
from appliance.web.routing import AuditEntry, needs, new_router

_SIZE_FIX = "start with a higher --max-adapter-bytes"
router = new_router("/admin/v1/adapters")


@router.post(
    "",
    status_code=201,
    openapi_extra=needs(Scope.ADAPTERS, action="adapter.create") | body_schema(NewAdapter),
)
async def create_adapter(
    request: Request, response: Response, admin: Admin, entry: AuditEntry, wait: bool = True
) -> AdapterOut:
    """Registers an adapter, from a Hub id, a folder on the server, or uploaded files."""
    body, uploads = await read_body(request, NewAdapter, admin.adapters.max_bytes, _SIZE_FIX)
    return await _save(request, body.name, body, uploads, admin, entry, None if wait else response)


@router.get("", openapi_extra=needs(Scope.ADAPTERS))
async def list_adapters(
    admin: Admin, paging: PagingQuery, search: Text | None = None
) -> Page[AdapterOut]:
    """Lists the adapters, newest first."""
    page = await admin.adapters.page(paging, search=search)
    for adapter in page.data:
        _add_error(adapter, admin.adapter_imports.errors.get(adapter.name))
    return page


@router.get("/{name:path}", openapi_extra=needs(Scope.ADAPTERS))
async def get_adapter(name: Id, admin: Admin) -> AdapterOut:
    """Returns an adapter. After `wait=false`, it is `loading`, and then has any `error`."""
    # First, so that an import that ends meanwhile is not taken for its old version.
    is_loading = name in admin.adapter_imports
    error = admin.adapter_imports.errors.get(name)
    try:
        adapter = await admin.adapters.get(name)
    except ApiError:
        if not (is_loading or error):
            raise
        adapter = AdapterOut(name=name, status="failed")
    _add_error(adapter, error)
    if is_loading:
        adapter.status = "loading"
        adapter.bytes_received = await asyncio.to_thread(admin.adapters.bytes_received, name)
    return adapter


@router.put(
    "/{name:path}",
    openapi_extra=needs(Scope.ADAPTERS, action="adapter.update") | body_schema(AdapterChange),
)
async def update_adapter(
    name: Id,
    request: Request,
    response: Response,
    admin: Admin,
    entry: AuditEntry,
    wait: bool = True,
) -> AdapterOut:
    """Makes a new version, or changes the pin. Running requests finish on the old version."""
    body, uploads = await read_body(request, AdapterChange, admin.adapters.max_bytes, _SIZE_FIX)
    return await _save(request, name, body, uploads, admin, entry, None if wait else response)


@router.post(
    "/{name:path}/rollback", openapi_extra=needs(Scope.ADAPTERS, action="adapter.rollback")
)
async def roll_back_adapter(
    name: Id, admin: Admin, entry: AuditEntry, body: Rollback | None = None
) -> AdapterOut:
    """Serves another stored version of the adapter."""
    admin.adapter_imports.check_idle(name)
    await admin.adapters.rollback(name, body.version if body else None, entry)
    return await admin.adapters.get(name)


@router.post(
    "/{name:path}/cancel",
    status_code=204,
    openapi_extra=needs(Scope.ADAPTERS, action="adapter.cancel"),
)
async def cancel_import(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Cancels an import that began with `wait=false`. An earlier version goes on serving."""
    if not await admin.adapter_imports.cancel(name, entry):
        raise conflict(f"no import of {name!r} is under way")


@router.delete(
    "/{name:path}", status_code=204, openapi_extra=needs(Scope.ADAPTERS, action="adapter.delete")
)
async def delete_adapter(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Deletes an adapter with all its versions. Running requests finish on it.

    It also cancels an import of that name, or forgets one that has failed.
    """
    was_cancelled = await admin.adapter_imports.cancel(name, entry)
    had_failed = admin.adapter_imports.errors.pop(name, None)
    try:
        await admin.adapters.delete(name, entry)
    except ApiError as error:
        if error.status != 404 or not (was_cancelled or had_failed):
            raise
        if had_failed:
            admin.journal.write(replace(entry, target=name, detail="its import had failed"))


def _add_error(adapter: AdapterOut, error: str | None) -> None:
    """Adds why its last import failed. The status stays that of the version that is served."""
    adapter.error = "; ".join(filter(None, [error, adapter.error])) or None


async def _save(
    request: Request,
    name: str,
    body: AdapterChange,
    uploads: Uploads,
    admin: Services,
    entry: Audit,
    accepted: Response | None,
) -> AdapterOut:
    """Saves an adapter. Given a response to mark `accepted`, it does so in the background."""
    await admin.adapters.check(name, body, uploads)
    if uploads and await request.is_disconnected():  # Cancelled with its last bytes under way.
        raise ClientDisconnect
    admin.adapter_imports.check_idle(name)
    cancellation = Cancellation()
    work = admin.adapters.save(name, body, uploads, entry, cancellation)
    if accepted is None:
        await work
        return await admin.adapters.get(name)
    admin.adapter_imports.start(name, work, entry, cancellation)
    accepted.status_code = 202
    return AdapterOut(name=name, status="loading", source=body.source)
