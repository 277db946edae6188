"""How the loops wait: between passes, for a task, and for several requests at once."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from piecework.chain.rpc.client import ChainError, RateLimited

T = TypeVar("T")

_RETRIES = 5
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


async def with_retries(
    ask: Callable[[], Awaitable[T]], final: tuple[type[ChainError], ...] = ()
) -> T:
    """Repeat one failed request, so that long work does not start over. `final` is not repeated."""
    for failures in range(1, _RETRIES + 1):
        try:
            return await ask()
        except final:
            raise
        except ChainError as error:
            await asyncio.sleep(retry_delay(error, failures))
    return await ask()


async def sleep_unless(seconds: float, unless: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await unless.wait()


async def wait_or_cancel(task: asyncio.Task[object], when: asyncio.Event) -> None:
    """Wait for `task` to end, and cancel it if `when` is set first. Its outcome stays in it."""
    waiting = asyncio.create_task(when.wait())
    try:
        await asyncio.wait([task, waiting], return_when=asyncio.FIRST_COMPLETED)
    finally:
        waiting.cancel()
        task.cancel()
        await asyncio.wait([task, waiting])


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but nothing is still running when the first failure in order is raised."""
    tasks = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
