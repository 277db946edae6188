"""The demo's question, embedded over a channel that is opened and closed for it."""

import time
from collections.abc import Callable
from typing import NamedTuple

from piecework.chain.deployment import Deployment
from piecework.chain.rpc.client import Rpc
from piecework.client.asynchronous import AsyncClient
from piecework.client.channels.closing import ChannelStatus
from piecework.client.errors import CallError
from piecework.client.results import CallResult, Embeddings, result_of
from piecework.protocol.errors import PieceworkError
from piecework.runtime.tasks import clean_up
from piecework.worker import EMBEDDER_NAME


class TimedCall(NamedTuple):
    result: CallResult
    seconds: float


class ChannelReceipt(NamedTuple):
    channel: ChannelStatus
    first: TimedCall
    """It opened the channel, and carries the gas fee."""
    second: TimedCall
    transactions: dict[str, int]
    """The gas of each one that touched the channel, by its hash."""


async def embed_question(
    client: AsyncClient, deployment: Deployment, question: str, report: Callable[[str], None]
) -> tuple[list[float], ChannelReceipt]:
    """Return the question's vector. It is asked twice, to show a call on an open channel too."""
    channels = client.channels

    async def ask() -> TimedCall:
        started = time.perf_counter()
        result = await channels.call(EMBEDDER_NAME, {"input": [question]})
        return TimedCall(result, time.perf_counter() - started)

    async def close_all_but(kept: set[str]) -> None:
        for opened in {channel.id for channel in await channels.list()} - kept:
            await channels.close_channels(opened)

    async with Rpc(deployment.rpc_url) as rpc:
        first_block = hex(int(await rpc.call("eth_blockNumber"), 16) + 1)
        earlier = {channel.id for channel in await channels.list()}
        try:
            first, second = await ask(), await ask()
        except BaseException:
            try:
                await clean_up(close_all_but(earlier))
            except PieceworkError as error:
                report(f"{error} `piecework channel close --all` returns any deposit.")
            raise
        call = first.result
        (channel,) = await channels.close_channels(call.receipt.channel_id)
        transactions = await _gas_used(rpc, deployment, channel.id, first_block)
    embedded = result_of(call, call.body, None)
    if not isinstance(embedded, Embeddings) or len(embedded.vectors) != 1:
        raise CallError(call.provider_id, "The provider did not give a vector for the question.")
    return embedded.vectors[0], ChannelReceipt(channel, first, second, transactions)


async def _gas_used(
    rpc: Rpc, deployment: Deployment, channel_id: str, first_block: str
) -> dict[str, int]:
    assert deployment.contracts.channels is not None
    escrow = deployment.contracts.channels.escrow
    wanted = {"address": escrow, "topics": [None, channel_id], "fromBlock": first_block}
    hashes = dict.fromkeys(log["transactionHash"] for log in await rpc.call("eth_getLogs", wanted))
    return {
        tx_hash: int((await rpc.call("eth_getTransactionReceipt", tx_hash))["gasUsed"], 16)
        for tx_hash in hashes
    }
