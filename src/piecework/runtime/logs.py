"""Logs on standard error, as text or as JSON lines.

A record's fields are the mapping that its message is formatted with, so one call serves both:
`log.info("Settled job %(job_id)s.", {"job_id": job_id})`.
"""

import json
import logging
import os
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TypeVar

from piecework.protocol.errors import InvalidInput
from piecework.protocol.text import safe

T = TypeVar("T")

_LEVELS = {
    "info": logging.INFO,
    "debug": logging.DEBUG,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}


def log_to_stderr() -> None:
    """Our own records from the chosen level up, and other libraries' warnings.

    Their debug records stay off at every level, since they hold URLs and payloads.
    """
    logging.basicConfig(level=logging.WARNING, handlers=[stderr_handler()])
    logging.getLogger("piecework").setLevel(chosen_level())


def chosen_level() -> int:
    return _chosen("PIECEWORK_LOG_LEVEL", _LEVELS)


def stderr_handler() -> logging.Handler:
    formats = {"text": _Text("%(asctime)s %(levelname)s %(message)s"), "json": _Json()}
    handler = logging.StreamHandler()
    handler.setFormatter(_chosen("PIECEWORK_LOG_FORMAT", formats))
    return handler


def _chosen(variable: str, choices: Mapping[str, T]) -> T:
    """The first choice is the default."""
    name = os.environ.get(variable, "").strip().lower() or next(iter(choices))
    if name not in choices:
        raise InvalidInput(f"{variable} must be one of {', '.join(choices)}.")
    return choices[name]


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        # A message may quote a stranger, who must not be able to start a line of the log.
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
