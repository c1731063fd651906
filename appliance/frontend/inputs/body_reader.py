"""Reads a data-port body: rate limits first, then parsing and validation in a fair pool."""

import re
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
from appliance.frontend.inputs.thread_pools import (
    ID_BYTES_PER_COST,
    JSON_BYTES_PER_COST,
    PreprocessingPool,
    TenantSemaphores,
)
from appliance.web.bodies import (
    LARGE_BODY_BYTES,
    ParsedRequest,
    parse_body,
    read_body,
    read_request,
)
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import GuardedRoute, caller_of

B = TypeVar("B", bound=Body)
_MAX_USER_LENGTH = 256
_LARGE_BODIES_PER_TENANT = 16  # In memory and not yet prepared. Further ones are not read yet.
_TOKEN_IDS = re.compile(rb'"(?:input_ids|prompt)": ?\[[0-9, ]*')


class BodyReader:
    """The steps between a route's key check and its function."""

    def __init__(
        self, preprocessing: PreprocessingPool, call_limits: CallLimits, max_body_bytes: int
    ) -> None:
        self._preprocessing = preprocessing
        self._call_limits = call_limits
        self._max_body_bytes = max_body_bytes
        self._large_bodies = TenantSemaphores(_LARGE_BODIES_PER_TENANT)

    async def serve(
        self,
        route: GuardedRoute,
        request: Request,
        max_bytes: int,
        handle: Callable[[Request], Awaitable[Response]],
    ) -> Response:
        """Calls `handle` with a request whose `json()` is the validated body."""
        validation = ValidationContext(
            JsonBudget(self._max_body_bytes), exchange_of(request.scope).ignored
        )
        request.state.validation = validation
        async with AsyncExitStack() as cleanups:
            cleanups.enter_context(rename_error_fields(validation.caller_names))
            if Scope.INFERENCE in route.scopes:
                parsed = await self._read_fairly(route, request, max_bytes, cleanups)
            else:  # A control operation waits for nobody.
                parsed = await read_request(request, max_bytes)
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
        """Validates a body that a route makes out of its own, in the preprocessing pool."""
        cost = len(await request.body()) // JSON_BYTES_PER_COST
        return await self._preprocessing.run(
            request, cost, lambda: model.read(make_fields(), request.state.validation), is_slow
        )

    async def _read_fairly(
        self, route: GuardedRoute, request: Request, max_bytes: int, cleanups: AsyncExitStack
    ) -> ParsedRequest:
        caller = caller_of(request)
        validation = request.state.validation
        if route.is_rate_limited:
            self._call_limits.admit(caller, exchange_of(request.scope))
        wait_if_large = partial(cleanups.enter_async_context, self._large_bodies.of(caller.tenant))
        raw = await read_body(request, max_bytes, wait_if_large)

        def parse_and_validate() -> object:
            try:
                validation.budget.charge(raw)
            except ValueError as error:
                raise invalid("body", str(error)) from None
            data = parse_body(raw)
            exchange_of(request.scope).user = _end_user(data)
            return _validated(route, data, validation)

        body = await self._preprocessing.run(request, parsing_cost(raw), parse_and_validate)
        return ParsedRequest(request, raw, body)


def parsing_cost(raw: bytes) -> int:
    """The cost of parsing and validating a body, in which a prompt of token ids is cheap.

    Such prompts then stay on the event loop. Through the threads, a burst of them would reach the
    engine a few at a time, between the events of the running streams.
    """
    ids = _TOKEN_IDS.search(raw) if len(raw) <= LARGE_BODY_BYTES else None
    id_bytes = ids.end() - ids.start() if ids else 0
    return id_bytes // ID_BYTES_PER_COST + (len(raw) - id_bytes) // JSON_BYTES_PER_COST


def _end_user(data: object) -> str:
    """The end user that a body names, in OpenAI's fields or in Anthropic's, as printable text."""
    match data:
        case (
            {"user": str(user)}
            | {"safety_identifier": str(user)}
            | {"metadata": {"user_id": str(user)}}
        ):
            return "".join(filter(str.isprintable, user[:_MAX_USER_LENGTH])).strip()
    return ""


def _validated(route: GuardedRoute, data: object, validation: ValidationContext) -> object:
    """The data as the route's `Body`. Anything else is left for FastAPI to validate."""
    assert route.body_field
    annotation = route.body_field.field_info.annotation
    if not isinstance(data, dict):
        return data
    for kind in annotation, *get_args(annotation):
        if isinstance(kind, type) and issubclass(kind, Body) and kind.fits(data):
            return kind.read(data, validation)
    return data
