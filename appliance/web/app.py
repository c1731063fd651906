"""The FastAPI application of a port, and the conversion of any exception to an API error."""

from collections.abc import Callable, Iterable
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from appliance import __version__
from appliance.telemetry.metrics import HttpMetrics
from appliance.telemetry.traces import Tracing
from appliance.web.auth import Authenticator
from appliance.web.errors import ApiError, invalid
from appliance.web.exchange import exchange_of, with_exchanges
from appliance.web.routing import GuardedRoute


class GuardedApp(FastAPI):
    """A FastAPI application whose routes all declare a scope, and whose errors have one shape."""

    def __init__(
        self,
        title: str,
        routers: Iterable[APIRouter],
        authenticator: Authenticator,
        error_body: Callable[[str, ApiError], object],
    ) -> None:
        """`error_body` makes the JSON of an error, given the request's path."""
        super().__init__(
            title=title,
            version=__version__,
            redoc_url=None,
            redirect_slashes=False,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # See `observed`.
        )
        self._actions: set[str] = set()
        self._error_body = error_body
        self.state.authenticator = authenticator
        self.state.body_reader = None  # Only the data port has one.
        for router in routers:
            for route in router.routes:
                if not isinstance(route, GuardedRoute):
                    raise TypeError("a route declares no scope: make its router with new_router()")
                if route.action:
                    self._actions.add(route.action)
            self.router.routes += router.routes  # An included router would be searched twice.

        for kind in (ApiError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
            self.add_exception_handler(kind, self.respond)

    def observed(self, tracing: Tracing, counts_operations: bool = True) -> ASGIApp:
        """The application, wrapped so that each call gets an id, metrics, a span and a log line."""
        actions = self._actions if counts_operations else ()
        metrics = HttpMetrics(self.state.authenticator.port, actions)
        self.state.metrics = metrics  # A process can keep only one copy of each counter.
        return with_exchanges(self, metrics, tracing)

    async def respond(self, request: Request, cause: Exception) -> JSONResponse:
        """Records a failed call, and returns its error response."""
        error = record_failure(request, cause)
        body = self._error_body(request.scope["path"], error)
        return JSONResponse(body, error.status, error.headers)

    def openapi(self) -> dict[str, Any]:
        """The OpenAPI document, with the key's scheme, and with 400 in place of FastAPI's 422."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for methods in schema["paths"].values():
            for operation in methods.values():
                if operation["responses"].pop("422", None):
                    operation["responses"]["400"] = {"description": "Bad input"}
        return schema


def record_failure(request: Request, cause: Exception) -> ApiError:
    """Audits and counts a call that has failed, and returns the error for its caller."""
    error = as_api_error(cause)
    request.app.state.authenticator.audit_failure(request, error)
    exceeded_limit = error.param if error.status == 429 else None
    exchange_of(request.scope).on_error(exceeded_limit or str(error.status), error.message)
    return error


def as_api_error(cause: Exception) -> ApiError:
    """The error that a caller sees for an exception. An unexpected one reveals nothing."""
    match cause:
        case ApiError():
            return cause
        case RequestValidationError():
            return _first_invalid_field(cause)
        case HTTPException():
            return ApiError(cause.status_code, cause.detail, headers=cause.headers)
        case ClientDisconnect():
            return ApiError(400, "the client left before its body was complete")
    return ApiError(500, "internal error: see the server's log")


def _first_invalid_field(cause: RequestValidationError) -> ApiError:
    details = cause.errors()[0]
    path = [str(part)[:80] for part in details["loc"][1:]]
    if path[1:2] == ["0"] and isinstance(cause.body, dict):
        # A single value that stands for a whole batch was wrapped in a list: hide that index.
        was_wrapped = not isinstance(cause.body.get(path[0]), list)
        if was_wrapped:
            del path[1]
    field = ".".join(path) or "body"
    return invalid(field, details["msg"].removeprefix("Value error, "))
