"""The public routes of `/auth`, which take a browser to the provider and back."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from admin.context import Admin, Services
from admin.db.database import driver_message
from admin.people.models import Identity
from admin.sign_in.attempt import ATTEMPT_COOKIE, Attempt
from admin.sign_in.cookies import Site
from admin.sign_in.fleet import wait_for_fleet
from admin.sign_in.models import Failure, ProviderOut, SignInError
from admin.sign_in.sessions import SessionSecret
from admin.workers.background import STORAGE_ERRORS
from appliance.access.journal import Audit
from appliance.web.auth import SESSION_COOKIE
from appliance.web.errors import ApiError
from appliance.web.routing import new_router, public

if TYPE_CHECKING:
    from admin.sign_in.provider import Provider

log = logging.getLogger(__name__)
router = new_router("/auth")
_CONSOLE = "../"  # Relative, so that it holds behind a proxy that adds a prefix.
_ACTION = "session.sign_in"


@router.get("/provider", openapi_extra=public())
async def get_provider(request: Request, admin: Admin) -> ProviderOut:
    """Says whether people can sign in at `/auth/login`. It does not call the provider."""
    key = admin.key_ring.find(request.cookies.get(SESSION_COOKIE, ""), time.time(), is_session=True)
    return ProviderOut(enabled=admin.provider is not None, has_session=key is not None)


@router.get("/login", include_in_schema=False, openapi_extra=public())
async def login(admin: Admin, site: Site) -> Response:
    attempt = Attempt.begin()
    try:
        url = await _provider(admin).authorization_url(attempt, site.redirect_uri)
    except SignInError as error:
        return _refuse(admin, error)
    response = RedirectResponse(url, 302)
    site.set_attempt(response, attempt)
    return response


@router.get("/callback", include_in_schema=False, openapi_extra=public())
async def callback(request: Request, admin: Admin, site: Site) -> Response:
    provider = _provider(admin)
    cookie = request.cookies.get(ATTEMPT_COOKIE, "")
    try:
        attempt = Attempt.resume(cookie, request.query_params.get("state", ""))
    except SignInError as error:  # Any site can cause this, so the browser's own attempt goes on.
        return _refuse(admin, error)
    response: Response = RedirectResponse(_CONSOLE, 302)
    try:
        identity = await provider.identify(_code(request), attempt, site.redirect_uri)
        site.set_session(response, await _start_session(admin, identity))
    except SignInError as error:
        response = _refuse(admin, error)
    site.clear_attempt(response)
    return response


def _provider(admin: Services) -> "Provider":
    if admin.provider is None:
        raise ApiError(404, "sign-in is off: start the server with --oidc-issuer, or use a key")
    return admin.provider


def _code(request: Request) -> str:
    """The code in the provider's answer. Raises for an answer that has none."""
    query = request.query_params
    if error := query.get("error"):
        failures = {
            "access_denied": Failure.DENIED,
            "server_error": Failure.PROVIDER_UNREACHABLE,
            "temporarily_unavailable": Failure.PROVIDER_UNREACHABLE,
        }
        cause = f"the provider answered {error}: {query.get('error_description', 'no reason')}"
        raise SignInError(failures.get(error, Failure.INVALID_RESPONSE), cause)
    if not query.get("code"):
        raise SignInError(Failure.INVALID_RESPONSE, "the provider's answer has no code")
    return query["code"]


async def _start_session(admin: Services, identity: Identity) -> SessionSecret:
    if not admin.key_ring.is_loaded:  # Publishing keys would make the appliance ready too soon.
        raise SignInError(Failure.PROVIDER_UNREACHABLE, "the server is starting")
    entry = Audit(actor="unknown", action=_ACTION, port="admin")
    config = _provider(admin).config
    try:
        secret = await asyncio.to_thread(admin.sessions.sign_in, identity, config, entry)
    except STORAGE_ERRORS as error:
        cause = f"cannot store the session: {driver_message(error)}"
        raise SignInError(Failure.PROVIDER_UNREACHABLE, cause, actor_name=identity.name) from None
    await wait_for_fleet(admin.database, admin.key_publisher.revision)
    return secret


def _refuse(admin: Services, error: SignInError) -> Response:
    """Logs and audits a failure, and sends the browser back to the console with its code."""
    detail = f"{error.code}: {str(error)[:300]}"
    log.warning("A sign-in failed: %r", detail)
    entry = Audit(
        actor=error.actor,
        actor_name=error.actor_name,
        action=_ACTION,
        port="admin",
        detail=detail.encode(errors="replace").decode(),  # JSON may hold lone surrogates.
        time=time.time(),
    )
    is_outage = error.code is Failure.PROVIDER_UNREACHABLE
    admin.journal.write_coalesced(entry, "failed" if is_outage else "refused")
    url = f"{_CONSOLE}#sign-in-error={error.code}"
    return RedirectResponse(url, 302, {"Cache-Control": "no-store"})
