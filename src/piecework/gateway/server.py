"""Putting a gateway together, and serving it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from piecework.chain.deployment import Deployment, default_dev_dir
from piecework.client.asynchronous import AsyncClient
from piecework.client.settings import ClientOptions, settings_of
from piecework.gateway.access import find_token
from piecework.gateway.app import App
from piecework.gateway.calls import Calls
from piecework.gateway.errand import Purse
from piecework.gateway.records import Records
from piecework.nodeapi import waiting_for_index
from piecework.runtime.http.server import HttpServer

log = logging.getLogger(__name__)

# The client's own total runs for as long as it lives. The gateway's period takes its place.
_NO_TOTAL = "1" + "0" * 40


@dataclass(frozen=True)
class Gateway:
    purse: Purse
    calls: Calls
    app: App
    token: str = field(repr=False)
    token_file: Path | None

    async def serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        server = HttpServer(self.app)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([listener]))
            await stop.wait()
            self.calls.stop()
            server.should_exit = True


@asynccontextmanager
async def open_gateway(
    deployment: Deployment, folder: Path | None, options: ClientOptions
) -> AsyncIterator[Gateway]:
    """`max_total_cost` is the limit for each period."""
    settings = settings_of(deployment, options)
    wallet, chain_id = settings.wallet, deployment.chain_id
    registry = deployment.contracts.job_registry
    if folder is None:
        folder = default_dev_dir().parent / "gateways" / f"{chain_id}-{registry}-{wallet.address}"

    own = options.copy()
    own.update({"key": wallet, "max_total_cost": _NO_TOTAL})
    with Records.open(folder, chain_id, registry, wallet.address) as records:
        token, token_file = find_token(folder)
        async with AsyncClient(deployment, **own) as client:
            with waiting_for_index(log.warning):
                chain = await client.connect()
            purse = Purse(client, records, settings.budget_on(chain).left, chain.decimals)
            calls = Calls(purse)
            app = App(client, calls, token, wallet.secret)
            try:
                yield Gateway(purse, calls, app, token, token_file)
            finally:
                await calls.close()
