"""The routes of `/admin/v1/batches`: all tenants' batches, but not their files."""

from datetime import datetime

from sqlmodel import col, select

from admin.audit.models import AuditRow
from admin.batches.models import BatchRow
from admin.context import Admin
from admin.fields import Id, Output, Page, PagingQuery, Text
from admin.keys.models import KeyRow
from appliance.access.keys import Scope
from appliance.web.errors import not_found
from appliance.web.routing import AuditEntry, needs, new_router

router = new_router("/admin/v1/batches")


class BatchOut(Output):
    """A batch as operators see it."""

    id: str
    tenant: str
    key_id: str
    key_name: str
    endpoint: str
    status: str
    error: str | None
    total: int = 0
    completed: int = 0
    failed: int = 0
    tokens: int
    created_at: datetime


@router.get("", openapi_extra=needs(Scope.METRICS))
def list_all_batches(
    admin: Admin, paging: PagingQuery, tenant: Text | None = None
) -> Page[BatchOut]:
    """Lists the batches of all tenants, newest first."""
    query = select(BatchRow)
    if tenant:
        query = query.filter_by(tenant=admin.tenant_names.for_filter(tenant, covers_past=True))
    with admin.database.read() as session:
        rows, cursor = paging.fetch(session, query, BatchRow.number)
        is_owner = col(KeyRow.id).in_({row.key_id for row in rows})
        names = dict(session.exec(select(KeyRow.id, KeyRow.name).where(is_owner)).all())
    return Page(data=[_out(row, names.get(row.key_id)) for row in rows], next_cursor=cursor)


@router.post(
    "/{name}/cancel", status_code=204, openapi_extra=needs(Scope.ADMIN, action="batch.cancel")
)
def cancel_any_batch(name: Id, admin: Admin, entry: AuditEntry) -> None:
    """Cancels a batch of any tenant. The results so far are kept."""
    with admin.database.read() as session:
        tenant = session.exec(select(BatchRow.tenant).filter_by(id=name)).first()
    if tenant is None:
        raise not_found("batch", name)
    admin.batches.cancel(tenant, name)
    admin.database.add(AuditRow.of(entry, target=name, detail=f"of the tenant {tenant}"))


def _out(row: BatchRow, key_name: str | None) -> BatchOut:
    """A batch for operators. An error's message may quote a row, so only its code is shown."""
    fields = {
        "key_name": key_name or row.key_id,
        "error": row.errors[0].get("code") if row.errors else None,
        "tokens": row.counts.get("input_tokens", 0) + row.counts.get("output_tokens", 0),
    }
    return BatchOut.model_validate(row.model_dump() | row.counts | fields)
