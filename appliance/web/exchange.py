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
_SANE_ID = re.compile(r"[\w.:-]{8,128}", re.ASCII)
_LEFT = 499  # The customary status of a call whose client went away.


class Exchange:
    def __init__(self, scope: Scope, metrics: HttpMetrics, tracing: Tracing) -> None:
        self._headers = Headers(scope=scope)
        offered = self._headers.get(ID_HEADER, "")
        self.id = offered if _SANE_ID.fullmatch(offered) else secrets.token_hex(16)
        self.is_proxied = PROXIED in scope
        self.arrived = time.monotonic()
        self.span: trace.Span = trace.INVALID_SPAN
        self.tracing = tracing
        self.caller: Key | None = None
        self.status = _LEFT
        self.fields: dict[str, object] = {}  # For the log line.
        self.reply_headers: dict[str, str] = {}  # They replace the response's own.
        self.ignored = IgnoredFields()
        self.held = ExitStack()  # Released just before the reply's last byte.
        self._wall_offset = time.time_ns() - int(self.arrived * 1e9)
        self._metrics = metrics
        self._route: tuple[str, str] | None = None
        self._action: str | None = None
        self._is_quiet = True

    @property
    def path(self) -> str:
        return self._route[0] if self._route else ""

    def wall_ns(self, monotonic: float) -> int:
        return int(monotonic * 1e9) + self._wall_offset

    def on_route_matched(self, path: str, method: str, action: str | None, is_quiet: bool) -> None:
        """Only a route's template and method become labels. Probes and scrapes are quiet."""
        self._route, self._action, self._is_quiet = (path, method), action, is_quiet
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
                start_time=self.wall_ns(self.arrived),
            )

    def refused(self, reason: str, message: str) -> None:
        self.fields["error"] = message[:300]
        if self._route and not self._is_quiet:
            self._metrics.refusals.labels(*tenant_labels(self.caller), reason).inc()

    def onward_headers(self) -> Mapping[str, str]:
        headers = {ID_HEADER: self.id}
        TraceContextTextMapPropagator().inject(headers, trace.set_span_in_context(self.span))
        return headers

    def added_headers(self) -> dict[str, str]:
        """The headers that the reply gets, whatever makes it."""
        return self.reply_headers | self.ignored.headers() | {ID_HEADER: self.id}

    def close(self) -> None:
        self.held.close()
        status, span, metrics = self.status, self.span, self._metrics
        path, method = self._route or ("other", "other")
        if self._route:
            metrics.active.labels(path, method).dec()
        else:
            metrics.requests.labels(path, method).inc()
        metrics.responses.labels(path, method, status).inc()
        outcome = "success" if status < 400 else "refused" if status < 500 else "failed"
        if counter := metrics.operations.get((self._action or "", outcome)):
            counter.inc()
        if self._is_quiet:
            return
        fields = {"request_id": self.id, "key_id": self.caller.id if self.caller else None}
        if span.is_recording():
            fields["trace_id"] = trace.format_trace_id(span.get_span_context().trace_id)
            span.set_attribute("http.response.status_code", status)
            if status >= 500:
                span.set_status(trace.StatusCode.ERROR)
            self.tracing.defer(partial(span.end, self.wall_ns(time.monotonic())))
        ms = round(1e3 * (time.monotonic() - self.arrived), 1)
        log.info(
            "%s %s %d", method, path, status, extra={"fields": {"ms": ms, **fields, **self.fields}}
        )


def tenant_labels(key: Key | None) -> tuple[str, str]:
    if key is None:
        return "unknown", "unknown"
    return key.tenant, key.name if key.tenant == key.id else key.tenant


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope["appliance.exchange"]
    return exchange


def observed(app: ASGIApp, metrics: HttpMetrics, tracing: Tracing) -> ASGIApp:
    """Plain ASGI, since Starlette's middleware class hides a client's disconnect."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["appliance.exchange"] = Exchange(scope, metrics, tracing)

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                added = {k.encode(): v.encode() for k, v in exchange.added_headers().items()}
                kept = [pair for pair in message["headers"] if pair[0] not in added]
                message["headers"] = [*kept, *added.items()]
            elif not message.get("more_body"):  # Whoever has the reply may call again at once.
                exchange.held.close()
            await send(message)

        try:
            await app(scope, receive, sending)
        finally:
            exchange.close()

    return call
