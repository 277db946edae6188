"""Retries that wait out a restart of the node or of the RPC endpoint."""

import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from piecework.chain import errors as chain_errors
from piecework.nodeapi import is_transient, pause_asked_by
from piecework.protocol.errors import PieceworkError
from piecework.runtime.retry import Backoff, RetryDeadline, retry

T = TypeVar("T")

BACKOFF = Backoff(longest=2)
# What the client is waiting for, at each attempt of each job: whoever shows it drops the repeats.
waits = logging.getLogger("piecework.client.waits")


def retry_deadline(seconds: float) -> RetryDeadline:
    return RetryDeadline(seconds, BACKOFF)


async def retry_transient(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """Call an idempotent `attempt` until it succeeds, or an outage has lasted `seconds`."""
    return await retry(
        attempt,
        when=lambda error: is_transient(error) or chain_errors.is_transient(error),
        backoff=BACKOFF,
        timeout=seconds,
        at_least=lambda error, _: pause_asked_by(error),
        on_retry=lambda error, _: note_retry(error),
    )


def note_retry(error: PieceworkError) -> None:
    waits.debug("Waiting, and trying again. %s", error)
