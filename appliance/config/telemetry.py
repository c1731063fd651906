"""How every process logs and traces."""

from msgspec import Struct


class TelemetryConfig(Struct, frozen=True):
    model_name: str = ""
    log_level: str = "info"
    http_log_level: str = "info"
    json_logs: bool = False
    decode_log_interval: int = 40
    slo_running_requests: int | None = None
    trace: bool = False  # Besides this, the standard OTEL_* variables switch it on.
    trace_endpoint: str | None = None
    trace_content: bool = False
    engine_type: str = "unified"
    replicas: int = 1
