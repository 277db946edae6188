"""Indexing from empty, against fetching the same logs and discarding them.

Real jobs are posted, claimed and settled in full batches on anvil. The baseline is one
`eth_getLogs` for all of them, parsed by the quickest JSON parser that we have. The index is the
node's own follower and indexer, from an empty database on disk to the last synced commit.
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp
from gas import open_meter
from pydantic_core import from_json
from sqlalchemy import func, select

from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.settings import ChainSettings
from piecework.devnet.chain import dev_chain
from piecework.keys.wallet import Wallet
from piecework.node.app import open_node
from piecework.node.market.tables import jobs
from piecework.node.settings import NodeSettings
from piecework.protocol.jobs import MAX_BATCH_LINES, State

BATCHES = 128
ROUNDS = 15
TARGET = 3


async def make_jobs(deployment: Deployment) -> int:
    async with open_meter(deployment) as meter:
        for _ in range(BATCHES):
            await meter.measure(MAX_BATCH_LINES)
    return 1 + BATCHES * MAX_BATCH_LINES


async def fetch_and_discard(deployment: Deployment) -> tuple[float, int]:
    """The seconds that it took, and how many logs there were."""
    async with aiohttp.ClientSession() as http, Rpc(deployment.rpc_url) as rpc:
        wanted = {
            "fromBlock": hex(deployment.deployed_block),
            "toBlock": await rpc.call("eth_blockNumber"),
            "address": [each.address for each in Contracts(rpc, deployment).registries],
        }
        request = {"jsonrpc": "2.0", "id": 1, "method": "eth_getLogs", "params": [wanted]}
        start = time.perf_counter()
        async with http.post(deployment.rpc_url, json=request) as response:
            logs = len(from_json(await response.read())["result"])
        return time.perf_counter() - start, logs


async def index_from_empty(deployment: Deployment, expected: int) -> float:
    relayer = Wallet(deployment.accounts["relayer"].key)
    with tempfile.TemporaryDirectory() as folder:
        async with open_node(
            deployment, relayer, Path(folder), NodeSettings.from_environment(), ChainSettings()
        ) as node:
            start = time.perf_counter()
            following = asyncio.create_task(node.run())
            await node.sync.catch_up()
            seconds = time.perf_counter() - start
            following.cancel()
            count = select(func.count()).where(jobs.c.state == State.SETTLED)
            if (settled := await node.database.read(lambda db: db.scalar(count))) != expected:
                raise RuntimeError(f"The index has {settled} of {expected} settled jobs.")
    return seconds


async def main() -> None:
    async with dev_chain(None, node_url="http://127.0.0.1:0") as deployment:
        count = await make_jobs(deployment)
        fetches, indexings = [], []
        for _ in range(ROUNDS):
            seconds, logs = await fetch_and_discard(deployment)
            fetches.append(seconds)
            indexings.append(await index_from_empty(deployment, count))

    fetching, indexing = statistics.median(fetches), statistics.median(indexings)
    print(f"{count:,} jobs in {logs:,} logs, the median of {ROUNDS} rounds")
    print(f"Fetch and discard {1000 * fetching:8.0f} ms")
    print(f"Index from empty  {1000 * indexing:8.0f} ms, {count / indexing:,.0f} jobs a second")
    print(f"Ratio             {indexing / fetching:8.2f} (target: at most {TARGET})")


if __name__ == "__main__":
    asyncio.run(main())
