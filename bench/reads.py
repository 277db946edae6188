"""Reads at 1,000,000 jobs against the same reads at 100,000, and the node's memory.

Two nodes, each in a process of its own, serve seeded histories with the same open and claimed
jobs. Each request goes to one and then to the other, over HTTP, and the medians are compared.
The databases take about 2 GB in the temporary folder, and are in the system's file cache.

With --postgres the histories are served from a PostgreSQL server that this starts, and that takes
some minutes longer. Run that as `PYTHONPATH=. python bench/reads.py --postgres`.
"""

import asyncio
import socket
import sqlite3
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import repeat
from pathlib import Path

import aiohttp
import psutil
from _history import JOBS_IN_A_BLOCK, NEWEST_BLOCK, copy_to, owner, seed
from _stack import Parts, new_chain

from piecework.keys.wallet import Wallet
from piecework.protocol.ids import to_hex
from piecework.protocol.signing import Domains

SIZES = (100_000, 1_000_000)
REQUESTS = 31
CROWD = 32
HEAVY, LIGHT = owner(1), owner(77)
LISTING = "/evm/jobs?"

# Few jobs match, so the provider's slots never fill and each poll searches again.
POLL = f"{LISTING}state=Open&model=2&min_rate_in=0.19&free=100"
TOO_WIDE = f"{LISTING}owner={HEAVY}&min_rate_out=999"
OTHERS = {
    "poll": POLL,
    "provider record": "/evm/providers/1",
    "summary, heaviest owner": f"/evm/jobs/summary?owner={HEAVY}",
    "funding check (balances)": f"/evm/balances/{HEAVY}",
}
PAGES = {
    "no filter": "",
    "state=Open": "state=Open",
    "state=Claimed": "state=Claimed",
    "state=Settled": "state=Settled",
    "state=Cancelled": "state=Cancelled",
    "heaviest owner": f"owner={HEAVY}",
    "light owner, 5 jobs": f"owner={LIGHT}&limit=5",
    "busiest provider": "provider=1",
    "never claimed": "provider=0",
    "designated": "designated=7",
    "rarest model": "model=4",
    "unknown model": "model=99",
    "min_rate_in": "min_rate_in=0.19",
    "min_rate_out": "min_rate_out=0.76",
    "posted_before": f"posted_before={NEWEST_BLOCK - 5_000}",
    "posted_after": f"posted_after={NEWEST_BLOCK - 5_000}",
    "provider and state": "provider=1&state=Claimed",
    "owner, model and state": f"owner={HEAVY}&model=2&state=Cancelled",
    "offset=50000": "offset=50000",
}


@dataclass
class Served:
    size: int
    http: aiohttp.ClientSession
    process: psutil.Process
    job_ids: Sequence[str]
    headers: dict[str, str] = field(default_factory=dict)
    most_memory: int = 0

    async def get(self, path: str) -> float:
        """The seconds that the answer took."""
        start = time.perf_counter()
        async with self.http.get(path, headers=self.headers if path == POLL else {}) as response:
            body = await response.read()
        seconds = time.perf_counter() - start
        if response.status != 200 and not (path == TOO_WIDE and b"search_too_wide" in body):
            raise RuntimeError(f"{path} was answered with {response.status}: {body!r}")
        if b'"jobs":[]' in body and "model=99" not in path:
            raise RuntimeError(f"{path} found no job, which would flatter the figures.")
        self.most_memory = max(self.most_memory, self.process.memory_info().rss)
        return seconds

    async def log_in(self, provider: Wallet, domains: Domains) -> None:
        async with self.http.get("/auth/nonce", params={"address": provider.address}) as response:
            nonce = (await response.json())["nonce"]
        signature = to_hex(provider.sign(domains.session(provider.address, nonce)))
        login = {"address": provider.address, "nonce": nonce, "signature": signature}
        async with self.http.post("/auth/session", json=login | {"role": "provider"}) as response:
            self.headers = {"authorization": f"Bearer {(await response.json())['token']}"}


