from typing import Any

from admin.context import Admin
from admin.fields import Id
from admin.responses.models import Saved
from admin.stored import Tenant, stored_router
from appliance.access.keys import Scope
from appliance.web.routing import needs

router = stored_router("responses")
_INFERENCE = needs(Scope.INFERENCE)


@router.put("/{name}", openapi_extra=needs(Scope.INFERENCE, max_body=128 << 20))
def save_response(name: Id, body: Saved, tenant: Tenant, admin: Admin) -> dict[str, str]:
    return admin.responses.save(tenant, name, body)


@router.get("/{name}", openapi_extra=_INFERENCE)
def get_response(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    return admin.responses.get(tenant, name)


@router.post("/{name}/cancel", openapi_extra=_INFERENCE)
def cancel_response(name: Id, tenant: Tenant, admin: Admin) -> dict[str, Any]:
    return admin.responses.cancel(tenant, name)


@router.delete("/{name}", status_code=204, openapi_extra=_INFERENCE)
def delete_response(name: Id, tenant: Tenant, admin: Admin) -> None:
    admin.responses.delete(tenant, name)
