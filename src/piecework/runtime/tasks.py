"""Waiting for events, tasks and groups of awaitables."""

import asyncio
import contextlib
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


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


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, and wait until they have ended. Their failures are dropped."""
    cancelled = list(tasks)
    for task in cancelled:
        task.cancel()
    await asyncio.gather(*cancelled, return_exceptions=True)


async def clean_up(work: Coroutine[Any, Any, object], timeout: float | None = None) -> None:
    """Run `work` in a task of its own, and give it up at `timeout` or a further cancellation.

    In a task that was cancelled, Python 3.11.2's `asyncio.timeout` raises `CancelledError`.
    """
    task = asyncio.create_task(work)
    try:
        await asyncio.wait([task], timeout=timeout)
    finally:
        await cancel_all([task])
    if not task.cancelled():
        task.result()


async def all_of(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await all of `work`, and only then raise the first failure in order, if there is one."""
    tasks = [asyncio.ensure_future(each) for each in work]
    await asyncio.gather(*tasks, return_exceptions=True)
    return [task.result() for task in tasks]
