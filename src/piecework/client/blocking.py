"""The client for code that does not await."""

import weakref
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from piecework.client.asynchronous import AsyncClient
from piecework.client.background import Background
from piecework.client.settings import ClientOptions, DeploymentSource
from piecework.protocol.wire.jobs import Job

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(method)
    def call(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._background.run(lambda: method(self._client, *args, **kwargs))

    return call


class Client:
    """`AsyncClient` without `await`. Threads may share one, and closing it is optional."""

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[ClientOptions]):
        self._client = AsyncClient(deployment, **options)
        self._background = Background(self._client.close)
        self._stop = weakref.finalize(self, self._background.stop)
        self.address = self._client.address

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
        return self._client.spent

    def reason_for(self, job: Job) -> str | None:
        """The provider's own sentence on why it handed `job` back, if it gave one."""
        return self._client.reason_for(job)

    connect = _blocking(AsyncClient.connect)
    prepare = _blocking(AsyncClient.prepare)
    post = _blocking(AsyncClient.post)
    submit = _blocking(AsyncClient.submit)
    run = _blocking(AsyncClient.run)
    embed = _blocking(AsyncClient.embed)
    chat = _blocking(AsyncClient.chat)
    plan_batch = _blocking(AsyncClient.plan_batch)
    run_batch = _blocking(AsyncClient.run_batch)
    cancel_batch = _blocking(AsyncClient.cancel_batch)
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
