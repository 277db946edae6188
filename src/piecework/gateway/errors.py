"""Maps errors to OpenAI's error responses, which tell its SDK whether to retry."""

from dataclasses import dataclass

from piecework.client import errors
from piecework.nodeapi import BadAnswer, NodeError, Requote, is_transient
from piecework.protocol.errors import InvalidInput, PieceworkError
from piecework.protocol.jobs import Cause
from piecework.protocol.openai import BadRequest, WrongShape
from piecework.protocol.openai.errors import error_body
from piecework.protocol.payloads import JsonObject

# Long enough for a gateway to be started again before the SDK's retries run out.
RESTART_SECS = 5

_HAND_BACKS = {
    "invalid_input": 400,
    "input_too_long": 400,
    "task_too_large": 413,
    "timeout": 504,
    "reclaimed": 504,
}


class Stopping(PieceworkError):
    def __init__(self) -> None:
        super().__init__("The gateway is stopping. A retry goes on with this call once it is back.")


@dataclass
class GatewayError(Exception):
    status: int
    code: str
    message: str
    param: str | None = None
    retry: bool = False
    """True only where trying again cannot pay a second time."""
    retry_after: int | None = None

    @property
    def body(self) -> JsonObject:
        fields = error_body(self.status, self.code, self.message, self.param)
        if self.code == "insufficient_quota":
            fields["type"] = self.code
        return {"error": fields}

    @property
    def headers(self) -> dict[str, str]:
        pause = {"retry-after": str(self.retry_after)} if self.retry_after else {}
        return {"x-should-retry": str(self.retry).lower()} | pause


def to_gateway_error(error: PieceworkError) -> GatewayError:
    message = str(error)
    match error:
        case BadRequest():
            return GatewayError(400, error.code, message, error.param)
        case errors.UnknownModel():
            return GatewayError(404, "model_not_found", message, "model")
        case errors.InputTooLarge():
            return GatewayError(413, "request_too_large", message)
        case InvalidInput():
            return GatewayError(400, "invalid_value", message)
        case errors.SpendingLimit() | errors.InsufficientFunds():
            return GatewayError(429, "insufficient_quota", message)
        case errors.PriceTooHigh():
            return GatewayError(402, "price_too_high", message)
        case errors.NoProvider():
            return GatewayError(503, "no_provider", message, retry=True)
        case Stopping():
            return GatewayError(
                503, "gateway_stopping", message, retry=True, retry_after=RESTART_SECS
            )
        case errors.CallFailed(retryable=True):
            return GatewayError(503, error.code, f"{message} {error.reason}".strip(), retry=True)
        case errors.JobFailed() | errors.CallFailed():
            code = error.code or "job_failed"
            public = "context_length_exceeded" if code == "input_too_long" else code
            sentences = f"{message} {error.reason or ''}".strip()
            return GatewayError(_HAND_BACKS.get(code, 502), public, sentences)
        case errors.JobCancelled() if error.job.ended_because is Cause.EXPIRED:
            return GatewayError(503, "job_expired", message, retry=True)
        case errors.JobCancelled():
            return GatewayError(409, "job_cancelled", message)
        case errors.ResultRejected() | errors.ProviderDistrusted() | WrongShape():
            return GatewayError(502, "bad_result", message)
        case errors.CallInterrupted():
            return GatewayError(502, "call_interrupted", message, retry=True)
        case errors.JobError() | errors.CallError():
            return GatewayError(502, "outcome_unknown", message)
        case NodeError(status=429):
            pause = round(error.retry_after)
            return GatewayError(429, "rate_limit_exceeded", message, retry=True, retry_after=pause)
        case NodeError() | BadAnswer() if not (is_transient(error) or isinstance(error, Requote)):
            return GatewayError(502, "node_refused", message)
    # Whatever fails once something may be charged is a `JobError` or a `CallError`.
    return GatewayError(503, "node_unavailable", message, retry=True)
