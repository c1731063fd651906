from typing import Annotated, Literal

from fastapi import Query
from fastapi.responses import StreamingResponse

from admin.context import Admin
from admin.fields import Page, PageOf, Text, Time
from admin.usage.models import UsageOut
from admin.usage.service import Question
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
    paging: PageOf,
    key_id: Text | None = None,
    tenant: Text | None = None,
    model: Text | None = None,
    since: Time | None = None,
    until: Time | None = None,
    group_by: Annotated[list[str] | None, Query()] = None,
    order: Literal["tokens", "requests"] | None = None,
    format: Literal["json", "csv"] = "json",
) -> Page[UsageOut] | StreamingResponse:
    """Groups by key and model unless told otherwise; `group_by=none` gives one total.

    With `order`, the largest come first.
    """
    tenant = admin.tenants.for_filter(tenant, covers_past=True)
    equal = {"key_id": key_id, "tenant": tenant, "model": model}
    question = Question.parse(equal, since, until, group_by or ["key_id", "model"], order)
    if format == "json":
        return admin.usage.page(question, paging)
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    return StreamingResponse(admin.usage.csv(question), media_type="text/csv", headers=headers)
