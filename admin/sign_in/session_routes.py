"""The routes of `/admin/v1/session`, by which a person changes tenant and signs out."""

import asyncio
import time
from typing import Annotated

from fastapi import Depends, Request, Response

from admin.context import Admin
from admin.sign_in.cookies import Site
from admin.sign_in.fleet import wait_for_fleet
from admin.sign_in.models import Caller, TenantSwitch
from appliance.access.keys import Scope
from appliance.web.auth import SESSION_COOKIE
from appliance.web.errors import ApiError, unauthorized
from appliance.web.routing import AuditEntry, caller_of, needs, new_router

router = new_router("/admin/v1/session")
_PEOPLE = Scope.ADMIN, Scope.TENANT, Scope.MEMBER


async def _cookie(request: Request) -> str:
    if not caller_of(request).is_session:
        raise ApiError(404, "this call was made with a key, which has no session", code="not_found")
    return request.cookies[SESSION_COOKIE]


_Cookie = Annotated[str, Depends(_cookie)]


@router.post("", openapi_extra=needs(*_PEOPLE, action="session.switch"))
async def switch_tenant(
    body: TenantSwitch,
    cookie: _Cookie,
    request: Request,
    response: Response,
    admin: Admin,
    site: Site,
    entry: AuditEntry,
) -> Caller:
    """Moves the session to another of the person's tenants, with a new cookie and CSRF token.

    It ends no later than it would have.
    """
    secret = await asyncio.to_thread(
        admin.sessions.switch, caller_of(request), cookie, body.tenant, entry
    )
    await wait_for_fleet(admin.database, admin.key_publisher.revision)
    key = admin.key_ring.find(secret.value, time.time(), is_session=True)
    if key is None:
        raise unauthorized("the session has ended: sign in again")
    site.set_session(response, secret)
    return Caller.of(key, secret.value, admin.config.currency)


@router.delete("", status_code=204, openapi_extra=needs(*_PEOPLE, action="session.sign_out"))
def sign_out(
    cookie: _Cookie,
    request: Request,
    response: Response,
    admin: Admin,
    site: Site,
    entry: AuditEntry,
) -> None:
    """Ends the session of this cookie. The person stays signed in at the provider."""
    admin.sessions.sign_out(caller_of(request), cookie, entry)
    site.clear_session(response)
