"""A Python function as a backend."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from piecework.protocol.payloads import JsonObject
from piecework.worker.backends.base import Backend, Reply, Request

Output = Reply | JsonObject | str
Handler = Callable[[Request], Output | Awaitable[Output]]


class FunctionBackend(Backend):
    """Runs an async function on the worker's event loop, and any other in a thread."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def run(self, request: Request) -> Reply:
        if inspect.iscoroutinefunction(self._handler):
            output: Output | Awaitable[Output] = self._handler(request)
        else:
            output = await self._call_in_thread(request)
        if inspect.isawaitable(output):
            output = await output
        if isinstance(output, Reply):
            return output
        return Reply.text(output) if isinstance(output, str) else Reply(output)

    async def _call_in_thread(self, request: Request) -> Output | Awaitable[Output]:
        loop = asyncio.get_running_loop()
        call: Future[Output | Awaitable[Output]] = Future()
        call.set_running_or_notify_cancel()

        def work() -> None:
            try:
                call.set_result(self._handler(request))
            except StopIteration as error:  # an asyncio future cannot carry this one
                call.set_exception(RuntimeError().with_traceback(error.__traceback__))
            except BaseException as error:
                call.set_exception(error)

        def release() -> None:
            self.abandoned -= 1
            if self.on_change is not None:
                self.on_change()

        # Not a pool's thread: the process would wait at exit for a call that never returns.
        threading.Thread(target=work, name="piecework-function", daemon=True).start()
        try:
            return await asyncio.wrap_future(call)
        except asyncio.CancelledError:
            self.abandoned += 1
            call.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(release))
            raise
