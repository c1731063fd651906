"""The route of `/admin/v1/usage`."""

from typing import Annotated, Literal

from fastapi import Query
from fastapi.responses import StreamingResponse

from admin.context import Admin
from admin.fields import Page, PagingQuery, Text, Time
from admin.usage.models import UsageOut
from admin.usage.query import UsageQuery
from appliance.access.keys import Scope
from appliance.web.routing import needs, new_router

router = new_router("/admin/v1/usage")


@router.get(
    "",
    response_model=Page[UsageOut],
    response_model_exclude_unset=True,
    openapi_extra=needs(Scope.METRICS),
)
def get_usage(
    admin: Admin,
    paging: PagingQuery,
    key_id: Text | None = None,
    tenant: Text | None = None,
    model: Text | None = None,
    since: Time | None = None,
    until: Time | None = None,
    group_by: Annotated[list[str] | None, Query()] = None,
    order: Literal["tokens", "requests"] | None = None,
    format: Literal["json", "csv"] = "json",
) -> Page[UsageOut] | StreamingResponse:
    """Returns the tokens used, by key and model unless `group_by` says otherwise.

    `group_by=none` gives one total. With `order`, the largest come first.
    """
    tenant = admin.tenants.for_filter(tenant, covers_past=True)
    filters = {"key_id": key_id, "tenant": tenant, "model": model}
    query = UsageQuery.parse(filters, since, until, group_by or ["key_id", "model"], order)
    if format == "json":
        return admin.usage.page(query, paging)
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    return StreamingResponse(admin.usage.csv(query), media_type="text/csv", headers=headers)
