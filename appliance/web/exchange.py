"""One call's id, span, metrics and log line."""

import logging
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from appliance.access.keys import Key
from appliance.telemetry.logs import HTTP_LOG
from appliance.telemetry.metrics import HttpMetrics
from appliance.telemetry.traces import Tracing
from appliance.web.auth import PROXIED
from appliance.web.ignored import IgnoredFields

log = logging.getLogger(HTTP_LOG)
ID_HEADER = "x-request-id"
_VALID_ID = re.compile(r"[\w.:-]{8,128}", re.ASCII)
_CLIENT_CLOSED = 499  # The customary status of a call whose client went away.


class Exchange:
    """One call from its arrival to its reply's last byte, over HTTP or gRPC.

    Routes note here what the log line, the metrics and the reply's headers should hold. `close`
    reports it.
    """

    def __init__(self, scope: Scope, metrics: HttpMetrics, tracing: Tracing) -> None:
        self._headers = Headers(scope=scope)
        offered = self._headers.get(ID_HEADER, "")
        self.id = offered if _VALID_ID.fullmatch(offered) else secrets.token_hex(16)
        self.is_proxied = PROXIED in scope
        self.arrived_at = time.monotonic()
        self.span: trace.Span = trace.INVALID_SPAN
        self.tracing = tracing
        self.caller: Key | None = None
        self.user = ""  # The end user that the body names, for usage reports.
        self.status = _CLIENT_CLOSED
        self.fields: dict[str, object] = {}  # For the log line.
        self.reply_headers: dict[str, str] = {}  # They replace the response's own.
        self.ignored = IgnoredFields()
        self.cleanups = ExitStack()  # They run just before the reply's last byte.
        self._wall_offset = time.time_ns() - int(self.arrived_at * 1e9)
        self._metrics = metrics
        self._route: tuple[str, str] | None = None
        self._action: str | None = None
        self._is_quiet = True

    @property
    def path(self) -> str:
        """The template of the matched route, or "" before one has matched."""
        return self._route[0] if self._route else ""

    def wall_ns(self, monotonic: float) -> int:
        """Converts a `time.monotonic()` to nanoseconds since the epoch."""
        return int(monotonic * 1e9) + self._wall_offset

    def on_route_matched(self, path: str, method: str, action: str | None, is_quiet: bool) -> None:
        """Counts the call, and starts its span.

        Only a route's template and method become labels. Probes and scrapes are quiet: they get no
        span and no log line.
        """
        self._route = path, method
        self._action = action
        self._is_quiet = is_quiet
        self._metrics.requests.labels(path, method).inc()
        self._metrics.active.labels(path, method).inc()
        if not is_quiet:
            self.span = self.tracing.tracer.start_span(
                f"{method} {path}",
                TraceContextTextMapPropagator().extract(self._headers),
                trace.SpanKind.SERVER,
                {
                    "http.request.method": method,
                    "http.route": path,
                    "appliance.request_id": self.id,
                },
                start_time=self.wall_ns(self.arrived_at),
            )

    def on_error(self, reason: str, message: str) -> None:
        """Puts an error's message in the log line, and counts a refusal under `reason`."""
        self.fields["error"] = message[:300]
        if self._route and not self._is_quiet:
            self._metrics.refusals.labels(*tenant_labels(self.caller), reason).inc()

    def onward_headers(self) -> Mapping[str, str]:
        """The headers that carry the call's id and trace to another process."""
        headers = {ID_HEADER: self.id}
        TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(self.span))
        return headers

    def added_headers(self) -> dict[str, str]:
        """The headers that the reply gets, whatever makes it."""
        return self.reply_headers | self.ignored.headers() | {ID_HEADER: self.id}

    def close(self) -> None:
        """Ends the call: records its metrics, ends its span and writes its log line."""
        self.cleanups.close()
        path, method = self._route or ("other", "other")
        self._count_response(path, method)
        if self._is_quiet:
            return
        ids = {"request_id": self.id, "key_id": self.caller.id if self.caller else None}
        if self.span.is_recording():
            ids["trace_id"] = trace.format_trace_id(self.span.get_span_context().trace_id)
            self._end_span()
        ms = round(1e3 * (time.monotonic() - self.arrived_at), 1)
        fields = {"ms": ms, **ids, **self.fields}
        log.info("%s %s %d", method, path, self.status, extra={"fields": fields})

    def _count_response(self, path: str, method: str) -> None:
        metrics = self._metrics
        if self._route:
            metrics.active.labels(path, method).dec()
        else:
            metrics.requests.labels(path, method).inc()
        metrics.responses.labels(path, method, self.status).inc()
        if counter := metrics.operations.get((self._action or "", _outcome(self.status))):
            counter.inc()

    def _end_span(self) -> None:
        self.span.set_attribute("http.response.status_code", self.status)
        if self.status >= 500:
            self.span.set_status(trace.StatusCode.ERROR)
        self.tracing.defer(partial(self.span.end, self.wall_ns(time.monotonic())))


def _outcome(status: int) -> str:
    if status < 400:
        return "success"
    return "refused" if status < 500 else "failed"


def tenant_labels(key: Key | None) -> tuple[str, str]:
    """The id and the name of a key's tenant, for metrics. A key with no tenant is its own."""
    if key is None:
        return "unknown", "unknown"
    name = key.name if key.tenant == key.id else key.tenant
    return key.tenant, name


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["appliance.exchange"]
    return exchange


def with_exchanges(app: ASGIApp, metrics: HttpMetrics, tracing: Tracing) -> ASGIApp:
    """Wraps an application so that each call has an `Exchange`.

    This is plain ASGI, since Starlette's middleware class hides a client's disconnect.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["appliance.exchange"] = Exchange(scope, metrics, tracing)

        async def send_observed(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                added = {k.encode(): v.encode() for k, v in exchange.added_headers().items()}
                kept = [pair for pair in message["headers"] if pair[0] not in added]
                message["headers"] = [*kept, *added.items()]
            elif not message.get("more_body"):  # Whoever has the reply may call again at once.
                exchange.cleanups.close()
            await send(message)

        try:
            await app(scope, receive, send_observed)
        finally:
            exchange.close()

    return call
