"""The site's log: lines for people, or one JSON object a line. In neither can a client's text start a line."""

import json
import logging
from datetime import UTC, datetime
from enum import StrEnum
from typing import Final

from gateway.routes.problems import printable

# What every record has. Anything else was given as `extra`.
_STANDARD: Final = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime", "color_message"}


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


class TextLines(logging.Formatter):
    """Formats a record as a line for people."""

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            # Indented, because an exception's text may quote a client.
            lines += [f"    {line}" for line in self.formatException(record.exc_info).split("\n")]
        return "\n".join(map(printable, lines))


class JsonLines(logging.Formatter):
    """Formats a record as one JSON object."""

    def __init__(self, site: str) -> None:
        super().__init__()
        self._site = {"site": site} if site else {}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, object] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            **self._site,
            "logger": record.name,
            "message": record.getMessage(),
        }
        fields |= {name: value for name, value in vars(record).items() if name not in _STANDARD and name not in fields}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)


def configure(format: LogFormat = LogFormat.TEXT, site: str = "") -> None:
    """Log to stderr: all that the site says, and the warnings of its libraries. A later call replaces this one."""
    root = logging.getLogger()
    for earlier in list(root.handlers):
        if isinstance(earlier.formatter, TextLines | JsonLines):
            root.removeHandler(earlier)
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines(site) if format == LogFormat.JSON else TextLines())
    root.addHandler(handler)
    logging.getLogger("crossdock").setLevel(logging.INFO)
    logging.captureWarnings(True)
