"""Jobs a second through the SDK, the node, a worker and the chain, against two baselines.

The jobs are wallet-funded and the back end does nothing. Each row has a new chain, which mines at
once, and each part has a process of its own. A row's time runs from its first order to its last
opened result.

- The bare chain is given full batches in transactions that were signed beforehand.
- The stock VORQ pair runs on our node both ways that it can, and the quicker way counts.

A third of the node's time goes to the database, and a tenth to recovering signers. A third of the
client's and the worker's goes to encryption and signing. uvloop made no measurable difference.

On paper, 1,000 jobs a second would need:

- of the chain, 173 million gas and 1.3 MB of calldata a second, and 10 to 15 GB of state a day;
- of the endpoint, as much gas again in simulations;
- six relayer keys, since pools commonly promise a sender 16 places and a block would need 94;
- 300 synced commits a second, and 2.6 TB for each kilobyte of payload over 30 days;
- 2.5 cores for the node, where one Python process has little more than one.
"""

import argparse
import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

import _vorq
from _stack import MODEL, Parts, new_chain
from eth_account import Account

from piecework import AsyncClient
from piecework.chain.abi.calls import Call
from piecework.chain.deployment import Deployment
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.chain.tx.transactions import nonce_of
from piecework.keys.wallet import Wallet
from piecework.node.relay.calls import call_for
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.ids import cid_of, from_hex, job_id_of, keccak, to_hex
from piecework.protocol.jobs import MAX_BATCH_LINES, Order
from piecework.protocol.money import Fees
from piecework.protocol.signing import Domains

PARTS = ("client", "node", "worker", "anvil")
SLOTS, AT_ONCE = 512, 1_024
# Their daemon claims one job after another, so a longer run would only take longer.
STOCK_SHARE, STOCK_AT_ONCE = 10, 16
DEFAULT_FEES = Fees(100, 30_000)
GAS_LIMIT, GAS_PRICE = 10_000_000, 10**12


async def timed(label: str, parts: Parts, jobs: int, work: Callable[[], Awaitable[None]]) -> float:
    """Print one row, and return its jobs a second."""
    sent = await relayed_transactions(parts.deployment)
    before, started = parts.cpu_seconds(), time.perf_counter()
    await work()
    rate, after = jobs / (time.perf_counter() - started), parts.cpu_seconds()
    cpu = (1000 * (after.get(part, 0) - before.get(part, 0)) / jobs for part in PARTS)
    lines = 3 * jobs / (await relayed_transactions(parts.deployment) - sent)
    figures = f"{jobs:>7,}{rate:>8.0f}{lines:>13.1f}" + "".join(f"{ms:>8.2f}" for ms in cpu)
    print(f"{label:<20}{figures}", flush=True)
    return rate


async def relayed_transactions(deployment: Deployment) -> int:
    async with Rpc(deployment.rpc_url) as rpc:
        return await nonce_of(rpc, deployment.accounts["relayer"].address)


def prompts(count: int) -> list[str]:
    return [f"Job {n} asks for nothing." for n in range(count)]


async def piecework(jobs: int) -> float:
    async with new_chain() as parts:
        await parts.start_node()
        await parts.start_worker(SLOTS)
        key = parts.deployment.accounts["client"].key
        async with AsyncClient(parts.deployment, key=key, max_total_cost=None) as client:

            async def run(count: int) -> None:
                waiting = iter(prompts(count))

                async def one_after_another() -> None:
                    for prompt in waiting:
                        await client.chat(prompt, MODEL)

                await asyncio.gather(*(one_after_another() for _ in range(AT_ONCE)))

            await run(MAX_BATCH_LINES)
            return await timed("piecework", parts, jobs, partial(run, jobs))


async def stock(jobs: int) -> float:
    async with new_chain() as parts:
        await parts.start_node()
        async with _vorq.stock_pair(parts, SLOTS) as sdk:
            await _vorq.as_single_jobs(sdk, prompts(2), 1)
            batch = partial(_vorq.as_one_batch, sdk, prompts(jobs))
            singly = partial(_vorq.as_single_jobs, sdk, prompts(jobs), STOCK_AT_ONCE)
            return max(
                await timed("VORQ, one batch", parts, jobs, batch),
                await timed("VORQ, single jobs", parts, jobs, singly),
            )


