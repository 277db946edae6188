"""What piecework adds to one job on an instant chain, and how long the whole demo takes.

A job is timed from `embed()` to its opened result, through `piecework dev` in another process.
The same run times the model alone, and three bare transactions as the chain's own floor.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Awaitable, Callable

from _stack import PIECEWORK, piecework_dev

from piecework import AsyncClient
from piecework.chain.abi.calls import Call
from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.keys.wallet import Wallet
from piecework.worker import Request, embedder_model

TEXT = "A client pays a provider, through an escrow, to run a model on sealed input."
WARM_UP, RUNS = 5, 100


async def milliseconds(work: Callable[[], Awaitable[object]]) -> list[float]:
    times = []
    for _ in range(WARM_UP + RUNS):
        started = time.perf_counter()
        await work()
        times.append(1000 * (time.perf_counter() - started))
    return times[WARM_UP:]


async def time_the_model() -> list[float]:
    backend = embedder_model().backend
    request = Request(job_id="", owner="", input=[TEXT], units_in=len(TEXT), units_out=0)
    await backend.open()
    try:
        return await milliseconds(lambda: backend.run(request))
    finally:
        await backend.close()


async def time_the_chain(deployment: Deployment) -> list[float]:
    wallet = Wallet(deployment.accounts["keeper"].key)
    async with (
        Rpc(deployment.rpc_url) as rpc,
        Sender.one_shot(rpc, wallet, deployment.chain_id, DEFAULT_POLICY) as sender,
    ):

        async def three_transactions() -> None:
            for _ in range(3):
                await sender.send(Call(wallet.address, b""))

        return await milliseconds(three_transactions)


async def time_the_demo() -> float:
    started, quiet = time.perf_counter(), asyncio.subprocess.DEVNULL
    demo = await asyncio.create_subprocess_exec(PIECEWORK, "demo", stdout=quiet, stderr=quiet)
    if await demo.wait():
        sys.exit("piecework demo failed.")
    return time.perf_counter() - started


async def main() -> None:
    model = await time_the_model()
    async with piecework_dev() as folder:
        deployment = find_deployment(folder)
        async with AsyncClient(deployment, key=deployment.accounts["client"].key) as client:
            job = await milliseconds(lambda: client.embed(TEXT))
        chain = await time_the_chain(deployment)

    added = [whole - statistics.median(model) for whole in job]
    rows = {"the model": model, "three bare transactions": chain, "a job, less the model": added}
    print(f"{'ms, of ' + str(RUNS):<26}{'median':>8}{'95th':>8}")
    for label, times in rows.items():
        p95 = statistics.quantiles(times, n=20)[-1]
        print(f"{label:<26}{statistics.median(times):>8.1f}{p95:>8.1f}")
    ratio = statistics.median(added) / statistics.median(chain)
    print(f"A job takes {ratio:.1f} times as long as three bare transactions.")
    print(f"The demo takes {await time_the_demo():.1f} s from start to exit.")


if __name__ == "__main__":
    asyncio.run(main())
