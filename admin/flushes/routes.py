from admin.context import Admin
from admin.fields import Page, PageOf
from admin.flushes.models import FlushOut, NewFlush
from appliance.access.keys import Scope
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/cache-flushes")


@router.post("", status_code=201, openapi_extra=needs(Scope.WEIGHTS, action="cache.flush"))
async def flush_cache(admin: Admin, entry: AuditEntry, body: NewFlush | None = None) -> FlushOut:
    return await admin.flushes.create(body or NewFlush(), entry)


@router.get("", openapi_extra=needs(Scope.WEIGHTS))
def list_flushes(admin: Admin, paging: PageOf) -> Page[FlushOut]:
    return admin.flushes.page(paging)
