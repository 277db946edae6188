"""The node's peak memory while it takes and serves several large files at once.

Each store gets a fresh node, which is given files of 20 MiB and then files of 200 MiB. If memory
is flat, the second peak is close to the first, although ten times the bytes went through.
S3 is moto's server on loopback, so its speeds say nothing about a real bucket.
"""

import argparse
import asyncio
import hashlib
import os
import socket
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from pathlib import Path

import aiohttp
import psutil
from _stack import PIECEWORK, Parts, new_chain

from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.keys.wallet import Wallet
from piecework.protocol.ids import cid_from_digest
from piecework.protocol.signing import Domains

MIB = 2**20
SIZES = (20, 200)


async def start_s3(parts: Parts, http: aiohttp.ClientSession) -> dict[str, str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    made_up = {"AWS_ACCESS_KEY_ID": "bench", "AWS_SECRET_ACCESS_KEY": "bench"}
    environment = made_up | {"AWS_ENDPOINT_URL": url, "AWS_REGION": "us-east-1"}
    command = (sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port)
    await parts.start("s3", *command, ready="Running on", env=environment)
    await http.put(f"{url}/bench")
    # Moto reads the whole object for every request, and is slow to join its parts.
    return environment | {"PIECEWORK_BLOBS": "s3://bench/blobs", "PIECEWORK_S3_TIMEOUT_SECS": "120"}


async def log_in(parts: Parts, http: aiohttp.ClientSession) -> None:
    deployment, at = parts.deployment, parts.deployment.contracts
    wallet, url = Wallet(deployment.accounts["client"].key), deployment.node_url
    async with Rpc(deployment.rpc_url) as rpc:
        token = [await Contracts(rpc, deployment).usdc.read(name) for name in ("name", "version")]
    registries = (at.job_registry, at.provider_registry, at.ask_registry)
    domains = Domains(deployment.chain_id, *registries, at.usdc, *token)
    nonce = (await (await http.get(f"{url}/auth/nonce?address={wallet.address}")).json())["nonce"]
    signature = "0x" + wallet.sign(domains.session(wallet.address, nonce)).hex()
    login = {"address": wallet.address, "nonce": nonce, "signature": signature}
    grant = await (await http.post(f"{url}/auth/session", json=login)).json()
    http.headers["authorization"] = f"Bearer {grant['token']}"


async def upload(http: aiohttp.ClientSession, url: str, mebibytes: int) -> str:
    async def noise() -> AsyncIterator[bytes]:
        block = os.urandom(MIB)
        for _ in range(mebibytes):
            yield block

    form = aiohttp.FormData({"purpose": "result"})
    form.add_field("file", noise(), filename="noise")
    return (await (await http.post(f"{url}/v1/files", data=form)).json())["vorq"]["cid"]


async def download(http: aiohttp.ClientSession, url: str, cid: str) -> None:
    digest = hashlib.sha256()
    async for chunk in (await http.get(f"{url}/ipfs/{cid}")).content.iter_any():
        digest.update(chunk)
    if cid_from_digest(digest.digest()) != cid:
        sys.exit("The node served other bytes than it was given.")


async def watched(node: psutil.Process, work: Awaitable[list]) -> tuple[list, float, float]:
    """The work's result, the node's peak resident MiB meanwhile, and the seconds taken."""
    task, peak, started = asyncio.ensure_future(work), 0, time.monotonic()
    while not task.done():
        peak = max(peak, node.memory_info().rss)
        await asyncio.wait([task], timeout=0.01)
    return task.result(), peak / MIB, time.monotonic() - started


async def measure(store: str, at_once: int) -> None:
    patient = aiohttp.ClientTimeout(total=900)
    session = aiohttp.ClientSession(timeout=patient, raise_for_status=True)
    async with new_chain() as parts, session as http:
        environment = await start_s3(parts, http) if store == "s3" else {}
        url = parts.deployment.node_url
        command = (PIECEWORK, "node", "--dir", parts.folder, "--port", url.rpartition(":")[2])
        await parts.start("node", *command, ready="The node is at", env=environment)
        (node,) = (p for p in psutil.Process().children() if "node" in p.cmdline())
        await log_in(parts, http)
        print(f"{store}: {node.memory_info().rss / MIB:.0f} MiB at rest")

        peaks = []
        for size in SIZES:
            uploads = asyncio.gather(*(upload(http, url, size) for _ in range(at_once)))
            cids, taking, up = await watched(node, uploads)
            downloads = asyncio.gather(*(download(http, url, cid) for cid in cids))
            _, serving, down = await watched(node, downloads)
            peaks.append(max(taking, serving))
            print(
                f"  {at_once} x {size:>3} MiB: {taking:.0f} MiB taking ({up:.1f} s), "
                f"{serving:.0f} MiB serving ({down:.1f} s)"
            )
        print(f"  ten times the bytes take {peaks[1] / peaks[0]:.2f} times the memory")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog=Path(__file__).name, description=__doc__)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("--store", choices=["folder", "s3"], action="append")
    options = parser.parse_args()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    for each in options.store or ["folder", "s3"]:
        asyncio.run(measure(each, options.at_once))
