"""A real worker that serves channels on the test node, with a model that a test controls."""

import asyncio

import pytest

from piecework.protocol.errors import PieceworkError
from piecework.worker import Refusal, ServedModel, Worker
from piecework.worker.backends.function import FunctionBackend

WORDS = ("One", " two", " three", " four", " five")


@pytest.fixture
async def channel_worker(node, tmp_path, monkeypatch):
    """Provider 1, serving `chat` at rates of 1 and 2, and reached through the node.

    `await channel_worker.restart(listen="127.0.0.1:0")` has it reached directly.
    """
    monkeypatch.setenv("PIECEWORK_CHANNEL_POLL_SECS", "0.2")
    under_test = WorkerUnderTest(node, tmp_path / "channel-worker")
    await under_test.start()
    try:
        yield under_test
    finally:
        await under_test.kill()


class ScriptedModel:
    """Says `words`, one output unit each. Before word `pause_at` it waits for `resume`."""

    def __init__(self):
        self.words = WORDS
        self.pause_at = self.fail_at = None
        self.resume = asyncio.Event()
        self.requests = []
        self.running = self.said = 0

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            for position, word in enumerate(self.words):
                if position == self.pause_at:
                    await self.resume.wait()
                if position == self.fail_at:
                    raise Refusal("model_broke", "It broke.")
                self.said += 1
                yield word
        finally:
            self.running -= 1

    def served(self, **settings):
        settings = {"rate_in": "1", "rate_out": "2"} | settings
        return ServedModel("chat", FunctionBackend(self.generate), **settings)


class WorkerUnderTest:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.operator = node.chain.wallet("provider")
        self.model = ScriptedModel()
        self.worker = self._running = None

    async def start(self, *models, deployment=None, **options):
        """Starts on the folder of the last run. `options` are `Worker`'s."""
        models = models or [self.model.served()]
        deployment = deployment or self.node.deployment
        self.worker = Worker(deployment, self.operator, self.folder, models, **options)
        self._running = asyncio.create_task(self.worker.run())
        try:
            await self.worker.ready()
        except PieceworkError:
            await asyncio.gather(self._running, return_exceptions=True)
            self._running = None
            raise

    async def stop(self):
        self.worker.stop()
        await self._running

    async def kill(self):
        """Stops it with no drain and no last claim."""
        if self._running is None:
            return
        self._running.cancel()
        await asyncio.wait([self._running])
        if not self._running.cancelled():
            self._running.result()

    async def restart(self, *models, **options):
        await self.kill()
        await self.start(*models, **options)

    @property
    def sessions_url(self):
        if self.worker.url is None:
            return f"{self.node.url}/v1/providers/1/sessions"
        return f"{self.worker.url}/v1/sessions"

    async def metric(self, name, **labels):
        """The value of `piecework_worker_{name}`, or 0 if it has no such sample."""
        samples = (each for family in await self.worker.metrics() for each in family.samples)
        wanted = (f"piecework_worker_{name}", labels)
        return sum(each.value for each in samples if (each.name, each.labels) == wanted)
