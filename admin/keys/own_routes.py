"""The routes by which any key reads about itself."""

from fastapi import Request
from pydantic import BaseModel
from yarl import URL

from admin.context import Admin
from admin.keys.models import KeyOut, KeyRow
from admin.keys.store import find_tenant
from admin.keys.usable_models import UsableModel, usable_models
from admin.report_turns import IN_TURN
from admin.sign_in.models import Caller
from admin.tenants.models import TenantLimits
from appliance.access.keys import Scope
from appliance.web.auth import SESSION_COOKIE
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/admin/v1/me")


class OwnLimits(BaseModel):
    """The limits of the caller's key and of its tenant, with what each has used."""

    key: KeyOut | None  # None for a caller with no key, such as a person who has signed in.
    tenant: TenantLimits | None  # None for a key's private tenant.
    currency: str
    models: list[UsableModel]
    # Where to call them, as in the status.
    route: str
    data_port: int | None
    public_url: str | None


@router.get("", openapi_extra=needs(*Scope))
async def get_caller(request: Request, admin: Admin) -> Caller:
    """Returns who the caller is. It needs no database."""
    cookie = request.cookies.get(SESSION_COOKIE, "")
    return Caller.of(caller_of(request), cookie, admin.config.currency)


@router.get("/limits", dependencies=IN_TURN, openapi_extra=needs(*Scope))
def get_own_limits(request: Request, admin: Admin) -> OwnLimits:
    """Returns the limits of the caller's key and tenant, and what each has used of its budget."""
    caller = caller_of(request)
    admin.ingester.ingest()
    with admin.database.read() as session:
        key = None if caller.is_session else session.get(KeyRow, caller.id)
        tenant = find_tenant(session, caller.tenant)
        return OwnLimits(
            key=admin.keys.show(session, [key])[0] if key else None,
            tenant=admin.tenants.show(session, [tenant])[0] if tenant else None,
            currency=admin.config.currency,
            models=usable_models(admin, caller),
            route=admin.config.example_route,
            data_port=URL(admin.config.data_url).port,
            public_url=admin.config.public_url,
        )
