"""Errors in translating a request or a result, and OpenAI's form of one. None quotes a prompt."""

from collections.abc import Mapping
from typing import Any

from piecework.protocol.errors import InvalidInput, PieceworkError

MAX_PARAM = 100


class BadRequest(InvalidInput):
    """A request cannot become a job. `param` and `code` are as in OpenAI's errors."""

    def __init__(self, param: str | None, problem: str, code: str = "invalid_value") -> None:
        self.param = param and param[:MAX_PARAM]
        self.code = code
        super().__init__(f"`{self.param}` {problem}" if param else problem)


class WrongShape(PieceworkError):
    """A job was paid for, and its result is not of the kind that was requested."""


def error_body(
    status: int, code: str | None, message: str, param: str | None = None
) -> dict[str, Any]:
    """Return OpenAI's error object for a response with this status."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"message": message, "type": kind, "param": param, "code": code}


def unsupported(param: str, hint: str = "Leave it out.") -> BadRequest:
    return BadRequest(param, f"is not supported. {hint}", "unsupported_parameter")


def require_neutral(
    body: Mapping[str, Any], rules: Mapping[str, tuple[tuple[Any, ...], str]]
) -> None:
    """Reject unsupported parameters. `rules` gives each one's no-op values, and a hint."""
    for name, (neutral, hint) in rules.items():
        if name in body and body[name] not in neutral:
            raise unsupported(name, hint)