async def bare_chain(jobs: int) -> float:
    async with new_chain() as parts, Rpc(parts.deployment.rpc_url) as rpc:
        contracts = Contracts(rpc, parts.deployment)
        relayer = parts.deployment.accounts["relayer"].key
        calls = signed_calls(parts.deployment, contracts, jobs, await next_block_time(rpc))
        first, *transactions = (
            signed_transaction(call, nonce, relayer, parts.deployment.chain_id)
            for nonce, call in enumerate(calls)
        )

        async def mine(raw_transactions: list[str]) -> None:
            for raw in raw_transactions:
                last = await rpc.call("eth_sendRawTransaction", raw)
            while await rpc.call("eth_getTransactionReceipt", last) is None:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

        await mine([first])
        rate = await timed("the bare chain", parts, jobs, partial(mine, transactions))
        # A skipped line is quick, and would make the baseline wrong.
        search = {"fromBlock": "0x0", "topics": [contracts.job_registry.topic("Settled")]}
        if (settled := len(await rpc.call("eth_getLogs", search))) != jobs:
            raise RuntimeError(f"Only {settled} of {jobs} jobs settled.")
        return rate


def signed_calls(deployment: Deployment, contracts: Contracts, jobs: int, now: int) -> list[Call]:
    """A request for capacity, and then the batches as the node would make them."""
    at = deployment.contracts
    registries = (at.job_registry, at.provider_registry, at.ask_registry)
    domains = Domains(deployment.chain_id, *registries, at.usdc, "USDC", "2")
    client, provider = (Wallet(deployment.accounts[role].key) for role in ("client", "provider"))

    def steps_of(serial: int) -> tuple[Operation, ...]:
        order = Order(keccak(serial.to_bytes(8)), 1, 3600, 100_000, 400_000, 40, 4096, 1, now + 900)
        job_id, cid = job_id_of(client.address, order.c), cid_of(order.c)
        escrow, result = DEFAULT_FEES.escrow_for(order.cap), cid_of(cid.encode())
        signature = client.sign(domains.order(order, cid))
        payment = client.sign(domains.payment(client.address, job_id, escrow, order.expires_at))
        claim = provider.sign(domains.claim(job_id, now))
        settle = provider.sign(domains.settle(job_id, 0, result, now))
        return (
            Operation("post", ((*order.values, cid.encode()), client.address, signature, payment)),
            Operation("claim", (from_hex(job_id), now, claim)),
            Operation("submitAndSettle", (from_hex(job_id), 0, result.encode(), now, settle)),
        )

    capacity = (SLOTS, now, provider.sign(domains.request_capacity(SLOTS, now)))
    calls = [call_for(contracts, [Operation("requestCapacity", capacity)])]
    for start in range(0, jobs, MAX_BATCH_LINES):
        lines = map(steps_of, range(start, min(start + MAX_BATCH_LINES, jobs)))
        calls += [call_for(contracts, batch) for batch in zip(*lines, strict=True)]
    return calls


def signed_transaction(call: Call, nonce: int, key: str, chain_id: int) -> str:
    fields = {"chainId": chain_id, "nonce": nonce, "to": from_hex(call.to), "data": call.data}
    fees = {"gas": GAS_LIMIT, "maxFeePerGas": GAS_PRICE, "maxPriorityFeePerGas": 0}
    return to_hex(bytes(Account.sign_transaction(fields | fees, key).raw_transaction))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=3_200)
    parser.add_argument("--no-baselines", action="store_true")
    options = parser.parse_args()

    print(f"{'':<48}{'ms of CPU for each job':>32}")
    print(f"{'jobs':>27}  jobs/s  lines in tx" + "".join(f"{part:>8}" for part in PARTS))
    ours = await piecework(options.jobs)
    if not options.no_baselines:
        bare = await bare_chain(options.jobs)
        theirs = await stock(max(1, options.jobs // STOCK_SHARE))
        print(f"piecework has {ours / bare:.0%} of the bare chain's rate.")
        print(f"piecework has {ours / theirs:.1f} times the stock VORQ pair's rate.")


if __name__ == "__main__":
    asyncio.run(main())
