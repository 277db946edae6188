"""A chain, a node, a worker and a keeper in one process, started and stopped in order."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from piecework.chain.deployment import FILE_NAME, Deployment
from piecework.devnet.anvil import Progress
from piecework.devnet.chain import dev_chain
from piecework.keeper import Keeper
from piecework.node.app import open_node
from piecework.node.http.server import serve
from piecework.node.settings import NodeSettings
from piecework.protocol.errors import PieceworkError
from piecework.protocol.keys import Wallet
from piecework.runtime.http.server import listen, url_of
from piecework.worker import ServedModel, Worker

T = TypeVar("T")

LOOPBACK = "127.0.0.1"


def node_settings() -> NodeSettings:
    """Gas and RPC calls are free here, so they are limited only if a variable asks for it."""
    settings = NodeSettings.from_environment()
    lifted = {"max_unpaid_gas": 10**18, "max_wallet_unpaid_gas": 10**18, "max_rpc_rate": 10**6}
    return settings.model_copy(
        update=lifted | settings.model_dump(exclude_unset=True, include=set(lifted))
    )


@dataclass(frozen=True)
class Stack:
    folder: Path
    port: int = 0
    with_node: bool = True
    models: Sequence[ServedModel] = ()
    """What the worker serves. With none there is no worker."""
    chat_model: str = "chat"
    block_time: float | None = None
    keeps_chain: bool = True
    progress: Progress | None = None
    with_keeper: bool = True
    """Without the node there is no keeper either."""

    async def run(self, body: Callable[[Deployment], Coroutine[Any, Any, T]]) -> T:
        """Run `body` once every part is ready, and stop them all when it ends or is cancelled."""
        async with AsyncExitStack() as started:
            parts = _Parts(started)
            deployment = await self._start(started, parts)
            return await parts.unless_one_fails(body(deployment))

    async def _start(self, started: AsyncExitStack, parts: "_Parts") -> Deployment:
        settings = node_settings()
        listener = started.enter_context(listen(LOOPBACK, self.port)) if self.with_node else None
        chain = dev_chain(
            self.folder if self.keeps_chain else None,
            node_url=url_of(listener) if listener else f"http://{LOOPBACK}:{self.port}",
            block_time=self.block_time,
            chat_model=self.chat_model,
            progress=self.progress,
            on_exit=lambda: parts.fail(PieceworkError("The development chain, anvil, has died.")),
        )
        deployment = await started.enter_async_context(chain)
        # The folder is ours now, and a file from the last run would say that we are ready.
        (self.folder / FILE_NAME).unlink(missing_ok=True)
        if listener is None:
            return deployment

        relayer = Wallet(deployment.accounts["relayer"].key)
        node = await started.enter_async_context(
            open_node(deployment, relayer, self.folder / "node", settings)
        )
        stop, serving = asyncio.Event(), asyncio.Event()
        await parts.start(serve(node, listener, stop, serving.set), serving.wait, stop.set)
        if self.models:
            provider = Wallet(deployment.accounts["provider"].key)
            worker = Worker(deployment, provider, self.folder / "worker", self.models)
            await parts.start(worker.run(), worker.ready, worker.stop)
        if self.with_keeper:
            wallet = Wallet(deployment.accounts["keeper"].key)
            keeper = Keeper(deployment, wallet, self.folder / "keeper")
            await parts.start(keeper.run(), keeper.ready, keeper.stop)
        return deployment


class _Parts:
    """Tasks that should run until they are told to stop. The last started stops first."""

    def __init__(self, started: AsyncExitStack) -> None:
        self._started = started
        self._failure: asyncio.Future[BaseException] = asyncio.Future()

    def fail(self, error: BaseException) -> None:
        if not self._failure.done():
            self._failure.set_result(error)

    async def start(
        self,
        run: Coroutine[Any, Any, None],
        ready: Callable[[], Awaitable[object]],
        stop: Callable[[], None],
    ) -> None:
        async def watch() -> None:
            try:
                await run
            except Exception as error:
                self.fail(error)

        self._started.push_async_callback(asyncio.wait, [asyncio.create_task(watch())])
        self._started.callback(stop)
        await self.unless_one_fails(ready())

    async def unless_one_fails(self, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            task.cancel()
            await asyncio.wait([task])
        if task.cancelled():
            raise self._failure.result()
        return task.result()
