"""Logs on standard error, as text or as JSON lines.

A record's fields are the mapping that its message is formatted with, so one call serves both:
`log.info("Settled job %(job_id)s.", {"job_id": job_id})`.
"""

import json
import logging
from collections.abc import Mapping
from datetime import UTC, datetime

from pydantic import ValidationInfo, field_validator

from piecework.protocol.errors import InvalidInput
from piecework.protocol.text import safe
from piecework.runtime.settings import Settings, variable_of

_CHOICES = {"log_level": ("info", "debug", "warning", "error"), "log_format": ("text", "json")}


class LogSettings(Settings):
    log_level: str = "info"
    """`debug`, `info`, `warning` or `error`. At `debug` a node logs each response's request id."""
    log_format: str = "text"
    """`text` or `json`. A JSON line has `time` in UTC, `level`, `logger`, `message`, and fields
    such as `job_id`, `tx_hash`, `reason` and `traceback`. A command's final error is plain text."""

    @field_validator(*_CHOICES)
    @classmethod
    def _is_a_choice(cls, value: str, field: ValidationInfo) -> str:
        name = str(field.field_name)
        if value.lower() not in _CHOICES[name]:
            raise InvalidInput(f"{variable_of(name)} must be one of {', '.join(_CHOICES[name])}.")
        return value.lower()


def log_to_stderr() -> None:
    """Log piecework's records from the chosen level up, and other libraries' warnings.

    Their debug records stay off at every level, since they hold URLs and payloads.
    """
    logging.basicConfig(level=logging.WARNING, handlers=[stderr_handler()])
    logging.getLogger("piecework").setLevel(chosen_level())


def chosen_level() -> str:
    """Return the level in PIECEWORK_LOG_LEVEL. For entry points only."""
    return LogSettings.from_environment().log_level.upper()


def stderr_handler() -> logging.Handler:
    """Return a handler for the format in PIECEWORK_LOG_FORMAT. For entry points only."""
    handler = logging.StreamHandler()
    is_json = LogSettings.from_environment().log_format == "json"
    handler.setFormatter(_Json() if is_json else _Text("%(asctime)s %(levelname)s %(message)s"))
    return handler


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        # A message may quote untrusted text, which must not be able to forge a line of the log.
        return safe(super().formatMessage(record), keep="")

    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if isinstance(record.args, Mapping) and record.name.startswith("piecework"):
            line |= {name: value for name, value in record.args.items() if name not in line}
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
