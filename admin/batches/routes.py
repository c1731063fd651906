"""OpenAI's batch routes, which the frontends proxy to admin."""

from typing import Any

from fastapi import Request

from admin.batches.models import NewBatch
from admin.context import Admin
from admin.fields import Id
from admin.tenant_routes import OpenAIPagingQuery, Tenant, tenant_router
from appliance.access.keys import Scope
from appliance.web.routing import caller_of, needs

router = tenant_router("batches")
_INFERENCE = needs(Scope.INFERENCE)


@router.post("", openapi_extra=_INFERENCE)
def create_batch(body: NewBatch, request: Request, admin: Admin) -> dict[str, Any]:
    return admin.batches.create(caller_of(request), body)


@router.get("", openapi_extra=_INFERENCE)
def list_batches(paging: OpenAIPagingQuery, admin: Admin) -> dict[str, Any]:
    return admin.batches.page(paging)


@router.get("/{name}", openapi_extra=_INFERENCE)
def get_batch(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    return admin.batches.get(tenant, name).to_openai()


@router.post("/{name}/cancel", openapi_extra=_INFERENCE)
def cancel_batch(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    return admin.batches.cancel(tenant, name)
