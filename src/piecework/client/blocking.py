"""The client for code that does not await."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from piecework.client.asynchronous import AsyncClient
from piecework.client.settings import ClientOptions, DeploymentSource
from piecework.protocol.errors import PieceworkError
from piecework.protocol.wire.jobs import Job

P = ParamSpec("P")
T = TypeVar("T")


class _Background:
    """An `AsyncClient` on a loop of its own, so the caller's thread may have another running."""

    def __init__(self, client: AsyncClient) -> None:
        self.client = client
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
        with self._lock:
            if self._stopped:
                raise PieceworkError("This Client has been closed. Make a new one.")
            outcome = asyncio.run_coroutine_threadsafe(start(), self._loop)
        try:
            return outcome.result()
        finally:
            outcome.cancel()  # After Ctrl-C, nothing is ordered behind the caller's back.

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
            runner.run(self.client.close())


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        background = self._background
        return background.run(lambda: method(background.client, *args, **kwargs))

    return call


class Client:
    """`AsyncClient` without `await`. Threads may share one, and closing it is optional."""

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[ClientOptions]):
        self._background = _Background(AsyncClient(deployment, **options))
        self._stop = weakref.finalize(self, self._background.stop)
        self.address = self._background.client.address

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Jobs that were submitted go on."""
        self._stop()

    @property
    def spent(self) -> int:
        """What counts against `max_total_cost`: ended jobs at cost, the others at their escrow."""
        return self._background.client.spent

    def reason_for(self, job: Job) -> str | None:
        """The provider's own sentence on why it handed `job` back, if it gave one."""
        return self._background.client.reason_for(job)

    connect = _blocking(AsyncClient.connect)
    prepare = _blocking(AsyncClient.prepare)
    post = _blocking(AsyncClient.post)
    submit = _blocking(AsyncClient.submit)
    run = _blocking(AsyncClient.run)
    embed = _blocking(AsyncClient.embed)
    chat = _blocking(AsyncClient.chat)
    wait = _blocking(AsyncClient.wait)
    result = _blocking(AsyncClient.result)
    job = _blocking(AsyncClient.job)
    cancel = _blocking(AsyncClient.cancel)
    reclaim = _blocking(AsyncClient.reclaim)
    receipt = _blocking(AsyncClient.receipt)
    list = _blocking(AsyncClient.list)
    models = _blocking(AsyncClient.models)
    balances = _blocking(AsyncClient.balances)
    deposit = _blocking(AsyncClient.deposit)
    withdraw = _blocking(AsyncClient.withdraw)
