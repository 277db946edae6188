"""Prometheus metrics, read from a part's own state at the moment of a scrape."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from piecework.chain.logs.follower import Follower, FollowerStatus
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.sender import Sender
from piecework.chain.tx.transactions import native_balance
from piecework.protocol.errors import PieceworkError

log = logging.getLogger(__name__)

T = TypeVar("T")

# One number, or one for each label or tuple of labels. None is a value that is not known now.
Values = float | None | Mapping[Any, float | None]

# Prometheus gives up on a scrape after 10 s, and an outage is when the other figures matter most.
_PATIENCE = 3


def gauge(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(GaugeMetricFamily(f"piecework_{name}", meaning, labels=labels), values)


def counter(name: str, meaning: str, values: Values, *labels: str) -> Metric:
    return _filled(CounterMetricFamily(f"piecework_{name}", meaning, labels=labels), values)


async def if_known(reading: Awaitable[T]) -> T | None:
    """A figure that cannot be read is left out, since an old one would hide the fault."""
    try:
        return await asyncio.wait_for(reading, _PATIENCE)
    except (PieceworkError, TimeoutError) as error:
        log.debug("A metric is left out: %r", error)
        return None


def of_following(status: FollowerStatus) -> Iterator[Metric]:
    lag = None if status.head_block is None else status.lag
    yield gauge("head_block", "The chain's newest block that was seen.", status.head_block)
    yield gauge("indexed_block", "The last block whose logs are applied.", status.cursor)
    yield gauge("lag_blocks", "Blocks that are seen and not applied.", lag)


def of_repairs(follower: Follower) -> Iterator[Metric]:
    yield counter("reorgs", "Rollbacks for a reorg.", follower.reorgs)
    yield counter("log_repairs", "Rollbacks for logs that were left out.", follower.repairs)
    yield gauge("audited_block", "The last block whose logs are checked.", follower.audited_block)


def of_endpoints(rpc: Rpc) -> Iterator[Metric]:
    """By their numbers, since a URL may hold an API key."""
    requests = {each.number: each.requests for each in rpc.endpoints}
    failures = {each.number: each.failures for each in rpc.endpoints}
    well = {each.number: each.trouble is None for each in rpc.endpoints}
    yield counter("rpc_requests", "Requests to an RPC endpoint.", requests, "endpoint")
    yield counter("rpc_failures", "Those that it did not answer.", failures, "endpoint")
    yield gauge("rpc_well", "1 while it answers and is level with the others.", well, "endpoint")
    yield gauge("rpc_endpoint", "The number of the one in use.", rpc.current.number)


def of_sending(senders: Sequence[Sender]) -> Iterator[Metric]:
    def by_key(value_of: Callable[[Sender], float]) -> dict[str, float]:
        return {sender.address: value_of(sender) for sender in senders}

    yield counter("transactions", "Mined.", by_key(lambda s: s.spent.transactions), "key")
    yield counter("reverts", "Mined and reverted.", by_key(lambda s: s.spent.reverted), "key")
    yield counter("gas_used", "By what was mined.", by_key(lambda s: s.spent.gas), "key")
    yield counter("coin_spent_wei", "Paid for that gas.", by_key(lambda s: s.spent.wei), "key")
    yield gauge("unmined", "Signed and waiting for a block.", by_key(lambda s: s.unmined), "key")
    held = by_key(lambda s: bool(s.paused or s.held_back))
    yield gauge("held_up", "1 while funds, a fee cap or the endpoint hold them.", held, "key")


async def coin_balances(rpc: Rpc, addresses: Sequence[str]) -> Metric:
    balances = await asyncio.gather(*(if_known(native_balance(rpc, each)) for each in addresses))
    by_address = dict(zip(addresses, balances, strict=True))
    return gauge("coin_balance_wei", "The native coin of a key that pays gas.", by_address, "key")


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    samples: Iterable[tuple[Any, float | None]]
    samples = values.items() if isinstance(values, Mapping) else [((), values)]
    for key, value in samples:
        if value is not None:
            family.add_metric(list(map(str, key if isinstance(key, tuple) else (key,))), value)
    return family
