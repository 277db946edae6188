"""The API's error responses."""

from pydantic_core import ErrorDetails

from piecework.protocol.wire.base import ErrorBody, Problem, Wire

_RETRYABLE = {"busy", "not_ready", "chain_unreachable", "relay_unavailable", "pinner_unavailable"}


class ApiError(Exception):
    """An error that ends a request, or one of its operations, with this status and body."""

    def __init__(
        self, status: int, body: Wire, *, retryable: bool = False, retry_after: int = 1
    ) -> None:
        super().__init__(status)
        self.status = status
        self.body = body
        self.retryable = retryable
        self.retry_after = retry_after if retryable else None
        """Seconds."""


def api_error(
    status: int,
    error_type: str,
    message: str,
    code: str | None = None,
    param: str | None = None,
    *,
    retry_after: int = 1,
) -> ApiError:
    # Some clients keep the message and drop the code.
    text = f"{message} ({code})" if code and code not in message else message
    problem = Problem(message=text, type=error_type, param=param, code=code)
    retryable = error_type in _RETRYABLE
    return ApiError(status, ErrorBody(error=problem), retryable=retryable, retry_after=retry_after)


def busy(message: str, code: str, retry_after: int = 1) -> ApiError:
    """Return a 429 for a limit that frees up by itself."""
    return api_error(429, "busy", message, code, retry_after=retry_after)


def invalid(message: str, code: str | None = None, param: str | None = None) -> ApiError:
    return api_error(400, "invalid_request_error", message, code, param)


def bad_field(fault: ErrorDetails, skip: int = 0, code: str | None = None) -> ApiError:
    """Return a 400 that names the invalid field, less the first `skip` parts of its path."""
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"][skip:])
    path = "".join(parts).removeprefix(".")
    return invalid(f"{path}: {fault['msg'].removeprefix('Value error, ')}", code, path)


def problem_in(error: ApiError) -> Problem:
    assert isinstance(error.body, ErrorBody)
    return error.body.error


def too_large(what: str, limit: int) -> ApiError:
    message = f"The {what} is larger than this node's limit of {limit:,} bytes."
    return api_error(413, "invalid_request_error", message, f"{what}_too_large")


def not_found(message: str, code: str | None = None) -> ApiError:
    return api_error(404, "not_found", message, code)


def conflict(message: str, code: str) -> ApiError:
    return api_error(409, "invalid_request_error", message, code)


def no_session() -> ApiError:
    message = "This needs a session. Open one with POST /auth/session."
    return api_error(401, "authentication_error", message, "invalid_session")


def not_registered(address: str) -> ApiError:
    message = f"{address} is not a provider's operator. Ask curation to register it."
    return api_error(403, "authentication_error", message, "not_registered")


def chain_unreachable(code: str | None = None) -> ApiError:
    message = "The node cannot reach its chain. Try again shortly."
    return api_error(503, "chain_unreachable", message, code)


def database_unavailable() -> ApiError:
    message = "The node cannot use its database. Try again shortly."
    return api_error(503, "not_ready", message, "database_unavailable")


def storage_unavailable() -> ApiError:
    message = "The node cannot store the payload. Try again, or tell its operator."
    return api_error(503, "pinner_unavailable", message)
