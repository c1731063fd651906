"""The route of `/admin/v1/audit`."""

from admin.audit.models import AuditOut
from admin.context import Admin
from admin.fields import Page, PagingQuery, Text, Time
from admin.report_turns import IN_TURN
from admin.tenants.reach import ManagingReach
from appliance.access.keys import Scope
from appliance.web.routing import needs, new_router

router = new_router("/admin/v1/audit")


@router.get("", dependencies=IN_TURN, openapi_extra=needs(Scope.ADMIN, Scope.TENANT))
def list_audit(
    admin: Admin,
    reach: ManagingReach,
    paging: PagingQuery,
    search: Text | None = None,
    actor: Text | None = None,
    action: Text | None = None,
    target: Text | None = None,
    tenant: Text | None = None,
    outcome: Text | None = None,
    since: Time | None = None,
    until: Time | None = None,
) -> Page[AuditOut]:
    """Lists the audit log, newest first. `search` looks in actors, actions, targets and details.

    `target` is an id or a name. A lead gets only their tenant's entries.
    """
    filters = {"actor": actor, "action": action, "target": target, "outcome": outcome}
    filters["tenant"] = reach.confine(tenant)
    return admin.audit.search(search, filters, since, until, paging)
