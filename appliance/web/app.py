"""An application whose every error has one shape, and the server that runs it."""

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
from appliance.web.exchange import exchange_of, observed
from appliance.web.routing import GuardedRoute


class GuardedApp(FastAPI):
    def __init__(
        self,
        title: str,
        routers: Iterable[APIRouter],
        authenticator: Authenticator,
        error_body: Callable[[str, ApiError], object],
    ) -> None:
        """`error_body` is given the request's path."""
        super().__init__(
            title=title,
            version=__version__,
            redoc_url=None,
            redirect_slashes=False,
            telemetry={"tracing": False, "metrics": False, "logs": False},  # See `observed`.
        )
        self._actions: set[str] = set()
        self.state.authenticator = authenticator
        self.state.body_reader = None  # The data port reads its bodies through one.
        self._error_body = error_body
        for router in routers:
            for route in router.routes:
                if not isinstance(route, GuardedRoute):
                    raise TypeError("a route declares no scope: make its router with new_router()")
                self._actions |= {route.action} if route.action else set()
            self.router.routes += router.routes  # An included router would be searched twice.

        for kind in (ApiError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
            self.add_exception_handler(kind, self.respond)

    def observed(self, tracing: Tracing, counts_operations: bool = True) -> ASGIApp:
        metrics = HttpMetrics(
            self.state.authenticator.port, self._actions if counts_operations else ()
        )
        self.state.metrics = metrics  # A process can keep only one copy of each counter.
        return observed(self, metrics, tracing)

    async def respond(self, request: Request, cause: Exception) -> JSONResponse:
        error = refuse(request, cause)
        return JSONResponse(
            self._error_body(request.scope["path"], error), error.status, error.headers
        )

    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for methods in schema["paths"].values():
            for operation in methods.values():
                if operation["responses"].pop("422", None):
                    operation["responses"]["400"] = {"description": "Bad input"}
        return schema


def refuse(request: Request, cause: Exception) -> ApiError:
    """Audits and counts a call that has failed."""
    error = as_api_error(cause)
    request.app.state.authenticator.refused(request, error)
    reason = error.param if error.status == 429 else None
    exchange_of(request.scope).refused(reason or str(error.status), error.message)
    return error


def as_api_error(cause: Exception) -> ApiError:
    match cause:
        case ApiError():
            return cause
        case RequestValidationError():
            fault = cause.errors()[0]
            place = [str(part)[:80] for part in fault["loc"][1:]]
            # A single value that stands for a whole batch was wrapped in a list.
            given = cause.body.get(place[0]) if place and isinstance(cause.body, dict) else []
            if place[1:2] == ["0"] and not isinstance(given, list):
                del place[1]
            field = ".".join(place) or "body"
            return invalid(field, fault["msg"].removeprefix("Value error, "))
        case HTTPException():
            return ApiError(cause.status_code, cause.detail, headers=cause.headers)
        case ClientDisconnect():
            return ApiError(400, "the client left before its body was complete")
    return ApiError(500, "internal error: see the server's log")
