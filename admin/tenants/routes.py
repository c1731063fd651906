"""The routes of `/admin/v1/tenants`."""

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery, Text
from admin.tenants.models import NewTenant, TenantChange, TenantOut, TenantWithSecret
from admin.tenants.reach import ManagingReach
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/tenants")
_READERS = needs(Scope.ADMIN, Scope.TENANT)


@router.post("", status_code=201, openapi_extra=needs(Scope.ADMIN, action="tenant.create"))
def create_tenant(body: NewTenant, admin: Admin, entry: AuditEntry) -> TenantWithSecret:
    """Creates a tenant. Its limits hold for all of its keys together."""
    return admin.tenants.create(body, entry)


@router.get("", openapi_extra=_READERS)
def list_tenants(
    admin: Admin, reach: ManagingReach, paging: PagingQuery, search: Text | None = None
) -> Page[TenantOut]:
    """Lists the tenants, newest first. A lead gets only their own."""
    return admin.tenants.search(search, reach, paging)


@router.get("/{name:path}", openapi_extra=_READERS)
def get_tenant(name: Id, admin: Admin, reach: ManagingReach) -> TenantOut:
    """Returns a tenant, with what it has used of its budgets."""
    return admin.tenants.get(name, reach)


@router.patch("/{name:path}", openapi_extra=needs(Scope.ADMIN, action="tenant.update"))
def update_tenant(
    name: Id, body: TenantChange, admin: Admin, entry: AuditEntry
) -> TenantWithSecret:
    """Changes the fields that are sent. A new `webhook_url` gets a new secret."""
    return admin.tenants.update(name, body, entry)


@router.delete(
    "/{name:path}", status_code=204, openapi_extra=needs(Scope.ADMIN, action="tenant.delete")
)
def delete_tenant(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Deletes a tenant that has no keys. Its usage stays."""
    admin.tenants.delete(name, entry)
