"""Wires a gateway together, and serves it."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from piecework.chain.deployment import Deployment
from piecework.client.asynchronous import AsyncClient
from piecework.client.payment import PaymentMethod, resolve_payment
from piecework.client.settings import ClientOptions, resolve_config
from piecework.gateway.access import GatewaySettings, find_token
from piecework.gateway.app import App
from piecework.gateway.calls import Calls
from piecework.gateway.channel_calls import ChannelCalls
from piecework.gateway.channel_records import ChannelRecords
from piecework.gateway.dispatch import RequestDispatcher
from piecework.gateway.escrowed_call import EscrowedCall
from piecework.gateway.records import CallRecords
from piecework.gateway.spending_limit import RollingLimit
from piecework.keys.accounts import default_dev_dir
from piecework.nodeapi import waiting_for_index
from piecework.runtime.http.server import HttpServer

log = logging.getLogger(__name__)

# The client's own total runs for as long as it lives. The gateway's period takes its place.
_NO_TOTAL = "1" + "0" * 40


@dataclass(frozen=True)
class Gateway:
    address: str
    payment: PaymentMethod
    limit: RollingLimit
    calls: Calls
    app: App
    token: str = field(repr=False)
    token_file: Path | None

    async def serve(self, listener: socket.socket, stop: asyncio.Event) -> None:
        server = HttpServer(self.app)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(server.serve([listener]))
            await stop.wait()
            self.app.stop()
            self.calls.stop()
            server.should_exit = True


@asynccontextmanager
async def open_gateway(
    deployment: Deployment,
    folder: Path | None,
    options: ClientOptions,
    payment: PaymentMethod | None = None,
) -> AsyncIterator[Gateway]:
    """Open a gateway. Its `max_total_cost` applies to any 24 hours."""
    settings = resolve_config(deployment, options)
    payment = resolve_payment(payment, prepaid=settings.prepaid)
    wallet, chain_id = settings.wallet, deployment.chain_id
    registry = deployment.contracts.job_registry
    if folder is None:
        folder = default_dev_dir().parent / "gateways" / f"{chain_id}-{registry}-{wallet.address}"

    own = options.copy()
    own.update({"key": wallet, "max_total_cost": _NO_TOTAL})
    with CallRecords.open(folder, chain_id, registry, wallet.address) as records:
        token, token_file = find_token(folder, GatewaySettings.from_environment().gateway_token)
        async with (
            ChannelRecords.open(folder) as channel_records,
            AsyncClient(deployment, **own) as client,
        ):
            with waiting_for_index(log.warning):
                chain = await client.connect()
            amount = settings.limiter_for(chain).left
            limit = RollingLimit(records, channel_records, amount, chain.decimals)
            calls = Calls(records, partial(EscrowedCall, client, limit))
            channel_calls = ChannelCalls(client.channels, limit)
            dispatcher = RequestDispatcher(payment, limit, calls, channel_calls)
            app = App(client, dispatcher, token, wallet.secret)
            try:
                yield Gateway(wallet.address, payment, limit, calls, app, token, token_file)
            finally:
                await calls.close()
