"""`Worker`: the public interface, and the wiring of its parts."""

import asyncio
import logging
import math
import signal
import socket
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
from piecework.keys.wallet import Wallet
from piecework.nodeapi import NodeClient, NodeError, is_transient
from piecework.protocol.container import box_key_of
from piecework.protocol.errors import InvalidInput, PieceworkError, first_error
from piecework.protocol.wire.channels import ChannelOffer
from piecework.runtime.garbage import collect_garbage_rarely
from piecework.runtime.http.server import url_of
from piecework.runtime.logs import chosen_level, stderr_handler
from piecework.runtime.monitoring import LOOPBACK, monitored
from piecework.runtime.retry import Backoff
from piecework.runtime.signals import drain_on_signal
from piecework.runtime.tasks import wait_or_cancel
from piecework.worker.backends.function import FunctionBackend, Handler
from piecework.worker.channel_service import ChannelSetup
from piecework.worker.channels.listener import bind, url_to_publish
from piecework.worker.jobs.runner import JobRunner
from piecework.worker.listing import Listing
from piecework.worker.loop import WorkerLoop
from piecework.worker.metrics import metrics_of
from piecework.worker.models import DEFAULT_SLOTS, DEFAULT_TIMEOUT, ServedModel, embedder_model
from piecework.worker.opening import Openings, open_backends
from piecework.worker.registration import ProviderIdentity, has_channels, register
from piecework.worker.repricing import ConfigWatcher, Prices, Repricer
from piecework.worker.settings import WorkerSettings
from piecework.worker.state import CHANNELS_FILE, StateFolder

log = logging.getLogger("piecework.worker")

H = TypeVar("H", bound=Handler)

# A node that was started at the same moment gets this long to respond.
STARTUP_TIMEOUT = 10


