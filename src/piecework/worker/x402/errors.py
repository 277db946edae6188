"""Maps a call's failure to a status and one of OpenAI's error objects."""

from collections.abc import Iterator
from contextlib import contextmanager

from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.openai import BadRequest, WrongShape
from piecework.protocol.openai.errors import error_body
from piecework.protocol.payloads import JsonObject
from piecework.worker.backends.base import Refusal

_STATUSES = {
    "invalid_input": 400,
    "input_too_long": 400,
    "unknown_model": 404,
    "task_too_large": 413,
    "busy": 503,
    "stopping": 503,
    "chain_unreachable": 503,
    "deposit_unconfirmed": 503,
    "timeout": 504,
}
_OPENAI_CODES = {"input_too_long": "context_length_exceeded", "unknown_model": "model_not_found"}


def failure_of(error: Refusal | InvalidInput | WrongShape) -> tuple[int, JsonObject]:
    match error:
        case Refusal():
            status, code = _STATUSES.get(error.code, 502), _OPENAI_CODES.get(error.code, error.code)
            message = error.detail[:1024].encode(errors="replace").decode()
            return status, error_body(status, code, message or error.code)
        case BadRequest():
            return 400, error_body(400, error.code, str(error), error.param)
        case InvalidInput():
            return 400, error_body(400, "invalid_value", str(error))
    return 502, error_body(502, "bad_result", str(error))


@contextmanager
def reading_chain() -> Iterator[None]:
    """Hide the RPC client's errors, which may name the provider's endpoint."""
    try:
        yield
    except (PieceworkError, TimeoutError):
        raise Refusal("chain_unreachable", "The provider cannot read the chain now.") from None
