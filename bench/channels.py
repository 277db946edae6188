"""Calls over payment channels, beside LiteLLM's proxy, before a model that answers at once.

Everything is a real process with its default settings, except that the workers have a slot for each
stream. There are two markets: in one the worker listens, and in the other it is reached through the
node. Rounds are interleaved, so that a change in the machine's load falls on all alike.
"""

import argparse
import asyncio
import secrets
import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path

import _litellm
import _model
import psutil
import uvloop
from _callers import CALL_SECS, Target
from _stack import MODEL, PIECEWORK, RATES, Parts, free_port, new_chain

from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.client import Rpc
from piecework.chain.tx.policy import DEFAULT_POLICY
from piecework.chain.tx.sender import Sender
from piecework.keys.wallet import Wallet
from piecework.ops.deploy.steps import transact
from piecework.runtime.http.connections import connections_that_fit

PARTS = ("gas", "latency", "throughput", "first-token", "memory")
DIRECT, LITELLM, LISTENING, RELAYED = "the model", "LiteLLM", "listening worker", "through the node"
CALLERS, BLOCK_SECS, PROVIDER_ID = 32, 2, 1
CALLS_IN_A_ROUND, STREAMS_IN_A_ROUND, ROUND_SECS = 40, 10, 1.0


@dataclass
class Route:
    """One way to the model, and the processes on it."""

    target: Target
    processes: dict[str, psutil.Process]

    def cpu_seconds(self) -> Counter[str]:
        return Counter({name: sum(each.cpu_times()[:2]) for name, each in self.processes.items()})


async def start_market(parts: Parts, model_url: str, slots: int, *, listening: bool) -> Route:
    await parts.start_node()
    target = Target(free_port(), secrets.token_hex())
    worker = (
        *(PIECEWORK, "worker", "--dir", parts.folder, "--backend", model_url, "--model", MODEL),
        *("--rate-in", RATES["rate_in"], "--rate-out", RATES["rate_out"], "--slots", slots),
        *(("--listen", f"127.0.0.1:{free_port()}") if listening else ()),
    )
    await parts.start("worker", *worker, ready="Serving")
    gateway = (PIECEWORK, "gateway", "--dir", parts.folder, "--port", target.port)
    # By default a missing channel would become a job, and the figures would mislead.
    variables = {"PIECEWORK_GATEWAY_TOKEN": target.key, "PIECEWORK_PAYMENT": "channel"}
    await parts.start("gateway", *gateway, ready="Ready.", env=variables)
    return Route(target, {name: parts.process(name) for name in ("gateway", "node", "worker")})


async def start_litellm(parts: Parts, folder: Path, model_url: str) -> Route:
    return Route(await _litellm.start(parts, folder, model_url), {"proxy": parts.process(LITELLM)})


async def seconds_of_calls(target: Target, count: int, *, stream: bool = False) -> list[float]:
    request = target.request(tokens=2 if stream else _model.TOKENS, stream=stream)
    async with asyncio.timeout(CALL_SECS), target.callers(1) as (caller,):
        return [await caller.call(request) for _ in range(count)]


async def measure_gas(parts: Parts, target: Target, calls: int) -> None:
    """Count every transaction from a provider's first channel to its payout."""
    deployment = parts.deployment
    async with Rpc(deployment.rpc_url) as rpc:
        contracts = Contracts(rpc, deployment)

        async def balances() -> list[int]:
            accounts = (deployment.accounts[role] for role in ("client", "provider", "treasury"))
            return [await contracts.usdc.read("balanceOf", each.address) for each in accounts]

        before, first = await balances(), int(await rpc.call("eth_blockNumber"), 16) + 1
        await seconds_of_calls(target, calls)
        await parts.run(PIECEWORK, "channel", "close", "--all")

        fee_bps, gas_fee = [
            await contracts.job_registry.read(name) for name in ("feeBps", "gasFee")
        ]
        if (await balances())[1] == before[1]:  # the worker waits until a payout is worth its gas
            payout = contracts.channels.domains.payout_of(PROVIDER_ID, fee_bps)
            wallet = Wallet(deployment.accounts["keeper"].key)
            async with Sender.one_shot(rpc, wallet, deployment.chain_id, DEFAULT_POLICY) as sender:
                await transact(sender, contracts.channels.payout_at(payout).call("payOut"))
        client, price, _ = (new - old for old, new in zip(before, await balances(), strict=True))
        last = int(await rpc.call("eth_blockNumber"), 16)
        blocks = [await rpc.call("eth_getBlockReceipts", hex(n)) for n in range(first, last + 1)]

    gas = [int(receipt["gasUsed"], 16) for receipts in blocks for receipt in receipts]
    beyond, fee = -client - price, price * fee_bps // 10_000
    print(f"\n{calls:,} calls, from opening the channel to the provider's payout")
    print(f"  gas for each: {sum(gas) / calls:,.0f} ({' + '.join(f'{g:,}' for g in gas)} in all)")
    print(f"  the provider's price: {price / 1e6:.6f}, and beyond it: {beyond / 1e6:.6f}")
    print(f"  {fee_bps / 100:g}% of the price and one gas fee: {(fee + gas_fee) / 1e6:.6f}")


