"""The private routes by which the frontends store and fetch responses."""

from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from msgspec.json import decode, encode

from admin.context import Admin
from admin.fields import Id
from admin.tenant_routes import Tenant, tenant_router
from appliance.access.keys import Scope
from appliance.protocol.responses import SavedResponse
from appliance.web.routing import needs

router = tenant_router("responses")
_INFERENCE = needs(Scope.INFERENCE)


@router.put("", openapi_extra=_INFERENCE)
async def save_response(request: Request, admin: Admin) -> dict[str, str]:
    """Stores a response. The frontend has made the body, and checked its size."""
    saved = decode(await request.body(), type=SavedResponse)
    return {"status": await run_in_threadpool(admin.responses.save, saved)}


@router.get("", openapi_extra=_INFERENCE)
def get_storage(tenant: Tenant, admin: Admin) -> dict[str, int]:
    return {"bytes": admin.responses.stored_bytes(tenant)}


@router.get("/{name}", openapi_extra=_INFERENCE)
def get_response(name: Id, tenant: Tenant, admin: Admin, with_items: bool = False) -> Response:
    state = admin.responses.get(tenant, name, with_items)
    return Response(encode(state), media_type="application/json")


@router.post("/{name}/cancel", status_code=204, openapi_extra=_INFERENCE)
def cancel_response(name: Id, tenant: Tenant, admin: Admin) -> None:
    admin.responses.cancel(tenant, name)


@router.delete("/{name}", status_code=204, openapi_extra=_INFERENCE)
def delete_response(name: Id, tenant: Tenant, admin: Admin) -> None:
    admin.responses.delete(tenant, name)
