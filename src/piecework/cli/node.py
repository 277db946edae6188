"""`piecework node`."""

import asyncio
import logging
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from piecework.cli.options import MetricsHost, MetricsPort, RpcUrl

log = logging.getLogger(__name__)


async def node(
    *,
    folder: Annotated[Path, Parameter(name="--dir")],
    port: int = 8402,
    host: str = "127.0.0.1",
    rpc_url: RpcUrl = None,
    database: str | None = None,
    blobs: str | None = None,
    no_escrow: bool = False,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
) -> None:
    """Run a node: the API, the indexer and the relayer.

    Parameters
    ----------
    folder
        Keep state in DIR/node. A deployment.json in DIR is used unless PIECEWORK_DEPLOYMENT names
        another.
    port
        The port to serve on.
    host
        The address to serve on. The node speaks plain HTTP.
    database
        The database, as sqlite:///PATH or postgresql://USER@HOST/NAME. The default is in DIR/node.
        Give a URL that has a password in PIECEWORK_DATABASE, where other users cannot see it.
    blobs
        Where uploads and sealed payloads over 32 KiB go: a folder, or s3://BUCKET/PREFIX with the
        AWS_* variables. The default is in DIR/node.
    no_escrow
        Hold no key for open orders, which any provider may claim, so that this node can read no
        task. It has no bearing on money.
    """
    from piecework.chain.deployment import find_deployment
    from piecework.chain.settings import ChainSettings
    from piecework.keys.keystore import find_relayer_wallets
    from piecework.node.app import open_node
    from piecework.node.db.database import require_state_moved
    from piecework.node.settings import NodeSettings
    from piecework.runtime.http.server import listen, url_of
    from piecework.runtime.logs import log_to_stderr
    from piecework.runtime.monitoring import monitored
    from piecework.runtime.signals import drain_on_signal

    escrow = False if no_escrow else None
    settings = NodeSettings.from_environment(database=database, blobs=blobs, escrow=escrow)
    chain_settings = ChainSettings.from_environment()
    deployment = find_deployment(state_dir=folder, rpc_url=rpc_url)
    wallets = find_relayer_wallets(deployment)
    payers = " and ".join(wallet.address for wallet in wallets)
    pay = "pays" if len(wallets) == 1 else "pay"

    log_to_stderr()
    await require_state_moved(settings.database, folder / "node")
    stop = asyncio.Event()
    drain_on_signal(stop.set)
    with listen(host, port) as listener:
        ready = f"The node is at {url_of(listener)}, and {payers} {pay} for its gas."
        async with (
            open_node(deployment, wallets, folder / "node", settings, chain_settings) as opened,
            monitored(opened.metrics, metrics_port, metrics_host),
        ):
            await opened.serve(listener, stop, on_serving=lambda: log.info(ready))
