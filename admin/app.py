"""The admin port's application: its routes, and the HTTP errors for its exceptions."""

import logging

import sqlalchemy as sa
from fastapi import Request, Response

from admin.adapters import routes as adapters
from admin.alerts import routes as alerts
from admin.aliases import routes as aliases
from admin.audit import routes as audit
from admin.batches import operator_routes as all_batches
from admin.batches import routes as batches
from admin.console import routes as console
from admin.console.pages import pages_router
from admin.context import Services
from admin.db.database import driver_message, is_disk_full
from admin.files import routes as files
from admin.flushes import routes as flushes
from admin.groups import routes as groups
from admin.import_roots import DISK_FULL_ERRNOS
from admin.keys import own_routes as own_key
from admin.keys import routes as keys
from admin.models import routes as models
from admin.nodes import routes as nodes
from admin.people import routes as people
from admin.profiles import routes as profiles
from admin.report_turns import ReportTurns
from admin.requests import routes as requests
from admin.responses import routes as responses
from admin.sign_in import routes as sign_in
from admin.sign_in import session_routes as session
from admin.tenants import routes as tenants
from admin.usage import routes as usage
from admin.weights import pause_routes as pause
from admin.weights import routes as weights
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError
from appliance.web.app import GuardedApp
from appliance.web.auth import Authenticator
from appliance.web.errors import ApiError, unavailable

log = logging.getLogger(__name__)
_DATABASE_ERRORS = (
    sa.exc.OperationalError,
    sa.exc.InterfaceError,
    sa.exc.TimeoutError,
    sa.exc.InternalError,  # A transaction that stalled, or a server that has become a standby.
)
_MAX_BODY_BYTES = 1 << 20
_MODEL_ROUTES = models, aliases, adapters, groups, weights, profiles, flushes
_OPERATOR_ROUTES = keys, own_key, tenants, people, alerts, usage, *_MODEL_ROUTES, audit, nodes
_TENANT_ROUTES = files, batches, responses
_CONSOLE_ROUTES = requests, pause, all_batches, console, sign_in, session


def create_app(services: Services) -> GuardedApp:
    modules = *_OPERATOR_ROUTES, *_TENANT_ROUTES, *_CONSOLE_ROUTES
    app = GuardedApp(
        "Appliance admin",
        [*(module.router for module in modules), pages_router()],
        Authenticator(
            "admin", services.key_ring, services.journal, _MAX_BODY_BYTES, accepts_cookie=True
        ),
        lambda path, error: error.body(),
    )
    app.state.services = services
    app.state.report_turns = ReportTurns()

    async def engine_down(request: Request, error: Exception) -> Response:
        return await app.respond(request, unavailable(str(error)))

    async def refused(request: Request, error: Exception) -> Response:
        assert isinstance(error, RefusedError)
        status = {"bad": 400, "conflict": 409, "late": 504}[error.kind]
        return await app.respond(request, ApiError(status, str(error)))

    async def database_down(request: Request, error: Exception) -> Response:
        log.warning("A request failed with a database error: %s", driver_message(error))
        if is_disk_full(error):
            return await app.respond(request, _disk_full())
        return await app.respond(request, unavailable("the database is not answering: try again"))

    async def os_error(request: Request, error: Exception) -> Response:
        if not isinstance(error, OSError) or error.errno not in DISK_FULL_ERRNOS:
            raise error
        return await app.respond(request, _disk_full())

    app.add_exception_handler(EngineUnavailableError, engine_down)
    app.add_exception_handler(OSError, os_error)
    app.add_exception_handler(RefusedError, refused)
    for error_type in _DATABASE_ERRORS:
        app.add_exception_handler(error_type, database_down)
    return app


def _disk_full() -> ApiError:
    message = "the server's disk is full, so nothing was stored: free some space, and try again"
    return ApiError(507, message, code="insufficient_storage")
