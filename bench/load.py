"""500 clients at once, each with a new wallet, against a node with default limits.

Every client starts at the same moment, and orders its jobs one after another. A job counts as
acknowledged once the node has answered its order. Afterwards the chain's own logs must show that
each such job was posted once and settled once, and the result at the location that they name must
open with its owner's key and answer its prompt. Anything else is a lost job, and the exit status
is 1. The chain, the node and the worker have a process each, and the clients share this one.
"""

import argparse
import asyncio
import itertools
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from _stack import MODEL, RATES, new_chain
from block_latency import funded_wallets

from piecework import AsyncClient
from piecework.chain.abi.events import Event
from piecework.chain.deployment import Deployment, find_deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.transactions import nonce_of
from piecework.keys.wallet import Wallet
from piecework.nodeapi import NodeClient
from piecework.nodeapi import client as link_module
from piecework.protocol.container import result_key_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import to_hex
from piecework.protocol.payloads import open_result
from piecework.runtime.http import connections
from piecework.worker import Request, Worker

SLOTS = 512
JOB_SECS = 600


@dataclass
class Tally:
    acknowledged: dict[str, tuple[Wallet, str]] = field(default_factory=dict)
    to_acknowledge: list[float] = field(default_factory=list)
    to_result: list[float] = field(default_factory=list)
    refusals: Counter[str] = field(default_factory=Counter)
    errors: Counter[str] = field(default_factory=Counter)
    peak_memory: int = 0
    peak_files: int = 0


def count_refusals(tally: Tally) -> None:
    """The SDK waits refusals out, so they are counted where it reads them."""
    error_of = link_module.error_of

    def counting(status: int, body: Any, **how: Any) -> PieceworkError:
        error = error_of(status, body, **how)
        tally.refusals[f"{status} {getattr(error, 'code', None) or type(error).__name__}"] += 1
        return error

    link_module.error_of = counting


async def order_jobs(client: AsyncClient, wallet: Wallet, jobs: int, tally: Tally) -> None:
    for number in range(jobs):
        prompt, started = f"Job {number} of {wallet.address}", time.perf_counter()
        try:
            async with asyncio.timeout(JOB_SECS):
                job = await client.submit(
                    MODEL, {"messages": [{"role": "user", "content": prompt}]}
                )
                tally.acknowledged[job.job_id] = (wallet, prompt)
                tally.to_acknowledge.append(time.perf_counter() - started)
                await client.result(job.job_id)
            tally.to_result.append(time.perf_counter() - started)
        except (PieceworkError, TimeoutError) as error:
            tally.errors[type(error).__name__] += 1


async def watch(node: psutil.Process, tally: Tally) -> None:
    for tick in itertools.count(1):
        if tick % 100 == 0:
            done = f"{len(tally.acknowledged):,} acknowledged, {len(tally.to_result):,} results"
            print(done, file=sys.stderr, flush=True)
        tally.peak_memory = max(tally.peak_memory, node.memory_info().rss)
        tally.peak_files = max(tally.peak_files, node.num_fds())
        await asyncio.sleep(0.1)


async def lost_jobs(rpc: Rpc, deployment: Deployment, tally: Tally) -> dict[str, str]:
    """By job, what is wrong with it. Only the results' bytes come from the node."""
    contracts = Contracts(rpc, deployment)
    search = {"fromBlock": "0x0", "address": deployment.contracts.job_registry}
    history: dict[str, list[Event]] = defaultdict(list)
    for raw in await rpc.call("eth_getLogs", search):
        if (event := contracts.decode(raw)) and event.name in ("Posted", "Settled", "Ended"):
            history[to_hex(event.args["jobId"])].append(event)

    async def fault_of(job_id: str, wallet: Wallet, prompt: str) -> str | None:
        if (steps := [event.name for event in history[job_id]]) != ["Posted", "Settled"]:
            return f"its history is {steps}"
        try:
            stored = await link.download(history[job_id][-1].args["resultCid"].decode())
            opened = open_result(stored, job_id, result_key_of(wallet))
        except PieceworkError as error:
            return str(error)
        return None if prompt in str(opened) else "its result is not its own"

    async with NodeClient(deployment.node_url, Wallet(deployment.accounts["client"].key)) as link:
        faults = await asyncio.gather(*(fault_of(k, *v) for k, v in tally.acknowledged.items()))
    lost = {job_id: why for job_id, why in zip(tally.acknowledged, faults, strict=True) if why}
    return lost | dict.fromkeys(history.keys() - tally.acknowledged.keys(), "never acknowledged")


