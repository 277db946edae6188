"""How long a loop rests between passes."""

import asyncio
import contextlib

from piecework.chain.rpc import ChainError, RateLimited

_FIRST_RETRY = 0.05
_FIRST_RETRY_WHEN_LIMITED = 0.25
_LONGEST_RETRY = 2.0
_LONGEST_RETRY_WHEN_LIMITED = 30.0


def retry_delay(error: ChainError, failures: int) -> float:
    """The rest after `failures` passes in a row have failed, the last with `error`."""
    growth = 1 << min(failures - 1, 16)
    if isinstance(error, RateLimited):
        delay = max(error.retry_after or 0, _FIRST_RETRY_WHEN_LIMITED * growth)
        return min(delay, _LONGEST_RETRY_WHEN_LIMITED)
    return min(_FIRST_RETRY * growth, _LONGEST_RETRY)


async def rest(seconds: float, unless: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await unless.wait()
