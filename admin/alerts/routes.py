"""The route of `/admin/v1/alerts`."""

from admin.alerts.models import AlertOut
from admin.context import Admin
from admin.fields import Page, PagingQuery, Text
from admin.tenants.reach import ReportingReach
from appliance.access.keys import Scope
from appliance.web.routing import needs, new_router

router = new_router("/admin/v1/alerts")


@router.get("", openapi_extra=needs(Scope.METRICS, Scope.TENANT, Scope.MEMBER))
def list_alerts(
    admin: Admin, reach: ReportingReach, paging: PagingQuery, tenant: Text | None = None
) -> Page[AlertOut]:
    """Lists the alerts of the budgets' current periods. A lead or a member gets their tenant's."""
    return admin.alerts.current(reach.confine(tenant), paging)
