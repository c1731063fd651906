"""One log format for all processes: plain lines, or JSON."""

import json
import logging
import time
from datetime import UTC, datetime

from appliance.config.telemetry import TelemetryConfig

HTTP_LOG = "appliance.http"
_QUIET_SECONDS = 60


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = getattr(record, "fields", {})
        # Values as JSON, so that a caller's text cannot forge a line or steer a terminal.
        extra = "".join(f" {name}={json.dumps(value)}" for name, value in fields.items())
        return super().formatMessage(record) + extra


class _Json(logging.Formatter):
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


class _QuietExporter(logging.Filter):
    """A dead collector is worth a line a minute, and not one for each retry."""

    def __init__(self) -> None:
        super().__init__()
        self._next = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("opentelemetry"):
            return True
        if is_due := time.monotonic() >= self._next:
            self._next, record.exc_info = time.monotonic() + _QUIET_SECONDS, None
        return is_due


def configure_logs(role: str, config: TelemetryConfig) -> None:
    """Our own loggers speak at the configured level; other libraries only warn."""
    handler = logging.StreamHandler()
    plain = _Plain(f"%(asctime)s %(levelname)s {role}: %(message)s", "%Y-%m-%d %H:%M:%S")
    handler.setFormatter(_Json(role) if config.json_logs else plain)
    handler.addFilter(_QuietExporter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger(HTTP_LOG).setLevel(config.http_log_level.upper())
    set_log_level(config.log_level)


def set_log_level(level: str) -> None:
    for package in ("appliance", "admin"):
        logging.getLogger(package).setLevel(level.upper())


def tell_operator(text: str, config: TelemetryConfig) -> None:
    """What a start must say whatever the log level, on standard output."""
    record = logging.makeLogRecord({"msg": text, "levelname": "INFO"})
    print(_Json("serve").format(record) if config.json_logs else text, flush=True)
