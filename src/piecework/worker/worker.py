"""`Worker`: the public interface, and the wiring of its parts."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import TypeVar

from nacl.public import PrivateKey
from prometheus_client import Metric

from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.errors import DeploymentError
from piecework.chain.errors import is_transient as is_transient_on_chain
from piecework.chain.registries.reader import RegistryReader
from piecework.chain.rpc.client import Rpc
from piecework.chain.settings import ChainSettings
from piecework.keys.accounts import FILE_NAME, default_dev_dir
from piecework.keys.keystore import find_wallet
from piecework.nodeapi import NodeClient, NodeError, is_transient
from piecework.protocol.container import box_key_of
from piecework.protocol.errors import InvalidInput, PieceworkError, first_error
from piecework.protocol.keys import Wallet
from piecework.runtime.logs import chosen_level, stderr_handler
from piecework.runtime.monitoring import LOOPBACK, monitored
from piecework.runtime.retry import Backoff
from piecework.runtime.signals import drain_on_signal
from piecework.runtime.tasks import wait_or_cancel
from piecework.worker.backends.function import FunctionBackend, Handler
from piecework.worker.jobs.runner import JobRunner
from piecework.worker.listing import Listing
from piecework.worker.loop import WorkerLoop
from piecework.worker.metrics import metrics_of
from piecework.worker.models import DEFAULT_SLOTS, DEFAULT_TIMEOUT, ServedModel, embedder_model
from piecework.worker.registration import register
from piecework.worker.settings import WorkerSettings
from piecework.worker.state import StateFolder

log = logging.getLogger("piecework.worker")

H = TypeVar("H", bound=Handler)

# A node that was started at the same moment gets this long to respond.
STARTUP_TIMEOUT = 10


class Worker:
    """Serves `models` and the functions given to `serve`, or else the built-in embedder.

    Whatever is left out is found as `piecework worker` finds it. A worker runs once.
    """

    def __init__(
        self,
        deployment: Deployment | Path | str | None = None,
        wallet: Wallet | None = None,
        folder: Path | str | None = None,
        models: Iterable[ServedModel] = (),
        *,
        box_key: PrivateKey | None = None,
    ) -> None:
        self.deployment = deployment = find_deployment(deployment)
        self.wallet = wallet or find_wallet(deployment, "provider")
        self.folder = Path(folder) if folder else _default_folder(deployment, self.wallet)
        box_key = box_key or WorkerSettings.from_environment().parse_box_key()
        self._box_key = box_key or box_key_of(self.wallet)
        self._confirmations = ChainSettings.from_environment().confirmations
        self._models: list[ServedModel] = []
        self._ready = asyncio.Event()
        self._stopping = asyncio.Event()
        self._ended = asyncio.Event()
        self._failure: BaseException | None = None
        self._loop: WorkerLoop | None = None
        for model in models:
            self._add(model)

    def serve(
        self,
        model: str,
        *,
        rate_in: str,
        rate_out: str = "0",
        slots: int = DEFAULT_SLOTS,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> Callable[[H], H]:
        """Serve `model` with the decorated function, which takes a `Request`.

        It returns text, a dict or a `Reply`, or raises `Refusal`. Only a `Reply` bills output.
        """

        def decorate(handler: H) -> H:
            backend = FunctionBackend(handler)
            self._add(ServedModel(model, backend, rate_in, rate_out, slots, timeout))
            return handler

        return decorate

    def main(self, *, metrics_port: int | None = None, metrics_host: str = LOOPBACK) -> None:
        """Run until Ctrl-C, SIGTERM or SIGHUP, logging to stderr. A second Ctrl-C cuts it short."""
        if not log.hasHandlers():
            # Not the worker's logger alone: its RPC client logs too.
            ours = logging.getLogger("piecework")
            ours.addHandler(stderr_handler())
            ours.setLevel(chosen_level())

        async def run_until_signal() -> None:
            drain_on_signal(self.stop)
            async with monitored(self, metrics_port, metrics_host):
                await self.run()

        asyncio.run(run_until_signal())

    async def run(self) -> None:
        """Serve until `stop()`. Cancelling it is like a crash: the next start resumes its jobs."""
        try:
            async with AsyncExitStack() as resources:
                starting = asyncio.create_task(self._start(resources))
                await wait_or_cancel(starting, when=self._stopping)
                if not starting.cancelled():
                    self._loop = starting.result()
                    await self._loop.work(self._ready, self._stopping)
        except Exception as error:
            self._failure = first_error(error)
            raise self._failure from self._failure.__cause__
        finally:
            self._ended.set()

    async def ready(self) -> None:
        """Wait until the node offers this worker to clients. Raises what made `run()` fail."""
        await wait_or_cancel(asyncio.create_task(self._ready.wait()), when=self._ended)
        if not self._ready.is_set():
            raise self._failure or PieceworkError("The worker stopped before it was ready.")

    def stop(self) -> None:
        """Claim no more, finish what is quick and hand back the rest. Then `run()` returns."""
        self._stopping.set()

    async def readiness(self) -> str:
        """Return `ready`, or the reason why it would take no job now."""
        if self._stopping.is_set() or self._ended.is_set():
            return "stopping"
        if self._loop is None or not self._ready.is_set():
            return "starting"
        return await self._loop.readiness()

    async def metrics(self) -> list[Metric]:
        return [] if self._loop is None else await metrics_of(self._loop, self.wallet.address)

    def _add(self, model: ServedModel) -> None:
        if any(served.name == model.name for served in self._models):
            raise InvalidInput(f"The model {model.name!r} is served twice.")
        self._models.append(model)

    async def _start(self, resources: AsyncExitStack) -> WorkerLoop:
        deployment, models = self.deployment, self._models or [embedder_model()]
        state = StateFolder(self.folder, deployment.chain_id, deployment.contracts.job_registry)
        resources.callback(state.close)
        for model in models:
            await model.backend.open()
            resources.push_async_callback(model.backend.close)
        node = NodeClient(deployment.node_url, self.wallet, role="provider")
        await resources.enter_async_context(node)
        rpc = await resources.enter_async_context(Rpc.of(deployment))
        registry = RegistryReader(rpc, deployment, self._confirmations)
        resources.push_async_callback(registry.close)
        listings = await self._register(node, registry, state, models)
        runner = JobRunner(node, registry, state.jobs, listings[0].provider_id, self._box_key)
        return WorkerLoop(node, registry, state.jobs, runner, listings)

    async def _register(
        self,
        node: NodeClient,
        registry: RegistryReader,
        state: StateFolder,
        models: list[ServedModel],
    ) -> list[Listing]:
        """Register, retrying for ever on error responses, and briefly on an unreachable node."""
        give_up_at = time.monotonic() + STARTUP_TIMEOUT
        delays, logged = Backoff(longest=2).delays(), None
        while True:
            try:
                return await register(
                    node, registry, state, models, bytes(self._box_key.public_key)
                )
            except PieceworkError as error:
                transient = is_transient(error) or is_transient_on_chain(error)
                if isinstance(error, NodeError):
                    give_up_at = math.inf
                elif not transient or time.monotonic() > give_up_at:
                    raise
                if str(error) != logged:
                    limit = "" if give_up_at == math.inf else f" up to {STARTUP_TIMEOUT} s"
                    log.warning("Waiting%s: %s", limit, logged := str(error))
            await asyncio.sleep(next(delays))


def _default_folder(deployment: Deployment, wallet: Wallet) -> Path:
    """Return the state folder. The dev provider shares `piecework dev`'s, so that only one runs."""
    with suppress(DeploymentError):
        dev = Deployment.load(default_dev_dir() / FILE_NAME)
        is_dev = (dev.chain_id, dev.contracts) == (deployment.chain_id, deployment.contracts)
        provider = dev.accounts.get("provider")
        if is_dev and provider is not None and provider.address == wallet.address:
            return default_dev_dir() / "worker"
    name = f"{deployment.chain_id}-{deployment.contracts.job_registry}-{wallet.address}"
    return default_dev_dir().parent / "workers" / name
