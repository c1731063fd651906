"""The configuration of logs, metrics and traces."""

from msgspec import Struct


class TelemetryConfig(Struct, frozen=True):
    """The settings by which every process logs, labels its metrics, and traces."""

    model_name: str = ""
    log_level: str = "info"
    http_log_level: str = "info"
    json_logs: bool = False
    decode_log_interval: int = 40
    slo_running_requests: int | None = None
    trace: bool = False  # The standard OTEL_* variables also turn tracing on.
    trace_endpoint: str | None = None
    trace_content: bool = False
    engine_type: str = "unified"  # Or "prefill" or "decode".
    replicas: int = 1
