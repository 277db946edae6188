"""What a line of a batch file costs in gas, and whether a run's memory grows with its file.

`piecework batch run` and `piecework dev` run with their default settings, but for `--payment job`.
The gas is that of every transaction that is mined during the run.
"""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from _stack import PIECEWORK, piecework_dev

from piecework.chain.deployment import find_deployment
from piecework.chain.rpc.client import Rpc

LINES, MORE_LINES = 1_000, 5_000
TEXT = "Line {} says that a client pays a provider, through an escrow, to run a model."


def piecework(folder: Path, *arguments: str | Path) -> float:
    """Run a command, and return its peak memory in MiB."""
    with (folder / "command.log").open("w+") as log:
        environment = os.environ | {"PIECEWORK_DEPLOYMENT": str(folder)}
        command = subprocess.Popen([PIECEWORK, *arguments], env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(command.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read())
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def write_batch(path: Path, lines: int) -> None:
    with path.open("w") as file:
        for n in range(lines):
            body = {"model": "all-MiniLM-L6-v2", "input": TEXT.format(n)}
            line = {"custom_id": f"line-{n}", "method": "POST", "url": "/v1/embeddings"}
            print(json.dumps(line | {"body": body}), file=file)


async def measure(folder: Path, rpc: Rpc, paid_from: str, lines: int) -> float:
    """Print one row of the table, and return the run's peak memory."""
    file, output = folder / "batch.jsonl", folder / f"{paid_from}-{lines}.jsonl"
    write_batch(file, lines)
    options = ["--prepaid"] if paid_from == "prepaid" else ["--payment", "job"]
    first_block, started = int(await rpc.call("eth_blockNumber"), 16) + 1, time.perf_counter()
    memory = piecework(folder, "batch", "run", file, "--output", output, *options)
    seconds = time.perf_counter() - started

    total = Counter(gas=0, calldata=0, transactions=0)
    for number in range(first_block, int(await rpc.call("eth_blockNumber"), 16) + 1):
        block = await rpc.call("eth_getBlockByNumber", hex(number), True)
        total["gas"] += int(block["gasUsed"], 16)
        for transaction in block["transactions"]:
            total.update(transactions=1, calldata=len(transaction["input"]) // 2 - 1)
    print(
        f"{paid_from:<10}{lines:>7,}{total['gas'] // lines:>11,}{total['calldata'] // lines:>10,}"
        f"{3 * lines / total['transactions']:>13.1f}{memory:>10.1f}{lines / seconds:>9.0f}",
        flush=True,
    )
    return memory


async def main() -> None:
    async with piecework_dev() as folder, Rpc(find_deployment(folder).rpc_url) as rpc:
        print("paid from   lines  gas a job  calldata  lines in tx  peak MiB  lines/s")
        small = await measure(folder, rpc, "wallet", LINES)
        piecework(folder, "balance", "deposit", "100")
        await measure(folder, rpc, "prepaid", LINES)
        large = await measure(folder, rpc, "wallet", MORE_LINES)
    print(f"{MORE_LINES // LINES} times the lines take {large / small:.2f} times the memory.")


if __name__ == "__main__":
    asyncio.run(main())
