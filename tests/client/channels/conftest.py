import asyncio
import contextlib

import pytest

from piecework import AsyncClient
from piecework.worker import Reply, ServedModel, Worker
from piecework.worker.backends.function import FunctionBackend


class Shop:
    """A real worker with a model that the test steers, and a wallet with no native currency."""

    def __init__(self, node, wallet, folder, stack):
        self.node, self.chain, self.wallet = node, node.chain, wallet
        self.runs = 0
        self.model = lambda request: Reply.text("Hello.", 5)
        self._folder, self._stack = folder, stack
        self._running = None

    async def open(self, **options):
        async def handle(request):
            self.runs += 1
            output = self.model(request)
            return await output if asyncio.iscoroutine(output) else output

        model = ServedModel("chat", FunctionBackend(handle), rate_in="1", rate_out="2")
        operator = self.chain.wallet("provider")
        self.worker = Worker(self.node.deployment, operator, self._folder, [model], **options)
        self._running = asyncio.create_task(self.worker.run())
        await self.worker.ready()

    async def shut(self):
        running, self._running = self._running, None
        if running is not None:
            self.worker.stop()
            await running

    def client(self, **options):
        client = AsyncClient(self.node.deployment, **{"key": self.wallet} | options)
        self._stack.push_async_callback(client.close)
        return client

    async def tokens(self):
        return await self.chain.contracts.usdc.read("balanceOf", self.wallet.address)


@pytest.fixture
async def shop(node, tmp_path):
    async with contextlib.AsyncExitStack() as stack:
        shop = Shop(node, await node.chain.new_wallet(5_000_000), tmp_path / "worker", stack)
        stack.push_async_callback(shop.shut)
        await shop.open()
        yield shop
