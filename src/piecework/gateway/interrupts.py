"""Ends the handling of a request when its caller disconnects, or the gateway stops."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from piecework.gateway.errors import Stopping
from piecework.runtime.http.server import until_disconnected

# Watching for a disconnect takes a task, which a call that ends sooner than this does without.
WATCH_AFTER_SECS = 0.05


class Interrupts:
    def __init__(self) -> None:
        self._scopes: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def scope(self, receive: Receive) -> AsyncIterator[None]:
        """Cancel the block, and raise `ClientDisconnect` or `Stopping`. Read the body first."""
        loop, timeout = asyncio.get_running_loop(), asyncio.timeout(None)
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            await until_disconnected(receive)
            self._interrupt(timeout)

        def start_watching() -> None:
            nonlocal watcher
            watcher = loop.create_task(watch())

        timer = loop.call_later(WATCH_AFTER_SECS, start_watching)
        self._scopes.add(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            if not timeout.expired():
                raise
            raise ClientDisconnect if watcher and watcher.done() else Stopping from None
        finally:
            self._scopes.discard(timeout)
            timer.cancel()
            if watcher:
                watcher.cancel()

    def interrupt_all(self) -> None:
        for timeout in list(self._scopes):
            self._interrupt(timeout)

    def _interrupt(self, timeout: asyncio.Timeout) -> None:
        if timeout in self._scopes:
            self._scopes.remove(timeout)
            timeout.reschedule(0)
