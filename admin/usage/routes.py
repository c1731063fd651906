"""The routes of usage reports and monthly statements."""

from dataclasses import dataclass
from functools import partial
from typing import IO, Annotated, Literal

from fastapi import Depends, Path, Query, Request
from fastapi.responses import StreamingResponse

from admin.context import Admin, Services
from admin.fields import Page, Paging, PagingQuery, Text, Time
from admin.report_turns import IN_TURN
from admin.tenants.reach import Reach, ReportingReach
from admin.usage.models import StatementOut, UsageOut
from admin.usage.query import UsageQuery
from appliance.access.keys import ANONYMOUS, Scope
from appliance.web.errors import ApiError
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/admin/v1")
_READERS = needs(Scope.METRICS, Scope.TENANT)
_CHUNK_BYTES = 64 << 10
_Format = Literal["json", "csv"]
_Month = Annotated[str, Path(pattern=r"^2[0-9]{3}-(0[1-9]|1[0-2])$", examples=["2026-12"])]


@dataclass(frozen=True)
class _Report:
    """The parameters that all usage reports take."""

    model: Text | None = None
    user: Text | None = None
    since: Time | None = None
    until: Time | None = None
    group_by: Annotated[list[str] | None, Query()] = None
    order: Literal["tokens", "requests", "cost"] | None = None
    format: _Format = "json"

    def answer(
        self, admin: Services, paging: Paging, **filters: str | None
    ) -> Page[UsageOut] | StreamingResponse:
        filters |= {"model": self.model, "user": self.user}
        group_by = self.group_by or ["key_id", "model"]
        query = UsageQuery.parse(filters, self.since, self.until, group_by, self.order)
        if self.format == "csv":
            return _csv_response(admin.usage.csv(query), "usage")
        return admin.usage.page(query, paging)


@router.get(
    "/usage",
    response_model=Page[UsageOut],
    response_model_exclude_unset=True,
    dependencies=IN_TURN,
    openapi_extra=_READERS,
)
def get_usage(
    admin: Admin,
    reach: ReportingReach,
    paging: PagingQuery,
    report: Annotated[_Report, Depends()],
    key_id: Text | None = None,
    tenant: Text | None = None,
) -> Page[UsageOut] | StreamingResponse:
    """Returns the tokens used and their cost, by key and model unless `group_by` says otherwise.

    `group_by=none` gives one total. With `order`, the largest come first. A lead gets only their
    tenant's.
    """
    return report.answer(admin, paging, key_id=key_id, tenant=_tenant(admin, reach, tenant))


@router.get(
    "/me/usage",
    response_model=Page[UsageOut],
    response_model_exclude_unset=True,
    dependencies=IN_TURN,
    openapi_extra=needs(*Scope),
)
def get_own_usage(
    request: Request, admin: Admin, paging: PagingQuery, report: Annotated[_Report, Depends()]
) -> Page[UsageOut] | StreamingResponse:
    """Returns the usage of the caller's own key, in its present tenant."""
    caller = caller_of(request)
    if caller.id == ANONYMOUS.id:
        raise ApiError(404, "a caller with no key has no usage of its own", code="not_found")
    return report.answer(admin, paging, key_id=caller.id, tenant=caller.tenant)


@router.get(
    "/statements/{month}",
    response_model=StatementOut,
    response_model_exclude_unset=True,
    dependencies=IN_TURN,
    openapi_extra=_READERS,
)
def get_statement(
    month: _Month,
    admin: Admin,
    reach: ReportingReach,
    paging: PagingQuery,
    tenant: Text | None = None,
    format: _Format = "json",
) -> StatementOut | StreamingResponse:
    """Returns a UTC month's usage and cost by tenant, key and model. A lead gets their tenant's."""
    tenant = _tenant(admin, reach, tenant)
    if format == "csv":
        return _csv_response(admin.usage.statement_csv(month, tenant), f"statement-{month}")
    return admin.usage.statement(month, tenant, paging)


def _tenant(admin: Services, reach: Reach, name: str | None) -> str | None:
    if reach.tenant:
        return reach.confine(name)
    return admin.tenant_names.for_filter(name, covers_past=True)


def _csv_response(file: IO[bytes], name: str) -> StreamingResponse:
    chunks = iter(partial(file.read, _CHUNK_BYTES), b"")
    headers = {"Content-Disposition": f'attachment; filename="{name}.csv"'}
    return StreamingResponse(chunks, media_type="text/csv", headers=headers)
