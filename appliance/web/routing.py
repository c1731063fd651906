"""The steps before every route's function: the key check, the body's limit, and the parse."""

from collections.abc import Callable, Coroutine, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from opentelemetry.trace import use_span

from appliance.access.journal import Audit
from appliance.access.keys import Key, Scope
from appliance.web.auth import Authenticator
from appliance.web.bodies import read_request
from appliance.web.errors import ApiError, invalid
from appliance.web.exchange import exchange_of


def needs(
    scope: Scope,
    *others: Scope,
    action: str | None = None,
    max_body: int = 0,
    is_rate_limited: bool = True,
) -> dict[str, Any]:
    """The `openapi_extra` of a route that needs a key with any of these scopes.

    A route that changes something names its audited `action`. `max_body` raises its body limit.
    """
    declared = {"x-scopes": [scope, *others], "security": [{"key": []}]}
    optional = {
        "x-action": action,
        "x-max-body-bytes": max_body,
        "x-rate-limit-exempt": not is_rate_limited,
    }
    return declared | {name: value for name, value in optional.items() if value}


def public() -> dict[str, Any]:
    """The `openapi_extra` of a route that needs no key."""
    return {"x-scopes": []}


def new_router(prefix: str = "", kind: "type[GuardedRoute] | None" = None) -> APIRouter:
    """A router whose routes must declare `needs` or `public`."""
    return APIRouter(prefix=prefix, route_class=kind or GuardedRoute, strict_content_type=False)


def public_reason(error: Exception) -> str:
    """A short reason for a failure, which callers other than the one who failed may see."""
    if isinstance(error, ApiError):
        return error.message[:300]
    if isinstance(error, RequestValidationError):
        return "a call's body was not valid"
    return "a call could not be carried out"


def authorize(request: Request, path: str, declared: Mapping[str, Any]) -> None:
    """Checks the key against what `needs` or `public` has declared for that route."""
    scopes = declared["x-scopes"]
    action = declared.get("x-action")
    request.state.action = action or f"{request.method} {path}"
    request.state.is_change = action is not None
    exchange = exchange_of(request.scope)
    is_quiet = not scopes or path == "/metrics"
    exchange.on_route_matched(path, request.method, action, is_quiet)
    if scopes:
        try:
            request.app.state.authenticator.admit(request, scopes)
        finally:
            exchange.caller = getattr(request.state, "caller", None)


def authorize_again(request: Request) -> None:
    """Repeats the key check once a body has arrived, which a caller may hold back for long."""
    if scopes := request.scope["route"].scopes:
        request.app.state.authenticator.admit(request, scopes)


def caller_of(request: Request) -> Key:
    key: Key = request.state.caller
    return key


async def _audit_entry(request: Request) -> Audit:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator.audit_entry(request)


AuditEntry = Annotated[Audit, Depends(_audit_entry)]


class GuardedRoute(APIRoute):
    """A route that checks the caller's key before it reads the body.

    The check hangs on the matched route, so no spelling of a path can get round it.
    """

    @property
    def action(self) -> str | None:
        return (self.openapi_extra or {}).get("x-action")

    @property
    def scopes(self) -> list[Scope]:
        scopes: list[Scope] = (self.openapi_extra or {})["x-scopes"]
        return scopes

    @property
    def is_rate_limited(self) -> bool:
        """Whether a call with a body counts as one of its key's requests."""
        is_exempt = (self.openapi_extra or {}).get("x-rate-limit-exempt")
        return self.scopes == [Scope.INFERENCE] and not is_exempt

    async def failed(self, request: Request, error: Exception) -> None:
        """Runs before the reply to any call that has passed the key check and then failed."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        declared = self.openapi_extra or {}
        if "x-scopes" not in declared:
            raise TypeError(f"{self.path} declares no scope: pass openapi_extra=needs(...)")
        handle = super().get_route_handler()
        query_names = _query_names(self.dependant)

        async def authorize_and_handle(request: Request) -> Response:
            authorize(request, self.path, declared)
            try:
                if self.path.startswith("/admin/"):
                    _refuse_unknown_query(request, query_names)
                return await read_and_handle(request)
            except Exception as error:
                await self.failed(request, error)
                raise

        async def read_and_handle(request: Request) -> Response:
            if not self.body_field:
                return await handle_in_span(request)
            state = request.app.state
            max_bytes = max(state.authenticator.max_body_bytes, declared.get("x-max-body-bytes", 0))
            if reader := state.body_reader:
                response: Response = await reader.serve(self, request, max_bytes, handle_in_span)
                return response
            parsed = await read_request(request, max_bytes)
            authorize_again(request)
            return await handle_in_span(parsed)

        async def handle_in_span(request: Request) -> Response:
            # An error's text may repeat the caller's, so it stays out of the span.
            span = exchange_of(request.scope).span
            with use_span(span, record_exception=False, set_status_on_exception=False):
                return await handle(request)

        return authorize_and_handle


async def read_json(request: Request) -> Any:
    """Reads a JSON body for a route that also takes other kinds, and so declares none."""
    parsed = await read_request(request, request.app.state.authenticator.max_body_bytes)
    return await parsed.json()


def _query_names(dependant: Dependant) -> set[str]:
    """The query parameters that a route and its dependencies take."""
    names = {field.alias for field in dependant.query_params}
    return names.union(*map(_query_names, dependant.dependencies))


def _refuse_unknown_query(request: Request, known: set[str]) -> None:
    """Raises 400 for an unknown parameter, so that a misspelt filter does not pass for none."""
    if unknown := request.query_params.keys() - known - {"wait"}:
        takes = ", ".join(sorted(known)) or "no query"
        raise invalid(unknown.pop()[:80], f"this call takes {takes}")
