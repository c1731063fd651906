import asyncio

from fastapi import Request, Response

from admin.adapters.models import AdapterChange, AdapterOut, NewAdapter, Rollback
from admin.adapters.sources import Uploads
from admin.context import Admin, Services
from admin.fields import Id, Page, PageOf, Text
from admin.uploads import body_schema, read_body
from appliance.access.journal import Audit
from appliance.access.keys import Scope
from appliance.web.errors import ApiError
from appliance.web.routing import AuditEntry, needs, new_router

_MEND = "start with a higher --max-adapter-bytes"
router = new_router("/admin/v1/adapters")


@router.post(
    "",
    status_code=201,
    openapi_extra=needs(Scope.ADAPTERS, action="adapter.create") | body_schema(NewAdapter),
)
async def create_adapter(
    request: Request, response: Response, admin: Admin, entry: AuditEntry, wait: bool = True
) -> AdapterOut:
    body, uploads = await read_body(request, NewAdapter, admin.adapters.max_bytes, _MEND)
    return await _save(body.name, body, uploads, admin, entry, None if wait else response)


@router.get("", openapi_extra=needs(Scope.ADAPTERS))
async def list_adapters(
    admin: Admin, paging: PageOf, search: Text | None = None
) -> Page[AdapterOut]:
    return await admin.adapters.page(paging, search=search)


@router.get("/{name:path}", openapi_extra=needs(Scope.ADAPTERS))
async def get_adapter(name: Id, admin: Admin) -> AdapterOut:
    """After a call with `wait=false`, it is `loading`, and then `ready` or `failed`."""
    is_loading, error = name in admin.imports, admin.imports.errors.get(name)
    try:
        adapter = await admin.adapters.get(name)
    except ApiError:
        if not (is_loading or error):
            raise
        adapter = AdapterOut(name=name, status="loading")
    if is_loading or error:
        adapter.status, adapter.error = "failed" if error else "loading", error
    if is_loading:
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
    body, uploads = await read_body(request, AdapterChange, admin.adapters.max_bytes, _MEND)
    return await _save(name, body, uploads, admin, entry, None if wait else response)


@router.post(
    "/{name:path}/rollback", openapi_extra=needs(Scope.ADAPTERS, action="adapter.rollback")
)
async def roll_back_adapter(
    name: Id, admin: Admin, entry: AuditEntry, body: Rollback | None = None
) -> AdapterOut:
    admin.imports.claim(name)
    await admin.adapters.rollback(name, body.version if body else None, entry)
    return await admin.adapters.get(name)


@router.delete(
    "/{name:path}", status_code=204, openapi_extra=needs(Scope.ADAPTERS, action="adapter.delete")
)
async def delete_adapter(name: Id, admin: Admin, entry: AuditEntry) -> None:
    admin.imports.claim(name)
    await admin.adapters.delete(name, entry)


async def _save(
    name: str,
    body: AdapterChange,
    uploads: Uploads,
    admin: Services,
    entry: Audit,
    accepted: Response | None,
) -> AdapterOut:
    await admin.adapters.check(name, body, uploads)
    admin.imports.claim(name)
    work = admin.adapters.save(name, body, uploads, entry)
    if accepted is None:
        await work
        return await admin.adapters.get(name)
    admin.imports.start(name, work, entry)
    accepted.status_code = 202
    return AdapterOut(name=name, status="loading", source=body.source)
