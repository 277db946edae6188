"""What the benchmarks share: `piecework dev`, or its parts in a process each.

Run as a program, this is a worker whose back end does nothing.
"""

import asyncio
import os
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from piecework.chain.deployment import Deployment, find_deployment
from piecework.devnet.chain import dev_chain
from piecework.keys.accounts import FILE_NAME
from piecework.worker import Request, Worker

PIECEWORK = Path(sys.executable).with_name("piecework")
MODEL, RATES = "chat", {"rate_in": "0.1", "rate_out": "0.4"}
START_SECS = 60


@dataclass
class Parts:
    deployment: Deployment
    folder: Path
    _started: AsyncExitStack
    _processes: dict[str, psutil.Process] = field(default_factory=dict)

    async def start(
        self, name: str, *command: object, ready: str = "", env: Mapping[str, str] | None = None
    ) -> None:
        """Run `command` until the benchmark ends, and return once it has printed `ready`."""
        log = self.folder / f"{name}.log"
        process = await self._spawn(command, env, log)
        self._processes[name] = psutil.Process(process.pid)
        async with asyncio.timeout(START_SECS):
            while ready not in log.read_text():
                if process.returncode is not None:
                    sys.exit(f"The {name} did not start.\n{log.read_text()}")
                await asyncio.sleep(0.05)

    async def run(self, *command: object, env: Mapping[str, str] | None = None) -> None:
        log = self.folder / "command.log"
        if await (await self._spawn(command, env, log)).wait():
            sys.exit(log.read_text())

    async def start_node(self, env: Mapping[str, str] | None = None) -> None:
        port = self.deployment.node_url.rpartition(":")[2]
        command = (PIECEWORK, "node", "--dir", self.folder, "--port", port)
        await self.start("node", *command, ready="The node is at", env=env)

    async def start_worker(self, slots: int) -> None:
        await self.start("worker", sys.executable, __file__, self.folder, slots, ready="Serving")

    def process(self, name: str) -> psutil.Process:
        return self._processes[name]

    def cpu_seconds(self) -> dict[str, float]:
        """So far, by part. The client is this process."""
        parts = {"client": psutil.Process(), **self._processes}
        return {name: sum(process.cpu_times()[:2]) for name, process in parts.items()}

    async def _spawn(
        self, command: Sequence[object], env: Mapping[str, str] | None, log: Path
    ) -> asyncio.subprocess.Process:
        environment = _without_settings(os.environ) | {"PIECEWORK_DEPLOYMENT": str(self.folder)}
        with log.open("w") as file:
            process = await asyncio.create_subprocess_exec(
                *map(str, command), env=environment | dict(env or {}), stdout=file, stderr=file
            )
        self._started.push_async_callback(_stop, process)
        return process


@asynccontextmanager
async def new_chain() -> AsyncIterator[Parts]:
    """A development chain that is not saved, since saving would be measured too."""
    node_url, earlier = f"http://127.0.0.1:{free_port()}", psutil.Process().children()
    async with AsyncExitStack() as started:
        folder = Path(started.enter_context(tempfile.TemporaryDirectory()))
        chain = dev_chain(None, node_url=node_url)
        deployment = await started.enter_async_context(chain)
        deployment.save(folder / FILE_NAME)
        children = (child for child in psutil.Process().children() if child not in earlier)
        (anvil,) = (child for child in children if "anvil" in child.name())
        yield Parts(deployment, folder, started, {"anvil": anvil})


@asynccontextmanager
async def piecework_dev() -> AsyncIterator[Path]:
    """`piecework dev` with its default settings, in a new folder."""
    async with AsyncExitStack() as started:
        folder = Path(started.enter_context(tempfile.TemporaryDirectory()))
        dev = await asyncio.create_subprocess_exec(
            *(PIECEWORK, "dev", "--dir", folder, "--port", "0", "--json"),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        started.push_async_callback(_stop, dev)
        if not await dev.stdout.readline():
            sys.exit("piecework dev did not start. Run it to see why.")
        yield folder


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def _without_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Nothing that would send a part elsewhere than to this chain and node."""
    return {
        name: value
        for name, value in environment.items()
        if not name.upper().startswith(("PIECEWORK_", "VORQ", "SENTRY_"))
        and not name.upper().endswith("_PROXY")
    }


async def _stop(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        process.terminate()
    await process.wait()


def _serve_nothing(folder: Path, slots: int) -> None:
    worker = Worker(find_deployment(folder), folder=folder / "worker")

    @worker.serve(MODEL, **RATES, slots=slots)
    async def nothing(request: Request) -> str:
        return "Done."

    worker.main()


if __name__ == "__main__":
    _serve_nothing(Path(sys.argv[1]), int(sys.argv[2]))