async def serve(parts: Parts, size: int, now: int, url: str | None) -> Served:
    folder = parts.folder / str(size)
    database = folder / "node" / "node.db"
    print(f"Seeding {size:,} jobs", flush=True)
    await asyncio.to_thread(seed, database, size, now)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    piecework = (sys.executable, Path(__file__).with_name("_unverified.py"))
    command = (*piecework, "node", "--dir", folder, "--port", port)
    if url is not None:
        await copy_to(database, url)
        command += ("--database", url)
    await parts.start(f"node of {size}", *command, ready="The node is at")
    (process,) = (child for child in psutil.Process().children() if str(folder) in child.cmdline())
    http = aiohttp.ClientSession(f"http://127.0.0.1:{port}")
    served = Served(size, http, process, some_job_ids(database))

    deployment, at = parts.deployment, parts.deployment.contracts
    registries = (at.job_registry, at.provider_registry, at.ask_registry)
    domains = Domains(deployment.chain_id, *registries, at.usdc, "USDC", "2")
    await served.log_in(Wallet(deployment.accounts["provider"].key), domains)
    return served


def some_job_ids(database: Path) -> list[str]:
    """From all over the history, so that no read finds the one before in a cache."""
    with closing(sqlite3.connect(database)) as db:
        query = "SELECT job_id FROM jobs INDEXED BY jobs_in_order ORDER BY random() LIMIT ?"
        return [job_id for (job_id,) in db.execute(query, [10 * REQUESTS])]


async def compare(name: str, nodes: Sequence[Served], paths: Iterable[Sequence[str]]) -> float:
    """Each of `paths` has a request for each node."""
    rounds = [
        [await node.get(path) for node, path in zip(nodes, pair, strict=True)] for pair in paths
    ]
    small, large = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"{name:<40}{small:>11.2f}{large:>11.2f}{large / small:>8.2f}", flush=True)
    return large / small


async def crowd(node: Served) -> None:
    """Strangers ask for the dearest listings, many at once, while a provider polls."""
    dearest = (TOO_WIDE, f"{LISTING}limit=1000", f"{LISTING}offset={node.size - 100}")
    strangers = asyncio.gather(*(node.get(path) for path in dearest * CROWD))
    polls = []
    while not strangers.done():
        polls.append(await node.get(POLL))
    await strangers
    beside = f"beside {len(dearest) * CROWD} of the dearest listings"
    print(f"A poll {beside}: {1000 * statistics.median(polls):.0f} ms")


async def measure(nodes: Sequence[Served]) -> None:
    print(f"{'Median, in ms':<40}{SIZES[0]:>11,}{SIZES[1]:>11,}{'ratio':>8}")
    jobs = zip(*([f"/evm/jobs/{job_id}" for job_id in node.job_ids] for node in nodes), strict=True)
    ratios = [await compare("one job", nodes, jobs)]
    pages = {
        f"page, {name}, {order}": f"{LISTING}{query}&order={order}"
        for name, query in PAGES.items()
        for order in ("oldest", "newest")
    }
    for name, path in (OTHERS | pages | {"a search refused as too wide": TOO_WIDE}).items():
        ratios.append(await compare(name, nodes, repeat((path, path), REQUESTS)))
    print(f"The highest ratio: {max(ratios):.2f} (target: at most 1.5)")

    last = [f"{LISTING}offset={node.size - JOBS_IN_A_BLOCK}" for node in nodes]
    await compare("What grows: the deepest offset", nodes, repeat(last, REQUESTS))
    await crowd(nodes[-1])
    print(f"The node's memory at most: {nodes[-1].most_memory / 1e6:.0f} MB (target: under 400)")


async def main(new_database: Callable[[], str | None]) -> None:
    async with new_chain() as parts:
        now = int(time.time())
        nodes = [await serve(parts, size, now, new_database()) for size in SIZES]
        async with nodes[0].http, nodes[1].http:
            await measure(nodes)


if __name__ == "__main__":
    if "--postgres" in sys.argv:
        from tests.support.postgres import running_postgres

        with running_postgres() as server:
            asyncio.run(main(server.new_database))
    else:
        asyncio.run(main(lambda: None))
