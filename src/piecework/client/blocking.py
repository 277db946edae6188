"""The blocking client."""

from typing import Unpack

from piecework.client.asynchronous import AsyncClient
from piecework.client.background import Blocking, blocking
from piecework.client.settings import ClientOptions, DeploymentSource
from piecework.protocol.wire.jobs import Job


class Client(Blocking[AsyncClient]):
    """`AsyncClient` without `await`. Threads may share one, and closing it is optional."""

    def __init__(self, deployment: DeploymentSource = None, **options: Unpack[ClientOptions]):
        super().__init__(AsyncClient(deployment, **options))
        self.address = self._client.address

    @property
    def spent(self) -> int:
        """What counts against `max_total_cost`: ended jobs at cost, the others at their escrow."""
        return self._client.spent

    def reason_for(self, job: Job) -> str | None:
        """Return the provider's reason for handing `job` back, if it gave one."""
        return self._client.reason_for(job)

    connect = blocking(AsyncClient.connect)
    decimals = blocking(AsyncClient.decimals)
    prepare = blocking(AsyncClient.prepare)
    post = blocking(AsyncClient.post)
    submit = blocking(AsyncClient.submit)
    run = blocking(AsyncClient.run)
    embed = blocking(AsyncClient.embed)
    chat = blocking(AsyncClient.chat)
    plan_batch = blocking(AsyncClient.plan_batch)
    run_batch = blocking(AsyncClient.run_batch)
    cancel_batch = blocking(AsyncClient.cancel_batch)
    wait = blocking(AsyncClient.wait)
    result = blocking(AsyncClient.result)
    job = blocking(AsyncClient.job)
    cancel = blocking(AsyncClient.cancel)
    reclaim = blocking(AsyncClient.reclaim)
    receipt = blocking(AsyncClient.receipt)
    list = blocking(AsyncClient.list)
    models = blocking(AsyncClient.models)
    balances = blocking(AsyncClient.balances)
    deposit = blocking(AsyncClient.deposit)
    withdraw = blocking(AsyncClient.withdraw)
