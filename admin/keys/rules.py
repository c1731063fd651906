"""What a team's lead or member may make of a key: nothing beyond their tenant's limits."""

from typing import Any

from admin.keys.models import KeyRow
from admin.limits import RATE_LIMITS
from admin.tenants.models import TenantRow
from admin.tenants.reach import forbidden
from appliance.access.keys import Scope
from appliance.access.periods import Period

_LONGEST_FIRST = list(Period)


def check_within_tenant(key: KeyRow, changed: dict[str, Any], tenant: TenantRow | None) -> None:
    """Raises 403 for a changed field that passes the tenant's. What an admin has set may stay.

    A key may have no limit of some kind, since its tenant's holds for it anyway.
    """
    if key.scopes != [Scope.INFERENCE]:
        raise forbidden("scopes", "only an admin gives a key more than `inference`")
    max_weight = (tenant and tenant.weight) or 1
    if "weight" in changed and key.weight > max_weight:
        raise forbidden("weight", f"it cannot be above the tenant's, which is {max_weight:g}")
    if tenant is None:
        return
    names = [name for name in RATE_LIMITS if name in changed]
    is_within_period = _LONGEST_FIRST.index(key.period) >= _LONGEST_FIRST.index(tenant.period)
    if is_within_period and changed.keys() & {"token_budget", "budget_period"}:
        names.append("token_budget")
    for name in names:
        limit = getattr(tenant, name)
        if limit is not None and (getattr(key, name) or 0) > limit:
            raise forbidden(name, f"it cannot be above the tenant's, which is {limit:,}")
    if tenant.models is not None and (more := set(changed.get("models") or ()) - {*tenant.models}):
        raise forbidden("models", f"{min(more)!r} is not among the tenant's models")