class Worker:
    """Serves `models` and the functions given to `serve`, or else the built-in embedder.

    Whatever is left out is found as `piecework worker` finds it. A worker runs once.
    With `listen`, as HOST:PORT, clients reach it there or at `public_url`, not through the node.
    """

    def __init__(
        self,
        deployment: Deployment | Path | str | None = None,
        wallet: Wallet | None = None,
        folder: Path | str | None = None,
        models: Iterable[ServedModel] = (),
        *,
        box_key: PrivateKey | None = None,
        listen: str | None = None,
        public_url: str | None = None,
        payout_address: str | None = None,
    ) -> None:
        self._settings = WorkerSettings.from_environment(payout_address=payout_address)
        self._listen, self._public_url = listen, public_url
        self.url: str | None = None
        """Where it listens, once it has started."""
        self.deployment = deployment = find_deployment(deployment)
        self.wallet = wallet or find_wallet(deployment, "provider")
        self.folder = Path(folder) if folder else default_folder(deployment, self.wallet)
        box_key = box_key or self._settings.parse_box_key()
        self._box_key = box_key or box_key_of(self.wallet)
        self._chain_settings = ChainSettings.from_environment()
        self._models: list[ServedModel] = []
        self._drain_secs = self._settings.worker_drain_secs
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

        It returns text, a dict or a `Reply`, or raises `Refusal`. Of those, only a `Reply` bills
        output. A generator streams text or deltas, and bills one output unit for each.
        """

        def decorate(handler: H) -> H:
            backend = FunctionBackend(handler)
            self._add(ServedModel(model, backend, rate_in, rate_out, slots, timeout))
            return handler

        return decorate

    def main(
        self,
        *,
        metrics_port: int | None = None,
        metrics_host: str = LOOPBACK,
        config: ConfigWatcher | None = None,
    ) -> None:
        """Run until Ctrl-C, SIGTERM or SIGHUP, logging to stderr. A second Ctrl-C cuts it short.

        With `config`, the prices follow its file, and SIGHUP reads that at once.
        """
        if not log.hasHandlers():
            # Not the worker's logger alone: its RPC client logs too.
            ours = logging.getLogger("piecework")
            ours.addHandler(stderr_handler())
            ours.setLevel(chosen_level())

        async def follow(config: ConfigWatcher) -> None:
            await self._ready.wait()
            await config.run(self.set_prices)

        async def run_until_signal() -> None:
            drain_on_signal(self.stop)
            async with AsyncExitStack() as running:
                if config is not None:
                    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, config.reload.set)
                    running.callback(asyncio.create_task(follow(config)).cancel)
                await running.enter_async_context(monitored(self, metrics_port, metrics_host))
                await self.run()

        collect_garbage_rarely()
        asyncio.run(run_until_signal())

    async def run(self) -> None:
        """Serve until `stop()`. Cancelling it is like a crash: the next start resumes its jobs."""
        try:
            async with AsyncExitStack() as resources:
                starting = asyncio.create_task(self._start(resources))
                await wait_or_cancel(starting, when=self._stopping)
                if not starting.cancelled():
                    self._loop = starting.result()
                    await self._loop.work(self._ready, self._stopping, lambda: self._drain_secs)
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

    def set_prices(self, prices: Prices) -> None:
        """Change the rates of a worker that is ready, as in `{"chat": ("0.1", "0.4")}`."""
        if self._loop is None:
            raise PieceworkError("The worker has not started. Await `ready()` first.")
        self._loop.set_prices(prices)

    def stop(self, drain_secs: float | None = None) -> None:
        """Take no more work, finish what is running, and claim. Then `run()` returns.

        Work is given up after `drain_secs`, which is PIECEWORK_WORKER_DRAIN_SECS by default.
        """
        if drain_secs is not None and not self._stopping.is_set():
            self._drain_secs = drain_secs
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
        listener = resources.enter_context(bind(self._listen)) if self._listen else None
        self.url = url_of(listener) if listener else None
        url = url_to_publish(listener, self._public_url, is_development=deployment.is_development)
        offer = ChannelOffer(url=url, withdraw_delay=self._settings.withdraw_delay)
        openings = await open_backends(models, resources)
        # With channels that may owe it money, it goes on, to claim before it stops.
        if not (self.folder / CHANNELS_FILE).exists():
            for failed in filter(asyncio.Task.done, openings.values()):
                failed.result()
        node = NodeClient(deployment.node_url, self.wallet, role="provider")
        await resources.enter_async_context(node)
        rpc = await resources.enter_async_context(Rpc.of(deployment))
        registry = RegistryReader(rpc, deployment, self._chain_settings.confirmations)
        resources.push_async_callback(registry.close)
        box_key = bytes(self._box_key.public_key)
        identity = ProviderIdentity(box_key, offer, self._settings.payout_address)
        listings = await self._register(node, registry, state, models, identity, openings)
        runner = JobRunner(node, registry, state.jobs, listings[0].provider_id, self._box_key)
        channels = self._channel_setup(node, registry, listener, offer)
        repricer = Repricer(node, registry, identity, listings)
        loop = WorkerLoop(
            node, registry, state.jobs, runner, listings, channels, repricer, openings
        )
        if loop.channels is not None:
            resources.push_async_callback(loop.channels.close)
        return loop

    def _channel_setup(
        self,
        node: NodeClient,
        registry: RegistryReader,
        listener: socket.socket | None,
        offer: ChannelOffer,
    ) -> ChannelSetup | None:
        contracts, is_offered = registry.contracts.channels, has_channels(node, registry)
        if not is_offered:
            lacking = "The node does not relay for" if contracts else "The deployment does not have"
            if listener is not None:
                raise DeploymentError(f"{lacking} the channel contracts, which --listen needs.")
            log.info("%s the channel contracts, so only jobs are served.", lacking)
        elif listener is not None and offer.url is None:
            log.warning(
                "%s is not a public address, so piecework's clients come through the node. Give "
                "--public-url to have them connect directly.",
                self.url,
            )
        settings = (self._settings, self._chain_settings)
        if contracts is None:
            return None
        return ChannelSetup(
            self.folder, contracts, *settings, listener, offer if is_offered else None
        )

    async def _register(
        self,
        node: NodeClient,
        registry: RegistryReader,
        state: StateFolder,
        models: list[ServedModel],
        identity: ProviderIdentity,
        openings: Openings,
    ) -> list[Listing]:
        """Register, retrying for ever on error responses, and briefly on an unreachable node."""
        give_up_at = time.monotonic() + STARTUP_TIMEOUT
        delays, logged = Backoff(longest=2).delays(), None
        while True:
            try:
                return await register(node, registry, state, models, identity, openings)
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


def default_folder(deployment: Deployment, wallet: Wallet) -> Path:
    """Return the state folder. The dev provider shares `piecework dev`'s, so that only one runs."""
    with suppress(DeploymentError):
        dev = Deployment.load(default_dev_dir() / FILE_NAME)
        is_dev = (dev.chain_id, dev.contracts) == (deployment.chain_id, deployment.contracts)
        provider = dev.accounts.get("provider")
        if is_dev and provider is not None and provider.address == wallet.address:
            return default_dev_dir() / "worker"
    name = f"{deployment.chain_id}-{deployment.contracts.job_registry}-{wallet.address}"
    return default_dev_dir().parent / "workers" / name
