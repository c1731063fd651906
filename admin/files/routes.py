"""OpenAI's file routes, which the frontends proxy to admin."""

import asyncio
from typing import Annotated, Any

from fastapi import Query, Request
from fastapi.responses import FileResponse

from admin.context import Admin
from admin.fields import Id, Text
from admin.files.models import NewFile
from admin.tenant_routes import OpenAIPagingQuery, Tenant, tenant_router
from admin.uploads import read_body
from appliance.access.keys import Scope
from appliance.web.errors import invalid
from appliance.web.fields import MAX_UPLOAD_BYTES
from appliance.web.routing import needs

router = tenant_router("files")
_INFERENCE = needs(Scope.INFERENCE)


@router.post("", openapi_extra=_INFERENCE)
async def upload_file(request: Request, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    new, uploads = await read_body(request, NewFile, MAX_UPLOAD_BYTES, "split the file")
    if len(uploads) != 1:
        raise invalid("file", "send one file, as multipart/form-data")
    filename, content = uploads[0]
    return await asyncio.to_thread(admin.files.create, tenant, new, filename, content)


@router.get("", openapi_extra=_INFERENCE)
def list_files(
    paging: OpenAIPagingQuery, admin: Admin, purpose: Annotated[Text | None, Query()] = None
) -> dict[str, Any]:
    return admin.files.page(paging, purpose)


@router.get("/{name}", openapi_extra=_INFERENCE)
def get_file(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    return admin.files.get(tenant, name).to_openai()


@router.get("/{name}/content", openapi_extra=_INFERENCE)
def get_content(name: Id, tenant: Tenant, admin: Admin) -> FileResponse:
    row = admin.files.get_local(tenant, name)
    media_type = "application/octet-stream"
    return FileResponse(admin.files.path(row.id), media_type=media_type, filename=row.filename)


@router.delete("/{name}", openapi_extra=_INFERENCE)
def delete_file(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    admin.files.delete(tenant, name)
    admin.files.prune(admin.batches.files_in_use)
    return {"id": name, "object": "file", "deleted": True}
