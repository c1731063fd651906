"""What stands before every route: the key check, then the body's limit, then the parse."""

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
    """A route's `openapi_extra`. Any of the scopes will do; a change names its audited action."""
    declared = {"x-scopes": [scope, *others], "security": [{"key": []}]}
    optional = {
        "x-action": action,
        "x-max-body-bytes": max_body,
        "x-rate-limit-exempt": not is_rate_limited,
    }
    return declared | {name: value for name, value in optional.items() if value}


def public() -> dict[str, Any]:
    return {"x-scopes": []}


def new_router(prefix: str = "", kind: "type[GuardedRoute] | None" = None) -> APIRouter:
    return APIRouter(prefix=prefix, route_class=kind or GuardedRoute, strict_content_type=False)


def public_reason(error: Exception) -> str:
    """In a few words, which other callers may see."""
    if isinstance(error, ApiError):
        return error.message[:300]
    if isinstance(error, RequestValidationError):
        return "a call's body was not valid"
    return "a call could not be carried out"


def admit(request: Request, path: str, declared: Mapping[str, Any]) -> None:
    """Checks the key against what `needs` or `public` has declared for that route."""
    scopes, action = declared["x-scopes"], declared.get("x-action")
    request.state.action = action or f"{request.method} {path}"
    request.state.changes = action is not None
    exchange = exchange_of(request.scope)
    exchange.on_route_matched(path, request.method, action, not scopes or path == "/metrics")
    if scopes:
        try:
            request.app.state.authenticator.admit(request, scopes)
        finally:
            exchange.caller = getattr(request.state, "caller", None)


def caller_of(request: Request) -> Key:
    key: Key = request.state.caller
    return key


async def _entry(request: Request) -> Audit:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator.entry(request)


AuditEntry = Annotated[Audit, Depends(_entry)]


class GuardedRoute(APIRoute):
    """The check hangs on the matched route, so no spelling of a path can get round it."""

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
        handle, query_names = super().get_route_handler(), _query_names(self.dependant)

        async def guarded(request: Request) -> Response:
            admit(request, self.path, declared)
            try:
                return await admitted(request, request.app.state.authenticator)
            except Exception as error:
                await self.failed(request, error)
                raise

        async def admitted(request: Request, authenticator: Authenticator) -> Response:
            if self.path.startswith("/admin/"):  # A misspelt filter must not pass for none.
                for name in request.query_params.keys() - query_names - {"wait"}:
                    raise invalid(
                        name[:80], f"this call takes {', '.join(sorted(query_names)) or 'no query'}"
                    )
            if not self.body_field:
                return await traced(request)
            limit = max(authenticator.max_body_bytes, declared.get("x-max-body-bytes", 0))
            if body_reader := request.app.state.body_reader:
                response: Response = await body_reader.serve(self, request, limit, traced)
                return response
            return await traced(await read_request(request, limit))

        async def traced(request: Request) -> Response:
            # An error's text may repeat the caller's, so it stays out of the span.
            span = exchange_of(request.scope).span
            with use_span(span, record_exception=False, set_status_on_exception=False):
                return await handle(request)

        return guarded


async def read_json(request: Request) -> Any:
    """For a route that also takes other kinds of body, and so declares none."""
    return await (
        await read_request(request, request.app.state.authenticator.max_body_bytes)
    ).json()


def _query_names(dependant: Dependant) -> set[str]:
    return {field.alias for field in dependant.query_params}.union(
        *map(_query_names, dependant.dependencies)
    )
