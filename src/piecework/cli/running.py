"""What the commands that run until they are stopped have in common."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from piecework.cli.output import safe


def stop_on_signals() -> asyncio.Event:
    """An event that SIGTERM, SIGINT and SIGHUP set, so that the caller can stop in good order."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # A signal that was ignored for us, as `nohup` does, stays ignored.
        if signal.getsignal(number) is not signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def until_signalled(work: Coroutine[Any, Any, None]) -> bool:
    """Run `work`. A signal cancels it once, so that it can clean up, and the answer is True."""
    signalled, task = asyncio.create_task(stop_on_signals().wait()), asyncio.create_task(work)
    await asyncio.wait([signalled, task], return_when=asyncio.FIRST_COMPLETED)
    signalled.cancel()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    return task.cancelled()


def log_to_stderr(level: int = logging.INFO) -> None:
    """Our own records from `level` up, and other libraries' warnings."""
    handler = logging.StreamHandler()
    handler.setFormatter(_SafeFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("piecework").setLevel(level)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return safe(super().format(record))
