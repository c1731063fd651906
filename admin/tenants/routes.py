"""The routes of `/admin/v1/tenants`."""

from fastapi import Request

from admin.context import Admin
from admin.fields import Id, Page, PagingQuery, Text
from admin.tenants.models import NewTenant, TenantChange, TenantOut, TenantWithSecret
from admin.tenants.reach import ReportingReach
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, caller_of, needs, new_router

router = new_router("/admin/v1/tenants")
_READERS = needs(Scope.METRICS, Scope.TENANT)


@router.post("", status_code=201, openapi_extra=needs(Scope.ADMIN, action="tenant.create"))
def create_tenant(body: NewTenant, admin: Admin, entry: AuditEntry) -> TenantWithSecret:
    """Creates a tenant. Its limits hold for all of its keys together."""
    return admin.tenants.create(body, entry)


@router.get("", openapi_extra=_READERS)
def list_tenants(
    request: Request,
    admin: Admin,
    reach: ReportingReach,
    paging: PagingQuery,
    search: Text | None = None,
) -> Page[TenantOut]:
    """Lists the tenants, newest first. A lead gets only their own."""
    page = admin.tenants.search(search, reach, paging)
    page.data = [_for_caller(request, tenant) for tenant in page.data]
    return page


@router.get("/{name:path}", openapi_extra=_READERS)
def get_tenant(name: Id, request: Request, admin: Admin, reach: ReportingReach) -> TenantOut:
    """Returns a tenant, with what it has used of its budgets."""
    return _for_caller(request, admin.tenants.get(name, reach))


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


def _for_caller(request: Request, tenant: TenantOut) -> TenantOut:
    if not caller_of(request).allows(Scope.ADMIN):  # A URL may hold a token.
        tenant.webhook_url = None
    return tenant
