"""Graceful shutdown on signals, for the programs that run until they are stopped."""

import asyncio
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def call_on_signals(stop: Callable[[], None]) -> None:
    """Call `stop` on SIGTERM, SIGINT and SIGHUP."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # A signal that was ignored for us, as `nohup` does, stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop)


def stop_on_signals() -> asyncio.Event:
    stop = asyncio.Event()
    call_on_signals(stop.set)
    return stop


def let_next_signal_kill() -> None:
    """Let SIGTERM or SIGINT cut a clean-up short. Not SIGHUP, which a closing terminal sends."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


def drain_on_signal(stop: Callable[[], None]) -> None:
    """Call `stop` on the first signal, and let a second end the process at once."""

    def on_signal() -> None:
        let_next_signal_kill()
        stop()

    call_on_signals(on_signal)


async def until_signalled(
    work: Coroutine[Any, Any, T], on_signal: Callable[[], None] = lambda: None
) -> T | None:
    """Return the result of `work`, or None after a signal has cancelled it and it has ended."""
    signalled, task = asyncio.create_task(stop_on_signals().wait()), asyncio.create_task(work)
    await asyncio.wait([signalled, task], return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
    if task.cancel():
        on_signal()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
