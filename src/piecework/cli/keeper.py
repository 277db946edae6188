"""`piecework keeper`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from piecework.cli.options import MetricsHost, MetricsPort, RpcUrl, parsing_option
from piecework.protocol.ids import parse_address
from piecework.protocol.money import NATIVE_DECIMALS, parse_amount


async def keeper(
    *,
    folder: Annotated[Path, Parameter(name="--dir")],
    rpc_url: RpcUrl = None,
    coin_price: Annotated[str | None, Parameter(env_var="PIECEWORK_COIN_PRICE")] = None,
    coin_price_feed: str | None = None,
    feed_max_age: str = "25h",
    owner: list[str] | None = None,
    unpaid_limit: str | None = None,
    loss_limit: str | None = None,
    allow_host: list[str] | None = None,
    poll_interval: float | None = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
) -> None:
    """Run automations for their rewards, evict expired ones and reclaim overdue compute jobs.

    Parameters
    ----------
    folder
        Keep state in DIR/keeper. A deployment.json in DIR is used unless PIECEWORK_DEPLOYMENT
        names another.
    coin_price
        The price of the native currency (1 ETH) in payment tokens, such as 3000. It is not
        needed with a feed, with --owner, or on the development chain.
    coin_price_feed
        The address of a Chainlink feed of that price, such as ETH / USD for a token worth a
        dollar. While it is unusable, --coin-price stands in, or else no run pays.
    feed_max_age
        How old the feed's answer may be. Give a little more than its heartbeat.
    owner
        Run only this address's automations, at cost, whatever their reward. Repeat it for several.
    unpaid_limit
        Native currency a day for work that does not pay for its gas, which with --owner is all
        work. The default is 0.01, or 0.1 with --owner, or 100 on the development chain.
    loss_limit
        Native currency a day that runs may lose before the keeper takes fewer risks. At ten times
        that, it takes none. It has the same defaults as --unpaid-limit.
    allow_host
        A host, or host:port, that outside values may be fetched from. Repeat it for several.
    poll_interval
        Seconds between polls for a new block. The default is 1, or 0.25 on the development chain.
    """
    from piecework.chain.deployment import find_deployment
    from piecework.chain.registries.contracts import Contracts
    from piecework.chain.rpc.client import Rpc
    from piecework.conditions.language.literals import parse_seconds
    from piecework.keeper import Keeper, KeeperSettings
    from piecework.keys.keystore import find_wallet
    from piecework.runtime.logs import log_to_stderr
    from piecework.runtime.monitoring import monitored
    from piecework.runtime.signals import drain_on_signal

    deployment = find_deployment(state_dir=folder, rpc_url=rpc_url)
    wallet = find_wallet(deployment, "keeper")
    price = None
    if coin_price is not None:
        async with Rpc.of(deployment) as rpc:
            decimals = await Contracts(rpc, deployment).usdc.read("decimals")
        price = _amount("coin_price", coin_price, decimals)
    with parsing_option("owner"):
        owners = [parse_address(each.strip()) for each in owner or ()]
    with parsing_option("coin_price_feed"):
        feed = None if coin_price_feed is None else parse_address(coin_price_feed.strip())
    with parsing_option("feed_max_age"):
        max_age = parse_seconds(feed_max_age)
    settings = KeeperSettings(
        coin_price=price,
        coin_price_feed=feed,
        feed_max_age=max_age,
        owners=owners,
        unpaid_limit=_amount("unpaid_limit", unpaid_limit, NATIVE_DECIMALS),
        loss_limit=_amount("loss_limit", loss_limit, NATIVE_DECIMALS),
        hosts=allow_host or (),
        poll_interval=poll_interval,
    )
    log_to_stderr()
    part = Keeper(deployment, wallet, folder / "keeper", settings)
    drain_on_signal(part.stop)
    async with monitored(part, metrics_port, metrics_host):
        await part.run()


def _amount(option: str, text: str | None, decimals: int) -> int | None:
    with parsing_option(option):
        return None if text is None else parse_amount(text.strip(), decimals)
