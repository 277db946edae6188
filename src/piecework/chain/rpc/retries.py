"""How soon a failed RPC request is tried again."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from piecework.chain.errors import ChainError, RateLimited
from piecework.runtime.retry import Backoff, retry

T = TypeVar("T")

_ATTEMPTS = 6
_AFTER_FAILURE = Backoff(0.05, 2)
_AFTER_RATE_LIMIT = Backoff(0.25, 30)


def retry_delay(error: Exception, failures: int) -> float:
    """Return the delay after this many consecutive failures, the last with `error`."""
    if isinstance(error, RateLimited):
        asked = min(error.retry_after or 0, _AFTER_RATE_LIMIT.longest)
        return max(asked, _AFTER_RATE_LIMIT.delay(failures))
    return _AFTER_FAILURE.delay(failures)


async def with_retries(
    request: Callable[[], Awaitable[T]], final: tuple[type[ChainError], ...] = ()
) -> T:
    """Retry one request, so that long work does not start over. `final` errors are not retried."""
    return await retry(
        request,
        when=lambda error: isinstance(error, ChainError) and not isinstance(error, final),
        attempts=_ATTEMPTS,
        backoff=Backoff(0, 0),
        at_least=retry_delay,
    )
