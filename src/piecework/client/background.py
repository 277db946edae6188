"""Runs an asynchronous client on a background thread, for blocking callers."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from piecework.protocol.errors import PieceworkError


class _Closable(Protocol):
    async def close(self) -> None: ...


C = TypeVar("C", bound=_Closable)
P = ParamSpec("P")
T = TypeVar("T")


class Blocking(Generic[C]):
    """An asynchronous client on a loop of its own. A subclass lists its methods with `blocking`."""

    def __init__(self, client: C) -> None:
        self._client = client
        self._background = Background(client.close)
        self._stop = weakref.finalize(self, self._background.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the client. Jobs and automations that are on chain go on."""
        self._stop()


def blocking(
    method: Callable[Concatenate[C, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Blocking[C], P], T]:
    @wraps(method)
    def call(self: Blocking[C], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._background.run(lambda: method(self._client, *args, **kwargs))

    return call


class Background:
    """A loop on a thread of its own, so the caller's thread may have another running."""

    def __init__(self, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._close = close
        self._process = os.getpid()
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.RLock()
        self._thread = threading.Thread(target=self._serve, name="piecework-client", daemon=True)
        self._thread.start()

    def run(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if os.getpid() != self._process:
            raise PieceworkError("A Client does not survive a fork. Make one in each process.")
        unwinding = threading.Lock()

        async def call() -> T:
            with unwinding:
                return await start()

        with self._lock:
            if self._stopped:
                raise PieceworkError("This Client has been closed. Make a new one.")
            outcome = asyncio.run_coroutine_threadsafe(call(), self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C, nothing is ordered behind the caller's back.
            with unwinding:  # A batch has yet to cancel its open jobs.
                pass

    def finish(self, clean_up: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run a clean-up that a finalizer may start: on any thread, and after `stop` too."""
        if threading.current_thread() is self._thread:
            asyncio.run_coroutine_threadsafe(clean_up(), self._loop)
        else:
            with suppress(PieceworkError):
                self.run(clean_up)

    def stop(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            self._stopped = True
            self._loop.call_soon_threadsafe(self._stopping.set)
        # The collector may run on the loop's own thread, which cannot wait for itself.
        with suppress(RuntimeError):
            self._thread.join()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
            runner.run(self._close())
