"""The automations client for code that does not await."""

import weakref
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from piecework.client.automations.asynchronous import AsyncAutomations
from piecework.client.automations.settings import AutomationsOptions
from piecework.client.background import Background
from piecework.client.settings import DeploymentSource

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[AsyncAutomations, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Automations", P], T]:
    @wraps(method)
    def call(self: "Automations", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._background.run(lambda: method(self._client, *args, **kwargs))

    return call


class Automations:
    """`AsyncAutomations` without `await`. Threads may share one, and closing it is optional."""

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[AutomationsOptions]):
        self._client = AsyncAutomations(deployment, **options)
        self._background = Background(self._client.close)
        self._stop = weakref.finalize(self, self._background.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Automations that were created go on."""
        self._stop()

    @property
    def address(self) -> str:
        """The owner: the `owner` option, or else the key's address."""
        return self._client.address

    decimals = _blocking(AsyncAutomations.decimals)
    estimate = _blocking(AsyncAutomations.estimate)
    create = _blocking(AsyncAutomations.create)
    update = _blocking(AsyncAutomations.update)
    delete = _blocking(AsyncAutomations.delete)
    call = _blocking(AsyncAutomations.call)
    withdraw = _blocking(AsyncAutomations.withdraw)
    owed = _blocking(AsyncAutomations.owed)
    account = _blocking(AsyncAutomations.account)
    plan_create = _blocking(AsyncAutomations.plan_create)
    plan_update = _blocking(AsyncAutomations.plan_update)
    plan_delete = _blocking(AsyncAutomations.plan_delete)
    plan_call = _blocking(AsyncAutomations.plan_call)
    plan_withdraw = _blocking(AsyncAutomations.plan_withdraw)
    send = _blocking(AsyncAutomations.send)
    safe_batch = _blocking(AsyncAutomations.safe_batch)
    execute = _blocking(AsyncAutomations.execute)
    evict = _blocking(AsyncAutomations.evict)
    sweep = _blocking(AsyncAutomations.sweep)
    get = _blocking(AsyncAutomations.get)
    list = _blocking(AsyncAutomations.list)
    check = _blocking(AsyncAutomations.check)
    wait = _blocking(AsyncAutomations.wait)
