"""Why a request cannot become a job, or a result an answer. No message quotes a prompt."""

from collections.abc import Mapping
from typing import Any

from piecework.protocol.errors import InvalidInput, PieceworkError

MAX_PARAM = 100


class BadRequest(InvalidInput):
    """`param` and `code` are as in OpenAI's errors."""

    def __init__(self, param: str | None, problem: str, code: str = "invalid_value") -> None:
        self.param = param and param[:MAX_PARAM]
        self.code = code
        super().__init__(f"`{self.param}` {problem}" if param else problem)


class WrongShape(PieceworkError):
    """A job was paid for, and its result is not an answer of the kind that was asked for."""


def unsupported(param: str, way_out: str = "Leave it out.") -> BadRequest:
    return BadRequest(param, f"is not supported. {way_out}", "unsupported_parameter")


def require_neutral(
    body: Mapping[str, Any], rules: Mapping[str, tuple[tuple[Any, ...], str]]
) -> None:
    """`rules` gives, for each parameter, the values that ask for nothing, and the way out."""
    for name, (neutral, way_out) in rules.items():
        if name in body and body[name] not in neutral:
            raise unsupported(name, way_out)
