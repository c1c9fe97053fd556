"""Structured logs: one line on stderr for each event, with `extra=` as its fields."""

import json
import logging
from datetime import UTC, datetime

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Formatter(logging.Formatter):
    """Writes a server's log record as one line of JSON or of text."""

    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, event = record.levelname.lower(), record.getMessage()
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            head = {"time": time, "level": level, "service": self._service, "event": event}
            return json.dumps(head | fields | ({"traceback": trace} if trace else {}), default=str)
        # Values are quoted, so a caller's text cannot forge a line or drive the terminal.
        pairs = " ".join(f"{key}={json.dumps(value, default=str)}" for key, value in fields.items())
        return f"{time} {level:7} {self._service:8} {event} {pairs}\n{trace}".rstrip()


def configure(service: str, level: str, log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, as_json=log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("tensoryard").setLevel(level.upper())
    logging.captureWarnings(True)
