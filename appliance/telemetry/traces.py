"""Tracing over OTLP, configured by the standard OTEL_* variables or by SGLang's flags."""

import asyncio
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import NoOpTracer, Tracer

from appliance import __version__
from appliance.config.errors import StartError, first_line
from appliance.config.telemetry import TelemetryConfig

_FLUSH_SECONDS = 1
_DEFER_SECONDS = 0.25
_MIN_INTERVAL_SECONDS = 0.001  # Between two deferred tasks, so that requests get a turn.
_MAX_BACKLOG = 4096


class Collector(NamedTuple):
    """The OTLP collector that spans are exported to."""

    protocol: str
    endpoint: str | None  # None leaves it to the exporter, which reads the variables.
    compression: str = "none"


class _DeferredTask(NamedTuple):
    """A function that `Tracing.defer` is to call."""

    due_at: float
    run: Callable[[], None]


def find_collector(config: TelemetryConfig, environ: Mapping[str, str]) -> Collector | None:
    """The collector that the flags and variables name, or None if tracing is off."""
    exporter = environ.get("OTEL_TRACES_EXPORTER", "").lower()
    endpoint = config.trace_endpoint or _otlp_variable(environ, "ENDPOINT")
    is_off = exporter == "none" or environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_off or not (config.trace or endpoint or exporter):
        return None
    if exporter not in ("", "otlp"):
        raise StartError(f"OTEL_TRACES_EXPORTER is {exporter!r}: set it to otlp or none")
    looks_like_http = endpoint.rstrip("/").endswith((":4318", "/v1/traces"))
    default_protocol = "http/protobuf" if looks_like_http else "grpc"
    protocol = _otlp_variable(environ, "PROTOCOL").lower() or default_protocol
    if protocol not in ("grpc", "http/protobuf"):
        raise StartError(f"the OTLP protocol is {protocol!r}: set it to grpc or http/protobuf")
    compression = _otlp_variable(environ, "COMPRESSION").strip().lower() or "none"
    if compression not in ("none", "gzip", "deflate"):
        raise StartError(f"the OTLP compression is {compression!r}: set it to gzip or none")
    url = config.trace_endpoint
    if protocol != "grpc" and not environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        url = endpoint or None  # The exporter would add the path to one that has it.
    if url:
        url = url if "://" in url else f"http://{url}"
        if protocol != "grpc":
            url = url.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    return Collector(protocol, url, compression)


def _otlp_variable(environ: Mapping[str, str], name: str) -> str:
    """An exporter setting: the one for traces, or else the one for all signals."""
    for_traces = environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


class Tracing:
    """A process's tracer, which does nothing unless a collector is configured.

    Spans are exported from a bounded queue, in a thread, so a dead collector only loses them.
    """

    def __init__(self, role: str, config: TelemetryConfig) -> None:
        self.tracer: Tracer = NoOpTracer()
        self._provider: TracerProvider | None = None
        self._backlog: deque[_DeferredTask] = deque()
        if collector := find_collector(config, os.environ):
            try:
                self._provider = _provider(role, collector)
            except ValueError as error:
                raise StartError(
                    f"cannot trace ({first_line(error)}): check the OTEL_* variables"
                ) from None
            self.tracer = self._provider.get_tracer("appliance", __version__)

    def defer(self, work: Callable[[], None]) -> None:
        """Calls `work` a little later, in order with other deferred work.

        When a request ends, its client's next one arrives just then, and the device may be waiting
        for it.
        """
        if not self._backlog:
            asyncio.get_running_loop().call_later(_DEFER_SECONDS, self._run_next)
        self._backlog.append(_DeferredTask(time.monotonic() + _DEFER_SECONDS, work))
        if len(self._backlog) > _MAX_BACKLOG:
            self._backlog.popleft().run()

    def _run_next(self) -> None:
        if not self._backlog:
            return
        task = self._backlog.popleft()
        if self._backlog:
            wait = max(self._backlog[0].due_at - time.monotonic(), _MIN_INTERVAL_SECONDS)
            asyncio.get_running_loop().call_later(wait, self._run_next)
        task.run()

    def flush(self) -> None:
        """Runs all deferred work, and waits briefly for the export of the spans."""
        while self._backlog:
            self._backlog.popleft().run()
        if self._provider:
            flushing = threading.Thread(target=self._provider.force_flush, daemon=True)
            flushing.start()
            flushing.join(_FLUSH_SECONDS)


def _provider(role: str, collector: Collector) -> TracerProvider:
    # The standard says that empty is unset. The gRPC exporter takes it for a host, or a file.
    for name in [name for name, value in os.environ.items() if not value]:
        if name.startswith("OTEL_"):
            del os.environ[name]
    resource = Resource.create({"service.version": __version__, "appliance.role": role})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "appliance"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(collector)))
    return provider


def _exporter(collector: Collector) -> SpanExporter:
    if collector.protocol == "grpc":
        from grpc import Compression
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        # Left to read the variable, it raises at anything but gzip.
        kinds = {"gzip": Compression.Gzip, "deflate": Compression.Deflate}
        compression = kinds.get(collector.compression, Compression.NoCompression)
        return grpc.OTLPSpanExporter(collector.endpoint, compression=compression)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter(collector.endpoint)
