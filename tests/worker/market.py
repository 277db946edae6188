"""A real node, a worker that reaches it through a proxy, and a client to give it work."""

import asyncio
import contextlib

from piecework import AsyncClient
from piecework.protocol.container import box_key_of, result_key_of, seal_container
from piecework.protocol.jobs import State
from piecework.protocol.payloads import Task
from piecework.worker import ServedModel, Worker
from piecework.worker.backends.function import FunctionBackend
from piecework.worker.state import SavedJobs
from tests.support.node import Customer

RATES = {"rate_in": "1", "rate_out": "2"}  # those of a Customer's orders


def echo(request):
    return {"echo": request.input}


def function_model(handler=echo, name="chat", **settings):
    return ServedModel(name, FunctionBackend(handler), **RATES | settings)


class Held:
    """A function backend whose calls wait until they are released."""

    def __init__(self):
        self.calls = []
        self.release = asyncio.Event()

    async def handle(self, request):
        self.calls.append(request.job_id)
        await self.release.wait()
        return "done"


class Market:
    def __init__(self, node, proxy, folder):
        self.node, self.chain, self.proxy, self.folder = node, node.chain, proxy, folder
        self.deployment = node.deployment.model_copy(update={"node_url": proxy.url})
        self.operator = self.chain.wallet("provider")
        self.customer = Customer(node, self.chain.wallet("client"))
        self.client = AsyncClient(node.deployment)

    def worker(self, *models, **options):
        options = {"wallet": self.operator, "folder": self.folder} | options
        return Worker(self.deployment, models=models or [function_model()], **options)

    @contextlib.asynccontextmanager
    async def serving(self, *models, **options):
        worker = self.worker(*models, **options)
        running = asyncio.create_task(worker.run())
        try:
            await worker.ready()
            yield worker
        finally:
            worker.stop()
            await running

    def sealed(self, plaintext=None, owner=None, to=None):
        owner = owner or self.customer.wallet
        key = bytes(result_key_of(owner).public_key)
        plaintext = plaintext or Task(owner.address, key, {"input": "Hello"}).encode()
        recipient = to or bytes(box_key_of(self.operator).public_key)
        return seal_container(plaintext, owner.address, recipient)

    async def post(self, **terms):
        return await self.customer.post(**{"sealed": self.sealed()} | terms)

    async def post_many(self, count, **terms):
        orders = [await self.customer.order(sealed=self.sealed(), **terms) for _ in range(count)]
        return [answer["body"]["job_id"] for answer in await self.customer.send_many(orders)]

    async def ended(self, job_id):
        return await self.client.wait(job_id, timeout=30)

    async def settled(self, job_id):
        job = await self.ended(job_id)
        assert job.state == State.SETTLED, job.fail_code
        return job

    async def state_of(self, job_id):
        return State((await self.node.job(job_id))["state"])

    def saved_job_ids(self):
        with contextlib.closing(SavedJobs(self.folder / "jobs.db")) as saved:
            return saved.job_ids

    async def reputation(self):
        return await self.chain.contracts.provider_registry.read("reputationOf", 1)

    @property
    def free_slots(self):
        """What the node believes of the worker's chat model."""
        return self.node.provider_slots(1, 1).free

    @property
    def polls(self):
        return sum(received.is_poll for received in self.proxy.received)
