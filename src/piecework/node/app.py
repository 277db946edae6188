"""Opens a node, runs its loops and serves its API. Nothing in the node imports this."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from starlette.types import ASGIApp

from piecework.chain.deployment import Deployment
from piecework.chain.errors import ChainError
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.settings import ChainSettings
from piecework.keys.wallet import Wallet
from piecework.node import readiness
from piecework.node.blobs.opening import open_blobs
from piecework.node.dashboard.site import Site
from piecework.node.dashboard.sources import Sources
from piecework.node.db.database import Database, DatabaseUnavailable, StoreError, sqlite_url
from piecework.node.http.asgi import create_app
from piecework.node.key_escrow.shared_keys import EscrowKeys
from piecework.node.leader import check_can_lead
from piecework.node.settings import NodeSettings
from piecework.node.wiring.leading import lead
from piecework.node.wiring.parts import Parts
from piecework.node.wiring.routes import api_routers
from piecework.protocol.signing import Domains
from piecework.runtime.garbage import collect_garbage_rarely
from piecework.runtime.http.server import HttpServer
from piecework.runtime.state import lock_folder

_MAINTENANCE_SECS = 60
# Some clients exit on a 503 at start-up, so a short sync is done before serving. A long one is
# not, or nobody could ask /readyz how it is going.
_SYNC_BEFORE_SERVING_SECS = 5
# For the last responses to be written, after the drain.
LAST_RESPONSES_SECS = 3


class Node(Parts):
    """One process of a node. `open_node` builds it."""

    def asgi_app(self, dashboard: Sources) -> ASGIApp:
        """Return the HTTP API and the dashboard as one application."""
        site = Site(dashboard)
        return create_app(
            api_routers(self),
            self._sync_before_request if self.bus.shared else None,
            readiness.routes(self.probe, self.codec),
            site.routes,
            site.unrouted,
            self.tunnel.router(),
            self.codec,
            self.limits,
            self.traffic,
        )

    def dashboard(self) -> Sources:
        """Return the dashboard's data sources, which the caller must enter and run."""
        return Sources(
            self.deployment,
            self.decimals,
            self.relayer_addresses,
            self.database,
            self.index,
            self.sync,
            self.clock,
            self.fee_policy,
            lambda: self.outbox.queued,
            self.probe.check,
            self.automation_health,
            self.settings.explorer_url,
            self.leases,
            self.tunnel.presence.channels_of,
        )

    async def run(self) -> None:
        """Run the background loops until cancelled. Only a bug stops them sooner."""
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self.election.run(partial(lead, self), self.sync.own_report_json))
            loops.create_task(self.bus.run())
            loops.create_task(self.sync.run(self.rpc))
            loops.create_task(self._maintain_process())
            loops.create_task(self.tunnel.presence.run())
            loops.create_task(self.store_health.run())

    async def serve(
        self, listener: socket.socket, stop: asyncio.Event, on_serving: Callable[[], None]
    ) -> None:
        """Run and serve HTTP until `stop` is set. The next leader sends what is still queued."""
        settings, dashboard = self.settings, self.dashboard()
        server = HttpServer(self.asgi_app(dashboard), self.limits.connections, websockets=True)
        server.config.timeout_graceful_shutdown = int(settings.drain_secs) + LAST_RESPONSES_SECS
        async with dashboard, asyncio.TaskGroup() as tasks:
            summaries = tasks.create_task(dashboard.run())
            loops = tasks.create_task(self.run())
            with suppress(TimeoutError, ChainError, DatabaseUnavailable):
                await asyncio.wait_for(self.sync.first_sync(), _SYNC_BEFORE_SERVING_SECS)
            http = tasks.create_task(server.serve([listener]))
            on_serving()

            await stop.wait()
            summaries.cancel()
            self.probe.stopping = True
            # A load balancer needs time to see /servingz fail, and sends requests until then.
            await asyncio.sleep(settings.drain_delay_secs)
            self.tunnel.stop()
            server.should_exit = True
            self.wakeups.close()
            # Keep leading meanwhile: there may be no other process to send what callers wait for.
            await asyncio.wait([http], timeout=settings.drain_secs)
            self.outbox.let_go()
            await http
            loops.cancel()

    async def _sync_before_request(self) -> None:
        """Make another process's confirmed writes visible. In an outage the route reports it."""
        if self.election.is_current:
            with suppress(DatabaseUnavailable):
                await self.bus.sync()

    async def _maintain_process(self) -> None:
        while True:
            await asyncio.sleep(_MAINTENANCE_SECS)
            self.signer_rates.forget_full()
            if self.escrow_keys is not None:
                # The current key stays in use until another can be stored.
                with suppress(OSError, DatabaseUnavailable):
                    await self.escrow_keys.renew(int(time.time()))


@asynccontextmanager
async def open_node(
    deployment: Deployment,
    keys: Wallet | Sequence[Wallet],
    folder: Path,
    settings: NodeSettings,
    chain_settings: ChainSettings,
) -> AsyncIterator[Node]:
    """Yield a node with its state loaded from `folder`, and not yet running."""
    wallets = [keys] if isinstance(keys, Wallet) else keys
    collect_garbage_rarely()
    in_use = StoreError(f"Another node is using {folder}. Stop it, or use another --dir.")
    async with AsyncExitStack() as stack:
        stack.enter_context(lock_folder(folder, if_held=in_use))
        rpc = await stack.enter_async_context(Rpc.of(deployment))
        contracts = Contracts(rpc, deployment)
        await contracts.verify()
        name, version, decimals = await asyncio.gather(
            *map(contracts.usdc.read, ("name", "version", "decimals"))
        )
        at = deployment.contracts
        registries = (at.job_registry, at.provider_registry, at.ask_registry)
        domains = Domains(deployment.chain_id, *registries, at.usdc, name, version)

        database = Database(settings.database or sqlite_url(folder / "node.db"))
        stack.callback(database.close)
        await database.open(deployment.chain_id, at.job_registry)
        blobs = await open_blobs(settings, folder, database, decimals)

        node = Node(
            deployment, wallets, settings, chain_settings, rpc, database, blobs, domains, decimals
        )
        stack.push_async_callback(node.bus.aclose)
        stack.push_async_callback(node.automation_health.aclose)
        await check_can_lead(database, wallets, deployment.chain_id)
        if settings.escrow:
            node.escrow_keys = EscrowKeys(
                database,
                node.bus,
                wallets,
                folder / "escrow-keys.json",
                deployment,
                settings.escrow_key_days,
            )
        await node.bus.load(replay=True)
        if node.escrow_keys is not None:
            await node.escrow_keys.renew(int(time.time()))
        yield node
