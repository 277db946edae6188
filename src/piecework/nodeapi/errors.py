"""Errors from a node, classified by whether the request may have taken effect."""

from typing import Any

from piecework.protocol.errors import PieceworkError

MAX_MESSAGE = 1000
MAX_RETRY_AFTER_SECS = 60


class NodeError(PieceworkError):
    """The node rejected the request."""

    def __init__(
        self,
        message: str,
        *,
        status: int,
        type: str,  # noqa: A002 (the envelope's own name)
        code: str | None = None,
        param: str | None = None,
        retryable: bool = False,
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.type = type
        self.code = code
        self.param = param
        self.retryable = retryable
        self.retry_after = min(retry_after, MAX_RETRY_AFTER_SECS)


class NotFound(NodeError):
    """The node knows no such job, blob, model or provider."""


class OpRejected(NodeError):
    """The operation reverts. `code` is the contract's error, or `unknown` for the token's own."""


class Requote(NodeError):
    """The escrow that was signed is out of date. `body` is the node's `PaymentRequired`."""

    def __init__(self, body: dict[str, Any]) -> None:
        super().__init__("The fees changed since the order was signed.", status=409, type="requote")
        self.body = body


class NodeBehind(NodeError):
    """The contracts contradict the node's index, which may yet catch up."""

    def __init__(self, how: str) -> None:
        message = f"The node's index is behind the chain: {how}. Try again, or use another node."
        super().__init__(message, status=503, type="not_ready", code="trailing", retryable=True)


class NodeUnreachable(PieceworkError):
    """A read got no response, or a write could not be sent. Nothing changed."""


class OutcomeUnknown(PieceworkError):
    """A write was sent and may yet take effect. Read what it would change before going on."""


class BadAnswer(PieceworkError):
    """The node's response is not one that an honest node gives."""


class ResponseTooLarge(BadAnswer):
    """The response exceeded the caller's size limit, and was not read to its end."""


def is_transient(error: BaseException) -> bool:
    """Return whether a later attempt may succeed, as after a restart of the node."""
    if isinstance(error, NodeError):
        return error.retryable
    return isinstance(error, NodeUnreachable | OutcomeUnknown)


def is_busy(error: BaseException | None) -> bool:
    """Return whether the error is backpressure: the node is healthy, and at a limit."""
    return isinstance(error, NodeError) and error.type == "busy"


def pause_asked_by(error: BaseException) -> float:
    """Return the seconds of a busy node's `Retry-After`, or 0 for any other error."""
    return error.retry_after if isinstance(error, NodeError) and is_busy(error) else 0


def error_of(
    status: int, body: Any, *, retryable: bool, write: bool, retry_after: float = 0
) -> PieceworkError:
    """Return the exception for an error response."""
    fields = body if isinstance(body, dict) else {}
    if status == 409 and "quote" in fields:
        return Requote(fields)
    if status == 409 and fields.get("ok") is False:
        reason, detail = _text(fields.get("reason")), _text(fields.get("message"))
        message = f"The contract rejected the operation: {str(detail or reason).removesuffix('.')}."
        return OpRejected(message, status=status, type="invalid_request_error", code=reason)

    envelope = fields.get("error")
    if not isinstance(envelope, dict):
        # A proxy's page, which says nothing of what the node behind it did.
        if status == 429:
            message = "A server in front of the node is limiting our requests."
            return NodeError(
                message, status=429, type="busy", retryable=True, retry_after=retry_after
            )
        if status >= 500:
            kind = OutcomeUnknown if write else NodeUnreachable
            return kind(f"A server in front of the node returned status {status}.")
        return BadAnswer(
            f"The response, status {status}, is not a piecework node's. Check the URL."
        )

    message = _text(envelope.get("message")) or f"The node returned status {status}."
    if write and status >= 500 and status != 503:
        return OutcomeUnknown(message)
    return {404: NotFound, 409: OpRejected}.get(status, NodeError)(
        message,
        status=status,
        type=_text(envelope.get("type")) or "unknown",
        code=_text(envelope.get("code")),
        param=_text(envelope.get("param")),
        retryable=retryable,
        retry_after=retry_after,
    )


def _text(value: Any) -> str | None:
    """Return the node's text cut short and made printable, for logs and terminals."""
    if not isinstance(value, str):
        return None
    return "".join(c if c.isprintable() else " " for c in value[:MAX_MESSAGE])
