"""The routes of `/admin/v1/cache-flushes`."""

from admin.context import Admin
from admin.fields import Page, PagingQuery
from admin.flushes.models import FlushOut, NewFlush
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/cache-flushes")


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="cache.flush"))
async def flush_cache(admin: Admin, entry: AuditEntry, body: NewFlush | None = None) -> FlushOut:
    """Evicts cached prefixes. Running requests go on."""
    return await admin.flushes.create(body or NewFlush(), entry)


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
def list_flushes(admin: Admin, paging: PagingQuery) -> Page[FlushOut]:
    """Lists past flushes, newest first."""
    return admin.flushes.page(paging)
