"""One log format for all processes: plain lines, or JSON."""

import json
import logging
import time
from datetime import UTC, datetime

from appliance.config.telemetry import TelemetryConfig

HTTP_LOG = "appliance.http"
_EXPORTER_LOG_INTERVAL_SECONDS = 60


class _PlainFormatter(logging.Formatter):
    """A formatter of text lines, which appends a record's `fields` as `name=value`."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        # Values as JSON, so that a caller's text cannot forge a line or steer a terminal.
        extra = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return super().formatMessage(record) + extra


class _JsonFormatter(logging.Formatter):
    """A formatter that writes each record as one JSON object."""

    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _ExporterRateLimit(logging.Filter):
    """A filter that passes one OpenTelemetry line a minute.

    A dead collector would otherwise log one for each retry.
    """

    def __init__(self) -> None:
        super().__init__()
        self._next_log_at = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        now = time.monotonic()
        if now < self._next_log_at:
            return False
        self._next_log_at = now + _EXPORTER_LOG_INTERVAL_SECONDS
        record.exc_info = None
        return True


def configure_logs(role: str, config: TelemetryConfig) -> None:
    """Sets up a process's logging: ours at the configured level, libraries' at WARNING."""
    handler = logging.StreamHandler()
    line = f"%(asctime)s %(levelname)s {role.replace('%', '%%')}: %(message)s"
    plain = _PlainFormatter(line, "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_JsonFormatter(role) if config.json_logs else plain)
    handler.addFilter(_ExporterRateLimit())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(capture=True)
    logging.getLogger(HTTP_LOG).setLevel(config.http_log_level.upper())
    set_log_level(config.log_level)


def set_log_level(level: str) -> None:
    for package in ("appliance", "admin"):
        logging.getLogger(package).setLevel(level.upper())


def tell_operator(text: str, config: TelemetryConfig) -> None:
    """Prints a startup message on standard output, whatever the log level."""
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO"})
    print(_JsonFormatter("serve").format(record) if config.json_logs else text, flush=True)
