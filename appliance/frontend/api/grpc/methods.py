"""Wraps each gRPC method in HTTP's own key check, telemetry and errors."""

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc
from fastapi import Request
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from appliance.access.journal import Audit
from appliance.frontend.context import FrontendContext
from appliance.telemetry.traces import Tracing
from appliance.web.app import GuardedApp, record_failure
from appliance.web.errors import ApiError
from appliance.web.exchange import Exchange
from appliance.web.routing import authorize

log = logging.getLogger(__name__)
_STATUS_CODES = MappingProxyType(
    {
        400: "INVALID_ARGUMENT",
        401: "UNAUTHENTICATED",
        403: "PERMISSION_DENIED",
        404: "NOT_FOUND",
        409: "FAILED_PRECONDITION",
        410: "DATA_LOSS",
        413: "RESOURCE_EXHAUSTED",
        416: "OUT_OF_RANGE",
        429: "RESOURCE_EXHAUSTED",
        501: "UNIMPLEMENTED",
        502: "UNAVAILABLE",
        503: "UNAVAILABLE",
        504: "DEADLINE_EXCEEDED",
    }
)
_MAX_DETAILS_LENGTH = 600  # It travels escaped in a header, of which clients take 8 KiB.


@dataclass(frozen=True, slots=True)
class Rpc:
    """One call whose key has been checked.

    `request` has no body: it carries the caller to the code that HTTP's routes use.
    """

    frontend: FrontendContext
    request: Request
    num_bytes: int  # Of the message.
    trailers: dict[str, str]  # What would be the headers of an HTTP reply.

    @property
    def audit_entry(self) -> Audit:
        entry: Audit = self.request.app.state.authenticator.audit_entry(self.request)
        return entry


class Method(NamedTuple):
    """A method's handler, and the scopes that it needs."""

    handle: Callable[[Any, Rpc], Any]  # A coroutine, or for a stream an asynchronous generator.
    declared: Mapping[str, Any]  # From `needs` or `public`.


class MethodGuard:
    """Makes the handlers for the gRPC library, which check the key before they parse."""

    def __init__(self, frontend: FrontendContext, app: GuardedApp, tracing: Tracing) -> None:
        self._frontend = frontend
        self._app = app
        self._tracing = tracing

    def handlers(self, descriptors: Iterable[Any], methods: Mapping[str, Method]) -> dict[str, Any]:
        """A handler for each method of a service, by name. Raises if one declares no scope."""
        return {
            one.name: self._handler(one, _declared_method(one.name, methods)) for one in descriptors
        }

    def _handler(self, descriptor: Any, method: Method) -> Any:
        path = f"/{descriptor.containing_service.full_name}/{descriptor.name}"
        kind = descriptor.input_type
        parse = GetMessageClass(kind).FromString

        def read(raw: bytes) -> Any:
            try:
                return parse(raw)
            except DecodeError:
                raise ApiError(400, f"the message is no {kind.name}") from None

        async def unary(raw: bytes, context: Any) -> bytes:
            with self._exchange(context) as request:
                rpc = self._authorize(request, path, method, len(raw))
                return bytes((await method.handle(read(raw), rpc)).SerializeToString())
            return b""

        async def stream(raw: bytes, context: Any) -> None:
            with self._exchange(context) as request:
                rpc = self._authorize(request, path, method, len(raw))
                replies: AsyncGenerator[Any] = method.handle(read(raw), rpc)
                async with aclosing(replies):  # So that a cancelled call's work ends at once.
                    async for reply in replies:
                        await context.write(reply.SerializeToString())

        if inspect.isasyncgenfunction(method.handle):
            return grpc.unary_stream_rpc_method_handler(stream)
        return grpc.unary_unary_rpc_method_handler(unary)

    def _authorize(self, request: Request, path: str, method: Method, size: int) -> Rpc:
        authorize(request, path, method.declared)
        return Rpc(self._frontend, request, size, request.state.trailers)

    @contextmanager
    def _exchange(self, context: Any) -> Iterator[Request]:
        """Gives a call an `Exchange`, and turns any exception into the call's status."""
        metadata = context.invocation_metadata()
        scope: dict[str, Any] = {
            "type": "http",
            "method": "POST",
            "app": self._app,
            "headers": [(k.encode(), v.encode()) for k, v in metadata if isinstance(v, str)],
            "client": _client_address(context.peer()),
        }
        exchange = Exchange(scope, self._app.state.metrics, self._tracing)
        scope["appliance.exchange"] = exchange
        request = Request(scope, _receive_nothing)
        trailers: dict[str, str] = {}
        request.state.trailers = trailers
        try:
            yield request
            exchange.status = 200
        except Exception as cause:
            if context.done() or isinstance(cause, grpc.aio.InternalError):  # The caller has left.
                return
            error = record_failure(request, cause)
            if error.status == 500 and error is not cause:
                log.exception("A gRPC call failed")
            exchange.status = error.status
            trailers |= error.headers or {}
            context.set_code(grpc.StatusCode[_STATUS_CODES.get(error.status, "INTERNAL")])
            context.set_details(error.message[:_MAX_DETAILS_LENGTH])
        finally:
            trailers |= exchange.added_headers()
            context.set_trailing_metadata([(k.lower(), v) for k, v in trailers.items()])
            exchange.close()


async def _receive_nothing() -> Any:
    """The ASGI channel of a call, which stays silent: a disconnect cancels the call's task."""
    await asyncio.Event().wait()


def _declared_method(name: str, methods: Mapping[str, Method]) -> Method:
    if name not in methods or "x-scopes" not in methods[name].declared:
        raise TypeError(f"the method {name} declares no scope: give it needs(...) or public()")
    return methods[name]


def _client_address(peer: str) -> tuple[str, int] | None:
    """The host and the port in a peer such as `ipv4:10.0.0.1:5` or `ipv6:%5B::1%5D:5`."""
    family, _, address = unquote(peer).partition(":")
    host, _, port = address.rpartition(":")
    return (host.strip("[]"), int(port)) if family in ("ipv4", "ipv6") else None
