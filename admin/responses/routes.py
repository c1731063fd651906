"""The private routes by which the frontends store and fetch responses and chat completions."""

from itertools import chain
from typing import Annotated

from fastapi import Depends, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from msgspec.json import decode, encode

from admin.context import Admin
from admin.fields import Id
from admin.responses.export import export_lines
from admin.tenant_routes import Tenant, tenant_router
from appliance.access.keys import Scope
from appliance.protocol.responses import CompletionQuery, Kind, SavedResponse
from appliance.web.fields import Metadata
from appliance.web.routing import needs

router = tenant_router("responses")
_INFERENCE = needs(Scope.INFERENCE)
_EXPORTED_PER_PAGE = 100


async def _query(request: Request) -> CompletionQuery:
    return decode(await request.body(), type=CompletionQuery)


Filters = Annotated[CompletionQuery, Depends(_query)]


@router.put("", openapi_extra=_INFERENCE)
async def save_response(request: Request, admin: Admin) -> dict[str, str]:
    """Stores a response. The frontend has made the body, and checked its size."""
    saved = decode(await request.body(), type=SavedResponse)
    return {"status": await run_in_threadpool(admin.responses.save, saved)}


@router.get("", openapi_extra=_INFERENCE)
def get_storage(tenant: Tenant, admin: Admin) -> dict[str, int]:
    return {"bytes": admin.responses.stored_bytes(tenant)}


@router.post("/completions/list", openapi_extra=_INFERENCE)
def list_completions(query: Filters, limit: int, tenant: Tenant, admin: Admin) -> Response:
    completions, has_more = next(admin.responses.completion_pages(tenant, query, limit))
    page = {
        "object": "list",
        "data": [state.response for state in completions.values()],
        "first_id": next(iter(completions), None),
        "last_id": next(reversed(completions), None),
        "has_more": has_more,
    }
    return Response(encode(page), media_type="application/json")


@router.post("/completions/export", openapi_extra=_INFERENCE)
def export_completions(query: Filters, tenant: Tenant, admin: Admin) -> Response:
    pages = admin.responses.completion_pages(tenant, query, _EXPORTED_PER_PAGE, with_messages=True)
    first = next(pages)  # While a failure can still have its status.
    return StreamingResponse(map(export_lines, chain([first], pages)))


@router.put("/completions/{name}/metadata", status_code=204, openapi_extra=_INFERENCE)
def set_metadata(name: Id, metadata: Metadata, tenant: Tenant, admin: Admin) -> None:
    admin.responses.set_metadata(tenant, name, metadata)


@router.get("/{name}", openapi_extra=_INFERENCE)
def get_response(name: Id, tenant: Tenant, admin: Admin, kind: Kind, with_items: bool) -> Response:
    state = admin.responses.get(tenant, name, with_items, kind)
    return Response(encode(state), media_type="application/json")


@router.post("/{name}/cancel", status_code=204, openapi_extra=_INFERENCE)
def cancel_response(name: Id, tenant: Tenant, admin: Admin) -> None:
    admin.responses.cancel(tenant, name)


@router.delete("/{name}", status_code=204, openapi_extra=_INFERENCE)
def delete_response(name: Id, tenant: Tenant, admin: Admin, kind: Kind) -> None:
    admin.responses.delete(tenant, name, kind)
