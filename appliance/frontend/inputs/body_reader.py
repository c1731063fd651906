"""How a body enters the data port: counted, then parsed and validated in its tenant's turn."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar, get_args

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.inputs.body import Body, ValidationContext
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.inputs.json_budget import JsonBudget
from appliance.frontend.inputs.thread_pools import JSON_BYTES, PreprocessingPool, TenantSemaphores
from appliance.web.bodies import ParsedRequest, parse_body, read_body, read_request
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import GuardedRoute, caller_of

B = TypeVar("B", bound=Body)
_LARGE_BODIES_PER_TENANT = 16  # In memory and not yet prepared. Further ones are not read yet.


class BodyReader:
    """The steps between a route's key check and its function."""

    def __init__(
        self, preprocessing: PreprocessingPool, calls: CallLimits, max_body_bytes: int
    ) -> None:
        self._preprocessing = preprocessing
        self._calls = calls
        self._max_body_bytes = max_body_bytes
        self._large_bodies = TenantSemaphores(_LARGE_BODIES_PER_TENANT)

    async def serve(
        self,
        route: GuardedRoute,
        request: Request,
        limit: int,
        handle: Callable[[Request], Awaitable[Response]],
    ) -> Response:
        """Calls `handle` with a request whose `json()` is the validated body."""
        validation = ValidationContext(
            JsonBudget(self._max_body_bytes), exchange_of(request.scope).ignored
        )
        request.state.validation = validation
        async with AsyncExitStack() as held:
            held.enter_context(rename_error_fields(validation.caller_names))
            if Scope.INFERENCE in route.scopes:
                parsed = await self._read_in_turn(route, request, limit, held)
            else:  # A control operation waits for nobody.
                parsed = await read_request(request, limit)
                body = _validated(route, await parsed.json(), validation)
                parsed = ParsedRequest(request, await parsed.body(), body)
            return await handle(parsed)

    async def validate(
        self,
        request: Request,
        model: type[B],
        make_fields: Callable[[], dict[str, Any]],
        is_slow: bool = False,
    ) -> B:
        """The body that a route makes out of its own, validated in the tenant's turn."""
        size = len(await request.body()) // JSON_BYTES
        return await self._preprocessing.run(
            request, size, lambda: model.read(make_fields(), request.state.validation), is_slow
        )

    async def _read_in_turn(
        self, route: GuardedRoute, request: Request, limit: int, held: AsyncExitStack
    ) -> ParsedRequest:
        caller, validation = caller_of(request), request.state.validation
        if route.is_rate_limited:
            self._calls.admit(caller, exchange_of(request.scope))
        wait_for_room = partial(held.enter_async_context, self._large_bodies.of(caller.tenant))
        raw = await read_body(request, limit, wait_for_room)

        def work() -> object:
            try:
                validation.budget.charge(raw)
            except ValueError as error:
                raise invalid("body", str(error)) from None
            return _validated(route, parse_body(raw), validation)

        body = await self._preprocessing.run(request, len(raw) // JSON_BYTES, work)
        return ParsedRequest(request, raw, body)


def _validated(route: GuardedRoute, data: object, validation: ValidationContext) -> object:
    """The data as the route's model. What is no object, or has no model, is left to FastAPI."""
    assert route.body_field
    annotation = route.body_field.field_info.annotation
    for kind in annotation, *get_args(annotation):
        if isinstance(data, dict) and isinstance(kind, type) and issubclass(kind, Body):
            return kind.read(data, validation)
    return data
