"""The RPC calls and database write transactions of a lone job, by who makes them.

Jobs are ordered one after another, and all that the node, the worker and the client do meanwhile is
counted, their background loops too. They share this process, so that each call's origin is known.
"""

import argparse
import asyncio
import contextvars
import logging
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from _stack import MODEL, RATES

import piecework
from piecework import AsyncClient
from piecework.chain.deployment import Deployment
from piecework.chain.rpc.endpoint import Endpoint
from piecework.chain.settings import ChainSettings
from piecework.devnet.chain import dev_chain
from piecework.keys.wallet import Wallet
from piecework.node.app import open_node
from piecework.node.db.database import Database
from piecework.node.settings import NodeSettings
from piecework.runtime.http.server import listen, url_of
from piecework.worker import Request, Worker

MOST_CALLS, MOST_WRITES = 20, 10
WARM_UP_JOBS = 3
PACKAGE = f"{Path(piecework.__file__).parent}/"
# These only pass a request on, so their caller is named instead.
GO_BETWEENS = (
    *("runtime/", "chain/rpc/", "chain/tx/transactions", "chain/tx/pending", "chain/tx/costs"),
    *("node/db/", "node/cluster/bus", "node/cluster/election"),
)

part = contextvars.ContextVar("part", default="client")
task_origin = contextvars.ContextVar("task_origin", default="")


def origin() -> str:
    """The function that wants what is being done now, or else the one that started this task."""
    frame = sys._getframe()
    while frame := frame.f_back:
        _, is_ours, path = frame.f_code.co_filename.partition(PACKAGE)
        if is_ours and not path.startswith(GO_BETWEENS):
            return f"{path.removesuffix('.py')} {frame.f_code.co_name}"
    return task_origin.get()


def new_task(
    loop: asyncio.AbstractEventLoop,
    work: Coroutine[Any, Any, Any],
    context: contextvars.Context | None = None,
) -> asyncio.Task[Any]:
    context = (context or contextvars.copy_context()).copy()
    context.run(task_origin.set, origin())
    return asyncio.Task(work, loop=loop, context=context)


@contextmanager
def counting(
    owner: type, method: str, name_of: Callable[[Any], str]
) -> Iterator[Counter[tuple[str, str, str]]]:
    """Count a method's calls by part, origin and the name of the first argument."""
    counts: Counter[tuple[str, str, str]] = Counter()
    original = getattr(owner, method)

    def counted(self: object, first: object, *args: object, **kwargs: object) -> object:
        counts[part.get(), origin(), name_of(first)] += 1
        return original(self, first, *args, **kwargs)

    with patch.object(owner, method, counted):
        yield counts


@asynccontextmanager
async def running(deployment: Deployment, listener: socket.socket) -> AsyncIterator[None]:
    """A node, and a worker whose back end does nothing."""
    relayer = Wallet(deployment.accounts["relayer"].key)
    serving, stop = asyncio.Event(), asyncio.Event()
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        part.set("node")
        settings = NodeSettings.from_environment(), ChainSettings()
        node = await stack.enter_async_context(open_node(deployment, relayer, folder, *settings))
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(node.serve(listener, stop, serving.set))
        stack.callback(stop.set)
        await serving.wait()

        part.set("worker")
        worker = Worker(deployment, folder=folder / "worker")

        @worker.serve(MODEL, **RATES)
        async def nothing(request: Request) -> str:
            return "Done."

        stack.callback(tasks.create_task(worker.run()).cancel)
        await worker.ready()
        part.set("client")
        yield


def report(title: str, counts: Counter[tuple[str, str, str]], jobs: int, target: int) -> None:
    print(f"\n{counts.total() / jobs:6.1f}  {title} for each job (target: at most {target})")
    for (who, where, what), count in sorted(counts.items()):
        print(f"{count / jobs:6.2f}  {who:<7}{where:<52}{what}")


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=50)
    options = parser.parse_args()
    logging.disable(logging.INFO)
    asyncio.get_running_loop().set_task_factory(new_task)

    async with AsyncExitStack() as stack:
        listener = stack.enter_context(listen("127.0.0.1", 0))
        deployment = await stack.enter_async_context(dev_chain(None, node_url=url_of(listener)))
        await stack.enter_async_context(running(deployment, listener))
        key = deployment.accounts["client"].key
        client = await stack.enter_async_context(AsyncClient(deployment, key=key))

        async def order(jobs: int) -> None:
            for _ in range(jobs):
                await client.chat("This job asks for nothing.", MODEL)

        await order(WARM_UP_JOBS)
        started = time.perf_counter()
        with (
            counting(Endpoint, "call", str) as calls,
            counting(Database, "write", lambda _: "") as writes,
        ):
            await order(options.jobs)
        print(f"{options.jobs} jobs in {time.perf_counter() - started:.1f} s")
    report("RPC calls", calls, options.jobs, MOST_CALLS)
    report("write transactions", writes, options.jobs, MOST_WRITES)


if __name__ == "__main__":
    asyncio.run(main())
