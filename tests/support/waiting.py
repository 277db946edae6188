"""Waiting for a condition, so that no test sleeps."""

import asyncio
import contextlib
import inspect
import time


async def eventually(predicate, *, timeout=15.0):
    """The first truthy value of `predicate`, which may be a coroutine function."""
    deadline = time.monotonic() + timeout
    while True:
        value = predicate()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {timeout} s"
        await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def running(loop):
    """Keep a coroutine that never returns going for the block, and raise if it crashed."""
    task = asyncio.create_task(loop)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


async def after_a_cancellation(work):
    """Await `work` as clean-up does, in a task that was cancelled. It must reach its end."""

    async def cancelled():
        asyncio.current_task().cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await work

    task = asyncio.create_task(cancelled())
    await eventually(task.done)
    assert not task.cancelled(), "The clean-up was cut short."
    task.result()