def spread(seconds: list[float]) -> str:
    if len(seconds) < 2:
        return "too few"
    median, p95 = statistics.median(seconds), statistics.quantiles(seconds, n=20)[-1]
    return f"median {median:.2f} s, 95th percentile {p95:.2f} s, slowest {max(seconds):.2f} s"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--clients", type=int, default=500)
    parser.add_argument("--jobs", type=int, default=2, help="for each client")
    parser.add_argument("--block-time", type=int, default=2, help="0 mines at once")
    parser.add_argument("--max-connections", help="to see the node past its limits")
    options, tally = parser.parse_args(), Tally()
    connections.connections_that_fit(4 * options.clients)
    count_refusals(tally)

    async with new_chain() as parts, AsyncExitStack() as opened:
        deployment = parts.deployment
        rpc = await opened.enter_async_context(Rpc(deployment.rpc_url))
        wallets = await funded_wallets(rpc, deployment, options.clients)
        limit = options.max_connections
        await parts.start_node({"PIECEWORK_MAX_CONNECTIONS": limit} if limit else None)
        await parts.start("worker", sys.executable, __file__, "echo", parts.folder, ready="Serving")
        if options.block_time:
            await rpc.call("evm_setIntervalMining", options.block_time)
        clients = [
            await opened.enter_async_context(AsyncClient(deployment, key=wallet))
            for wallet in wallets
        ]
        node = parts.process("node")
        idle_memory, watching = node.memory_info().rss, asyncio.create_task(watch(node, tally))
        before, started = parts.cpu_seconds(), time.perf_counter()
        runs = zip(clients, wallets, strict=True)
        await asyncio.gather(*(order_jobs(*each, options.jobs, tally) for each in runs))
        took, after = time.perf_counter() - started, parts.cpu_seconds()
        watching.cancel()
        with suppress(asyncio.CancelledError):
            await watching
        lost = await lost_jobs(rpc, deployment, tally)
        sent = await nonce_of(rpc, deployment.accounts["relayer"].address)

    ordered = options.clients * options.jobs
    print(f"{ordered:,} jobs from {options.clients} clients in {took:.1f} s")
    print(f"acknowledged  {len(tally.acknowledged):,}: {spread(tally.to_acknowledge)}")
    print(f"results       {len(tally.to_result):,}: {spread(tally.to_result)}")
    print(f"transactions  {sent:,}, of {3 * len(tally.to_result) / sent:.1f} lines each")
    print(f"refusals      {dict(tally.refusals) or 'none'}")
    print(f"errors        {dict(tally.errors) or 'none'}")
    memory = f"{idle_memory / 2**20:.0f} MiB idle, {tally.peak_memory / 2**20:.0f} MiB at most"
    print(f"node          {memory}, {tally.peak_files:,} open files at most")
    print("CPU seconds   " + ", ".join(f"{p} {after[p] - before[p]:.1f}" for p in after))
    print(f"lost          {len(lost)}")
    for job_id, why in list(lost.items())[:10]:
        print(f"  {job_id}: {why}")
    sys.exit(1 if lost or tally.errors else 0)


def echo(folder: Path) -> None:
    worker = Worker(find_deployment(folder), folder=folder / "worker")

    @worker.serve(MODEL, **RATES, slots=SLOTS)
    async def repeat(request: Request) -> str:
        return str(request.input)

    worker.main()


if __name__ == "__main__":
    if sys.argv[1:2] == ["echo"]:
        echo(Path(sys.argv[2]))
    else:
        asyncio.run(main())
