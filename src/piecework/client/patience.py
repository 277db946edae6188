"""Riding out a restart of the node or of the RPC endpoint."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from piecework.chain.rpc.errors import may_pass
from piecework.nodeapi import backoff, is_transient, pause_asked_by
from piecework.protocol.errors import PieceworkError

T = TypeVar("T")

# What the client is waiting for, at each attempt of each job: whoever shows it drops the repeats.
waits = logging.getLogger("piecework.client.waits")


class Patience:
    """Pauses between attempts, for `seconds` in all, counted from the first pause."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._ends_at: float | None = None
        self._pauses = backoff(most=2.0)

    async def pause(self, at_least: float = 0) -> bool:
        """False, at once, when the time has run out."""
        if self._ends_at is None:
            self._ends_at = time.monotonic() + self._seconds
        left = self._ends_at - time.monotonic()
        if left > 0:
            await asyncio.sleep(min(left, max(at_least, next(self._pauses))))
        return left > 0


async def patiently(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """For what is safe to do twice."""
    patience = Patience(seconds)
    while True:
        try:
            return await attempt()
        except PieceworkError as error:
            if not (is_transient(error) or may_pass(error)):
                raise
            note_retry(error)
            if not await patience.pause(pause_asked_by(error)):
                raise


def note_retry(error: PieceworkError) -> None:
    waits.debug("Waiting, and trying again. %s", error)
