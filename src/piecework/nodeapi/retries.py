"""When to resend a request that is known to have had no effect."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from piecework.nodeapi.errors import NodeError, NodeUnreachable, pause_asked_by
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import DEFAULT_BACKOFF

T = TypeVar("T")

ATTEMPTS = 4
_INDEX_UNUSABLE = ("not_ready", "chain_unreachable")
_report_wait: ContextVar[Callable[[str], None] | None] = ContextVar("report_wait", default=None)


@contextmanager
def waiting_for_index(report: Callable[[str], None]) -> Iterator[None]:
    """Make requests in the block wait while the node is syncing, and `report` the reason."""
    token = _report_wait.set(report)
    try:
        yield
    finally:
        _report_wait.reset(token)


class RequestRetries:
    """One request's retries: for about a second, or for as long as `waiting_for_index` asks."""

    def __init__(self) -> None:
        self._failures = 0
        self._session_expired = False
        self._reported = ""

    async def sleep(self, error: PieceworkError) -> bool:
        """Sleep until the next attempt, or return False at once if `error` is for the caller."""
        was_expired = self._session_expired
        self._session_expired = isinstance(error, NodeError) and error.code == "invalid_session"
        if self._session_expired:
            return not was_expired  # The next attempt logs in again.

        self._failures += 1
        retry_after = pause_asked_by(error)
        retryable = isinstance(error, NodeError) and error.retryable
        is_syncing = isinstance(error, NodeError) and error.type in _INDEX_UNUSABLE
        # A longer wait is the caller's decision.
        is_brief = self._failures < ATTEMPTS and retry_after <= 1
        if not (is_brief and (retryable or isinstance(error, NodeUnreachable))):
            if (report := _report_wait.get()) is None or not is_syncing:
                return False
            if str(error) != self._reported:
                self._reported = str(error)
                report(f"Waiting for the node. {error}")
        delay = DEFAULT_BACKOFF.jittered(self._failures)
        await asyncio.sleep(retry_after * random.uniform(1, 2) + delay)
        return True


async def retrying(attempt: Callable[[], Awaitable[T]]) -> T:
    """Call `attempt` until it succeeds, or until `RequestRetries` gives up."""
    retries = RequestRetries()
    while True:
        try:
            return await attempt()
        except PieceworkError as error:
            if not await retries.sleep(error):
                raise
