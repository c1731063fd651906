"""Traces over OTLP, as the standard OTEL_* variables or SGLang's flags ask."""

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
_DELAY_SECONDS, _PAUSE_SECONDS = 0.25, 0.001
_MAX_BACKLOG = 4096


class Collector(NamedTuple):
    protocol: str
    endpoint: str | None  # None leaves it to the exporter, which reads the variables.
    compression: str = "none"


def find_collector(config: TelemetryConfig, environ: Mapping[str, str]) -> Collector | None:
    def variable(name: str) -> str:
        own, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
        return environ.get(own) or environ.get(general, "")

    exporter = environ.get("OTEL_TRACES_EXPORTER", "").lower()
    endpoint = config.trace_endpoint or variable("ENDPOINT")
    is_off = exporter == "none" or environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_off or not (config.trace or endpoint or exporter):
        return None
    if exporter not in ("", "otlp"):
        raise StartError(f"OTEL_TRACES_EXPORTER is {exporter!r}: set it to otlp or none")
    looks_like_http = endpoint.rstrip("/").endswith((":4318", "/v1/traces"))
    protocol = variable("PROTOCOL").lower() or ("http/protobuf" if looks_like_http else "grpc")
    if protocol not in ("grpc", "http/protobuf"):
        raise StartError(f"the OTLP protocol is {protocol!r}: set it to grpc or http/protobuf")
    compression = variable("COMPRESSION").strip().lower() or "none"
    if compression not in ("none", "gzip", "deflate"):
        raise StartError(f"the OTLP compression is {compression!r}: set it to gzip or none")
    given = config.trace_endpoint
    if protocol != "grpc" and not environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"):
        given = endpoint or None  # The exporter would add the path to one that has it.
    if given:
        given = given if "://" in given else f"http://{given}"
        if protocol != "grpc":
            given = given.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"
    return Collector(protocol, given, compression)


class Tracing:
    """Spans leave from a bounded queue, in a thread: a dead collector only loses them."""

    def __init__(self, role: str, config: TelemetryConfig) -> None:
        self.tracer: Tracer = NoOpTracer()
        self._provider: TracerProvider | None = None
        self._backlog: deque[tuple[float, Callable[[], None]]] = deque()
        if collector := find_collector(config, os.environ):
            try:
                self._provider = _provider(role, collector)
            except ValueError as error:
                raise StartError(
                    f"cannot trace ({first_line(error)}): check the OTEL_* variables"
                ) from None
            self.tracer = self._provider.get_tracer("appliance", __version__)

    def defer(self, work: Callable[[], None]) -> None:
        """Runs `work` in order, but after the moment at which a call ends.

        Its client's next request arrives just then, and the device may be waiting for it.
        """
        if not self._backlog:
            asyncio.get_running_loop().call_later(_DELAY_SECONDS, self._work_off)
        self._backlog.append((time.monotonic() + _DELAY_SECONDS, work))
        if len(self._backlog) > _MAX_BACKLOG:
            self._backlog.popleft()[1]()

    def _work_off(self) -> None:
        if not self._backlog:
            return
        _, work = self._backlog.popleft()
        if self._backlog:
            wait = max(self._backlog[0][0] - time.monotonic(), _PAUSE_SECONDS)
            asyncio.get_running_loop().call_later(wait, self._work_off)
        work()

    def flush(self) -> None:
        while self._backlog:
            self._backlog.popleft()[1]()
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
