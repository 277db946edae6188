"""The gas of creating and running an automation, from real transactions on anvil.

The job reads a token balance, compares it, and transfers that token. Gas is the receipts'
`gasUsed`, so it includes the 21,000 of each transaction and all its calldata. A run's overhead is
that less what the job's own read and call cost: the gas that a trace shows inside them, and the
first touch of their target.
"""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from typing import Any

from piecework.chain.abi.calls import Call
from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.conditions import Compiled, Facts, build_job, compile_job
from piecework.devnet.chain import dev_chain
from piecework.keys.wallet import Wallet
from piecework.ops.deploy.steps import deploy_dev_token, transact

BATCH_SIZES = (1, 2, 3, 5, 10, 25, 50)
COLD_ADDRESS = 2_600
DEFAULT_ACCOUNT = bytes(32)
FUNDS = 1_000 * 10**6


class Meter:
    def __init__(self, deployment: Deployment, rpc: Rpc, asset: str) -> None:
        contracts = Contracts(rpc, deployment)
        self._deployment, self._rpc, self._asset = deployment, rpc, asset
        self._registry, self._usdc = contracts.automation_registry, contracts.usdc
        self._wallets = {role: Wallet(each.key) for role, each in deployment.accounts.items()}

    async def creation(self, *, new_owner: bool = False) -> int:
        if new_owner:
            await self._enrol_owner()
        return (await self._create(await self._job(recurring=False))).gas_used

    async def overhead(self, count: int, *, recurring: bool = False) -> int:
        """For each of `count` runs in one transaction. One goes through `execute`."""
        job = await self._job(recurring=recurring)
        first = await self._registry.read("jobCount") + 1
        for _ in range(count):
            await self._create(job)
        lines = [
            self._registry.call("execute", job_id, 1, job.definition, 0, b"")
            for job_id in range(first, first + count)
        ]
        packed = b"".join(len(line.data).to_bytes(2) + line.data for line in lines)
        batch = self._registry.call("executeMany", packed)
        receipt = await self._send("keeper", lines[0] if count == 1 else batch)

        # A skipped line or a failed run is cheap, and would flatter the figures.
        trace = await self._rpc.call(
            "debug_traceTransaction", receipt.tx_hash, {"tracer": "callTracer"}
        )
        own = [int(frame["gasUsed"], 16) for frame in self._own_frames(trace)]
        if len(own) != 2 * count:
            raise RuntimeError(f"{count} jobs made only {len(own)} reads and calls.")
        return (receipt.gas_used - sum(own) - COLD_ADDRESS) // count

    def _own_frames(self, frame: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if frame["to"].lower() == self._asset and "error" not in frame:
            yield frame
        for inner in frame.get("calls", ()):
            yield from self._own_frames(inner)

    async def _job(self, *, recurring: bool) -> Compiled:
        payee = self._wallets["provider"].address
        held = {"read": self._asset, "function": "balanceOf(address)(uint256)", "args": [payee]}
        recurrence = {"runs": 10, "every": "10m"} if recurring else {}
        job = build_job(
            recurrence,
            name="top up",
            duration="30d",
            reward="0.05",
            vars={"held": held},
            when="held < 100e6",
            calls=[
                {"to": self._asset, "function": "transfer(address,uint256)", "args": [payee, 1]}
            ],
        )
        return compile_job(job, Facts(now=await next_block_time(self._rpc), decimals=6))

    async def _enrol_owner(self) -> None:
        owner = self._wallets["owner"] = Wallet(secrets.token_bytes(32))
        account = await self._registry.read("accountOf", owner.address, DEFAULT_ACCOUNT)
        await self._rpc.call("anvil_setBalance", owner.address, hex(10**20))
        await self._send("curation", self._usdc.call("mint", owner.address, FUNDS))
        await self._send(
            "curation", Call(self._asset, self._usdc.call("mint", account, FUNDS).data)
        )
        await self._send("owner", self._usdc.call("approve", self._registry.address, FUNDS))

    async def _create(self, job: Compiled) -> TxReceipt:
        terms = (job.definition, job.metadata, job.duration, job.budget, (), (), FUNDS)
        return await self._send("owner", self._registry.call("create", terms, DEFAULT_ACCOUNT))

    async def _send(self, role: str, call: Call) -> TxReceipt:
        wallet, chain_id = self._wallets[role], self._deployment.chain_id
        async with Sender.one_shot(self._rpc, wallet, chain_id, DEFAULT_POLICY) as sender:
            return await transact(sender, call)


@contextlib.asynccontextmanager
async def open_meter(deployment: Deployment, *, warm: bool = True) -> AsyncIterator[Meter]:
    """If `warm`, the registry already holds tokens and the keeper has earned before."""
    admin = Wallet(deployment.accounts["curation"].key)
    async with Rpc(deployment.rpc_url) as rpc:
        async with Sender.one_shot(rpc, admin, deployment.chain_id, DEFAULT_POLICY) as sender:
            meter = Meter(deployment, rpc, await deploy_dev_token(sender))
        if warm:
            await meter.creation(new_owner=True)
            await meter.overhead(1)
        yield meter


def print_row(what: str, gas: int) -> None:
    print(f"{what:<58}{gas:>9,}")


async def main() -> None:
    async with (
        dev_chain(None, node_url="http://127.0.0.1:0") as deployment,
        open_meter(deployment, warm=False) as meter,
    ):
        print("Gas to create a job")
        print_row("the registry's first ever", await meter.creation(new_owner=True))
        print_row("an owner's first, which opens the account", await meter.creation(new_owner=True))
        print_row("any later one", await meter.creation())
        print("Gas for each run, beyond its own read and call")
        print_row("a keeper's first ever", await meter.overhead(1))
        print_row("a recurring job, alone", await meter.overhead(1, recurring=True))
        for size in BATCH_SIZES:
            print_row(f"in a batch of {size}" if size > 1 else "alone", await meter.overhead(size))


if __name__ == "__main__":
    asyncio.run(main())
