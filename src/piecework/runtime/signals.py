"""Signals, for the programs that run until they are stopped."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any


def call_on_signals(stop: Callable[[], None]) -> None:
    """Answer SIGTERM, SIGINT and SIGHUP with `stop`, so that the caller can end in good order."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # A signal that was ignored for us, as `nohup` does, stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    call_on_signals(stop.set)
    return stop


def let_next_signal_kill() -> None:
    """For a clean-up that the user may cut short. A terminal that closes does not ask for that."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def drain_on_signal(stop: Callable[[], None]) -> None:
    """The first signal calls `stop`, and a second ends the process at once."""

    def on_signal() -> None:
        let_next_signal_kill()
        stop()

    call_on_signals(on_signal)


async def until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """Run `work`. A signal cancels it once, so that it can clean up, and the answer is True."""
    signalled, task = asyncio.create_task(stop_on_signals().wait()), asyncio.create_task(work)
    await asyncio.wait([signalled, task], return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    return task.cancelled()
