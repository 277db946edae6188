"""How long a node of two processes cannot relay, after its leader is stopped, killed or frozen.

Each round signals the leader, sends a deposit to the other process, and waits until that has
answered and leads. The chain then says whether anything was sent twice. PostgreSQL's server must
be installed.
"""

import argparse
import asyncio
import secrets
import signal
import statistics
import sys
import time
from pathlib import Path

import httpx
from _stack import PIECEWORK, Parts, new_chain

from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.transactions import nonce_of
from piecework.keys.wallet import Wallet
from piecework.protocol.signing import Domains
from piecework.protocol.wire.ops import DepositOp

sys.path.append(str(Path(__file__).parents[1]))
from tests.support.commands import free_port
from tests.support.postgres import running_postgres

FAULTS = (signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP)


async def start(parts: Parts, database: str, http: httpx.AsyncClient) -> tuple[str, str]:
    """The name and the URL of one more process, once it is ready."""
    port = free_port()
    name, url = f"node-{port}", f"http://127.0.0.1:{port}"
    command = (PIECEWORK, "node", "--dir", parts.folder / name, "--port", port)
    shared = {"PIECEWORK_DATABASE": database, "PIECEWORK_BLOBS": str(parts.folder / "blobs")}
    await parts.start(name, *command, ready="The node is at", env=shared)
    while not (await http.get(f"{url}/readyz")).is_success:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return name, url


async def deposit(parts: Parts, rpc: Rpc, http: httpx.AsyncClient, url: str) -> dict[str, object]:
    info = (await http.get(f"{url}/evm/chain")).json()
    at, token = parts.deployment.contracts, info["token_domain"]
    registries = (at.job_registry, at.provider_registry, at.ask_registry)
    domains = Domains(info["chain_id"], *registries, at.usdc, token["name"], token["version"])
    wallet = Wallet(parts.deployment.accounts["client"].key)
    until, salt = await next_block_time(rpc) + 3_600, secrets.token_bytes(32)
    signature = wallet.sign(domains.deposit(wallet.address, 1, until, salt))
    op = DepositOp(
        owner=wallet.address, amount=1, valid_before=until, salt=salt, signature=signature
    )
    return {"ops": [op.to_wire(info["decimals"])]}


async def measure(database: str, rounds: int) -> None:
    async with (
        new_chain() as parts,
        Rpc(parts.deployment.rpc_url) as rpc,
        httpx.AsyncClient(timeout=120, trust_env=False) as http,
    ):
        relayer = parts.deployment.accounts["relayer"].address
        sent_before = await nonce_of(rpc, relayer)
        leader, _ = await start(parts, database, http)
        print(f"{'signal':<10}{'median s':>10}{'longest s':>11}")
        for fault in FAULTS:
            took = []
            for _ in range(rounds):
                survivor, url = await start(parts, database, http)
                request = await deposit(parts, rpc, http, url)
                process, began = parts.process(leader), time.perf_counter()
                process.send_signal(fault)
                (answer,) = (await http.post(f"{url}/evm/ops/many", json=request)).json()["answers"]
                if fault == signal.SIGSTOP:
                    process.resume()
                    process.terminate()
                if answer["status"] != 201:
                    sys.exit(f"The deposit was refused: {answer}")
                while not (await http.get(f"{url}/readyz")).json()["leads"]:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                took.append(time.perf_counter() - began)
                leader = survivor
            print(f"{fault.name:<10}{statistics.median(took):>10.1f}{max(took):>11.1f}", flush=True)
        sent = await nonce_of(rpc, relayer, pending=True) - sent_before
        print(f"{sent} transactions for {rounds * len(FAULTS)} deposits")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="for each signal")
    rounds = parser.parse_args().rounds
    with running_postgres() as server:
        asyncio.run(measure(server.new_database(), rounds))