async def measure_latency(routes: dict[str, Route], rounds: int, *, stream: bool) -> None:
    times = defaultdict(list)
    for _ in range(rounds):
        for name, route in routes.items():
            count = STREAMS_IN_A_ROUND if stream else CALLS_IN_A_ROUND
            # The first call of each round opens a connection and wakes the processes.
            times[name] += (await seconds_of_calls(route.target, count + 1, stream=stream))[1:]

    medians = {name: 1000 * statistics.median(each) for name, each in times.items()}
    added = {name: median - medians[DIRECT] for name, median in medians.items()}
    title = f"First token at {BLOCK_SECS} s blocks, ms" if stream else "One call at a time, ms"
    print(f"\n{title:<32}{'median':>8}{'95th':>8}{'added':>8}{'of LiteLLM':>12}")
    for name, each in times.items():
        p95, ratio = 1000 * statistics.quantiles(each, n=20)[-1], added[name] / added[LITELLM]
        print(f"  {name:<30}{medians[name]:>8.2f}{p95:>8.2f}{added[name]:>8.2f}{ratio:>12.2f}")


async def call_for_a_round(target: Target) -> tuple[int, float]:
    """Return how many calls the callers made, and the seconds that those took."""
    request, calls = target.request(), 0

    async def keep_calling(caller) -> None:
        nonlocal calls
        while time.perf_counter() < started + ROUND_SECS:
            await caller.call(request)
            calls += 1

    async with asyncio.timeout(CALL_SECS), target.callers(CALLERS) as callers:
        await asyncio.gather(*(caller.call(request) for caller in callers))
        started = time.perf_counter()
        await asyncio.gather(*map(keep_calling, callers))
        return calls, time.perf_counter() - started


async def measure_throughput(routes: dict[str, Route], rounds: int) -> None:
    rates, cpu, total = defaultdict(list), defaultdict(Counter), Counter()
    for _ in range(rounds):
        for name, route in routes.items():
            cpu[name].subtract(route.cpu_seconds())
            calls, seconds = await call_for_a_round(route.target)
            cpu[name].update(route.cpu_seconds())
            rates[name].append(calls / seconds)
            total[name] += calls + CALLERS

    print(f"\n{f'{CALLERS} callers':<30}{'calls/s':>10}{'of LiteLLM':>12}   ms of CPU for a call")
    for name, each in rates.items():
        rate = statistics.median(each)
        ratio = rate / statistics.median(rates[LITELLM])
        used = ", ".join(f"{part} {1000 * s / total[name]:.2f}" for part, s in cpu[name].items())
        print(f"  {name:<28}{rate:>10,.0f}{ratio:>12.1f}   {used}")


async def peak_megabytes(route: Route, streams: int, chunks: int) -> dict[str, float]:
    request = route.target.request(f"together {streams}", chunks, stream=True)
    peaks = dict.fromkeys(route.processes, 0.0)
    async with asyncio.timeout(CALL_SECS), route.target.callers(streams) as callers:
        calls = asyncio.gather(*(caller.call(request) for caller in callers))
        while not calls.done():
            await asyncio.wait([calls], timeout=0.05)
            for name, process in route.processes.items():
                peaks[name] = max(peaks[name], process.memory_info().rss / 1e6)
        calls.result()
    if min(caller.received for caller in callers) < (chunks - 1) * _model.LARGE_CHUNK_BYTES:
        sys.exit("A stream was cut short.")
    return peaks


async def measure_memory(routes: dict[str, Route], streams: int, lengths: list[int]) -> None:
    print(f"\nPeak MB with {streams:,} streams open, which the model fills as fast as it can")
    for name in (LISTENING, RELAYED):
        for chunks in lengths:
            peaks = await peak_megabytes(routes[name], streams, chunks)
            label = f"{name}, {chunks * _model.LARGE_CHUNK_BYTES // 1000} KB each"
            print(f"  {label:<33}" + ", ".join(f"{part} {mb:.0f}" for part, mb in peaks.items()))


async def main(options: argparse.Namespace, litellm: Path | None) -> None:
    connections_that_fit(options.streams)
    async with AsyncExitStack() as stack:
        listening, relayed = [await stack.enter_async_context(new_chain()) for _ in range(2)]
        model = Target(free_port())
        await relayed.start("model", sys.executable, _model.__file__, model.port, ready="Serving")
        url, slots = f"http://127.0.0.1:{model.port}/v1", max(options.streams, CALLERS)
        starting = {LITELLM: start_litellm(relayed, litellm, url)} if litellm else {}
        starting[LISTENING] = start_market(listening, url, slots, listening=True)
        starting[RELAYED] = start_market(relayed, url, slots, listening=False)
        routes = {DIRECT: Route(model, {"model": relayed.process("model")})}
        routes.update(zip(starting, await asyncio.gather(*starting.values()), strict=True))

        if "gas" in options.parts:
            await measure_gas(relayed, routes[RELAYED].target, options.calls)
        for route in routes.values():  # opens the channels, and has LiteLLM import what it needs
            await seconds_of_calls(route.target, 20)
            await seconds_of_calls(route.target, 3, stream=True)
        if "latency" in options.parts:
            await measure_latency(routes, options.rounds, stream=False)
        if "throughput" in options.parts:
            await measure_throughput(routes, options.rounds)
        if "first-token" in options.parts:
            for parts in (listening, relayed):
                async with Rpc(parts.deployment.rpc_url) as rpc:
                    await rpc.call("evm_setIntervalMining", BLOCK_SECS)
            await measure_latency(routes, options.rounds, stream=True)
        if "memory" in options.parts:
            await measure_memory(routes, options.streams, options.chunks)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--calls", type=int, default=1000, help="for the gas")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--chunks", type=int, nargs="+", default=[40, 120], help="of 4 KB each")
    parser.add_argument("--litellm", type=Path, help="a virtual environment that has it")
    return parser.parse_args()


if __name__ == "__main__":
    chosen = parse_options()
    compares = set(chosen.parts) - {"gas", "memory"}
    uvloop.run(main(chosen, _litellm.environment(chosen.litellm) if compares else None))
