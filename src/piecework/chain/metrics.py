"""The metrics of RPC endpoints, log followers and transaction senders."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import Metric

from piecework.chain.logs.follower import Follower, FollowerStatus
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.sender import Sender
from piecework.chain.tx.transactions import native_balance
from piecework.runtime.metrics import counter, gauge, if_known


def sync_metrics(status: FollowerStatus) -> Iterator[Metric]:
    lag = None if status.head_block is None else status.lag
    yield gauge("head_block", "The newest block seen on the chain.", status.head_block)
    yield gauge("indexed_block", "The last block whose logs are indexed.", status.cursor)
    yield gauge("lag_blocks", "Blocks seen but not yet indexed.", lag)


def rollback_metrics(follower: Follower) -> Iterator[Metric]:
    yield counter("reorgs", "Index rollbacks caused by a reorg.", follower.reorgs)
    yield counter("log_repairs", "Index rollbacks caused by missing logs.", follower.repairs)
    yield gauge("audited_block", "The last block whose logs are verified.", follower.verified_block)


def endpoint_metrics(rpc: Rpc) -> Iterator[Metric]:
    """Yield each endpoint's metrics, labelled by its number, since a URL may hold an API key."""
    requests = {each.number: each.requests for each in rpc.endpoints}
    failures = {each.number: each.failures for each in rpc.endpoints}
    well = {each.number: each.trouble is None for each in rpc.endpoints}
    yield counter("rpc_requests", "Requests to an RPC endpoint.", requests, "endpoint")
    yield counter("rpc_failures", "RPC requests that got no response.", failures, "endpoint")
    yield gauge("rpc_well", "1 while an RPC endpoint responds and is in sync.", well, "endpoint")
    yield gauge("rpc_endpoint", "The number of the RPC endpoint in use.", rpc.current.number)


def sender_metrics(senders: Sequence[Sender]) -> Iterator[Metric]:
    def by_key(value_of: Callable[[Sender], float]) -> dict[str, float]:
        return {sender.address: value_of(sender) for sender in senders}

    mined, reverted = by_key(lambda s: s.spent.transactions), by_key(lambda s: s.spent.reverted)
    gas, wei = by_key(lambda s: s.spent.gas), by_key(lambda s: s.spent.wei)
    unmined, held = by_key(lambda s: s.unmined), by_key(lambda s: bool(s.paused or s.held_back))
    yield counter("transactions", "Mined transactions.", mined, "key")
    yield counter("reverts", "Mined transactions that reverted.", reverted, "key")
    yield counter("gas_used", "Gas used by mined transactions.", gas, "key")
    yield counter("coin_spent_wei", "Wei paid for mined transactions.", wei, "key")
    yield gauge("unmined", "Signed transactions that are not mined yet.", unmined, "key")
    yield gauge("held_up", "1 while funds, a fee cap or the endpoint block sending.", held, "key")


async def balance_metric(rpc: Rpc, addresses: Sequence[str]) -> Metric:
    balances = await asyncio.gather(*(if_known(native_balance(rpc, each)) for each in addresses))
    by_address = dict(zip(addresses, balances, strict=True))
    return gauge("coin_balance_wei", "Native balance of a key that pays gas.", by_address, "key")
