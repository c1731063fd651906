"""The admin port's application."""

import logging

import sqlalchemy as sa
from fastapi import Request, Response
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from admin.adapters import routes as adapters
from admin.audit import routes as audit
from admin.context import Services
from admin.db import cause
from admin.flushes import routes as flushes
from admin.groups import routes as groups
from admin.keys import routes as keys
from admin.nodes import routes as nodes
from admin.profiles import routes as profiles
from admin.usage import routes as usage
from admin.weights import routes as weights
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError
from appliance.web.app import GuardedApp
from appliance.web.errors import ApiError, unavailable
from appliance.web.gate import RELAY_HEADER, RELAYED, Gate

log = logging.getLogger(__name__)
_MAX_BODY_BYTES = 1 << 20
_ROUTES = keys, usage, adapters, groups, weights, profiles, flushes, audit, nodes


def create_app(services: Services) -> GuardedApp:
    app = GuardedApp(
        "Appliance admin",
        [module.router for module in _ROUTES],
        Gate("admin", services.ring, services.journal, _MAX_BODY_BYTES),
        ApiError.body,
    )
    app.state.services = services

    async def engine_down(request: Request, error: Exception) -> Response:
        return await app.respond(request, unavailable(str(error)))

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, RefusedError)
        status = {"bad": 400, "conflict": 409, "late": 504}[error.kind]
        return await app.respond(request, ApiError(status, str(error)))

    async def database_down(request: Request, error: Exception) -> Response:
        log.warning("A call met a database fault: %s", cause(error))
        return await app.respond(request, unavailable("the database is not answering: try again"))

    app.add_exception_handler(EngineUnavailableError, engine_down)
    app.add_exception_handler(RefusedError, refused)
    for kind in (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError):
        app.add_exception_handler(kind, database_down)
    return app


def for_fronts(app: ASGIApp) -> ASGIApp:
    """For the private socket alone, where a front names the key that it has checked."""

    async def relayed(scope: Scope, receive: Receive, send: Send) -> None:
        scope[RELAYED] = Headers(scope=scope).get(RELAY_HEADER, "")
        await app(scope, receive, send)

    return relayed
