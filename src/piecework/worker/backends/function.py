"""A Python function or generator as a backend."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from piecework.protocol.payloads import JsonObject
from piecework.worker.backends.base import Backend, Reply, Request, StreamChunk, chunk_of
from piecework.worker.backends.generators import Generation, Piece

Output = Reply | JsonObject | str | Iterator[Piece] | AsyncIterator[Piece]
Handler = Callable[[Request], Output | Awaitable[Output]]

_EXHAUSTED = object()


class FunctionBackend(Backend):
    """Runs async code on the worker's event loop, and any other in a thread of its own."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._is_async = inspect.iscoroutinefunction(handler) or inspect.isasyncgenfunction(handler)

    async def run(self, request: Request) -> Reply:
        with _RequestThread(self) as thread:
            output = await self._call(request, thread)
            return output if isinstance(output, Reply) else await output.reply()

    async def stream(self, request: Request) -> AsyncGenerator[StreamChunk]:
        with _RequestThread(self) as thread:
            output = await self._call(request, thread)
            if isinstance(output, Reply):
                yield chunk_of(output)
                return
            async with aclosing(output.chunks()) as chunks:
                async for chunk in chunks:
                    yield chunk

    async def _call(self, request: Request, thread: "_RequestThread") -> Reply | Generation:
        call = partial(self._handler, request)
        output: Any = call() if self._is_async else await thread.run(call)
        if inspect.isawaitable(output):
            output = await output
        if isinstance(output, Iterator):
            return Generation(thread.iterate(output), request)
        if isinstance(output, AsyncGenerator):
            return Generation(output, request)
        if isinstance(output, AsyncIterator):
            return Generation((piece async for piece in output), request)
        if isinstance(output, Reply):
            return output
        return Reply.text(output) if isinstance(output, str) else Reply(output)


class _RequestThread:
    """Runs one request's blocking steps in order, on one thread, which starts with the first.

    A generator may hold thread-local state, so it is also closed there. A step that is still
    running at exit cannot be stopped, and counts in the backend's `abandoned` until it returns.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._steps: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._last: Future[Any] | None = None

    def __enter__(self) -> "_RequestThread":
        return self

    def __exit__(self, *_: object) -> None:
        self._steps.put(None)
        if self._last is not None and not self._last.done():
            loop = asyncio.get_running_loop()
            self._backend.abandoned += 1
            self._last.add_done_callback(lambda _: self._release_on(loop))

    def run(self, step: Callable[[], Any]) -> Awaitable[Any]:
        return asyncio.wrap_future(self._submit(step))

    async def iterate(self, pieces: Iterator[Piece]) -> AsyncGenerator[Piece]:
        """Yield the pieces. Each is computed only when it is asked for."""
        try:
            while (piece := await self.run(partial(next, pieces, _EXHAUSTED))) is not _EXHAUSTED:
                yield piece
        except (GeneratorExit, asyncio.CancelledError):
            if isinstance(pieces, Generator):
                self._submit(pieces.close)
            raise

    def _submit(self, step: Callable[[], Any]) -> Future[Any]:
        if self._last is None:
            # Not a pool's thread: the process would wait at exit for a call that never returns.
            threading.Thread(target=self._work, name="piecework-function", daemon=True).start()
        self._last = Future()
        self._last.set_running_or_notify_cancel()
        self._steps.put((step, self._last))
        return self._last

    def _work(self) -> None:
        for step, outcome in iter(self._steps.get, None):
            try:
                outcome.set_result(step())
            except StopIteration as error:  # an asyncio future cannot carry this one
                outcome.set_exception(RuntimeError().with_traceback(error.__traceback__))
            except BaseException as error:
                outcome.set_exception(error)

    def _release_on(self, loop: asyncio.AbstractEventLoop) -> None:
        def release() -> None:
            self._backend.abandoned -= 1
            if self._backend.on_change is not None:
                self._backend.on_change()

        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(release)
