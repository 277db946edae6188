"""Running anvil on loopback, for no longer than its parent runs."""

import asyncio
import contextlib
import logging
import os
import re
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path

from piecework.chain.errors import ChainError
from piecework.chain.rpc.client import Rpc
from piecework.devnet.binary import AnvilError, Progress, find_anvil
from piecework.devnet.saved import SavedChain
from piecework.keys.accounts import DEVELOPMENT_CHAIN_ID

log = logging.getLogger(__name__)

# Loading and dumping a long history takes a while.
_START_TIMEOUT = 120
_STOP_TIMEOUT = 120
_ARGUMENTS = (
    *("--host", "127.0.0.1", "--no-cors", "--color", "never"),
    *("--chain-id", str(DEVELOPMENT_CHAIN_ID)),
    # Old states stay in memory only, and few of them. Blocks, receipts and logs are all kept.
    *("--prune-history", "128"),
)
# Its input closes when the parent ends, however it ends, on Linux and macOS alike.
_WATCHDOG = 'read _; kill "$0"'


@dataclass
class Anvil:
    """A running anvil."""

    url: str
    pid: int
    rpc: Rpc
    _saved: SavedChain | None
    _stack: contextlib.AsyncExitStack

    async def save(self) -> None:
        """Write the state to the chain's folder now, if it has one."""
        if self._saved is not None:
            await self._saved.save_state(self.rpc)

    async def mine_every(self, seconds: float) -> None:
        """Mine on a timer from now on, and no longer for each transaction."""
        if seconds == int(seconds):
            await self.rpc.call("evm_setIntervalMining", int(seconds))
        else:  # anvil's own timer can be set in whole seconds only.
            await self.rpc.call("evm_setAutomine", False)
            await self._stack.enter_async_context(_in_background(self._keep_mining(seconds)))

    async def _keep_mining(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds)
            with contextlib.suppress(ChainError):
                await self.rpc.call("evm_mine")


@contextlib.asynccontextmanager
async def run_anvil(
    folder: Path | None = None,
    *,
    block_time: float | None = None,
    progress: Progress | None = None,
    on_exit: Callable[[], None] | None = None,
    lock_wait: float = 5.0,
) -> AsyncIterator[Anvil]:
    """Run a chain, saved in `folder` if there is one. `on_exit` is called if anvil crashes."""
    check_block_time(block_time)
    command = [str(await asyncio.to_thread(find_anvil, progress)), *_ARGUMENTS]
    saved = None if folder is None else SavedChain(folder)
    async with contextlib.AsyncExitStack() as stack:
        inherited, port = [], 0
        if saved is not None:
            inherited.append(await stack.enter_async_context(saved.locked(lock_wait)))
            await asyncio.to_thread(saved.adopt_exit_dump)
            command += saved.anvil_arguments()
            port = saved.last_port_if_free()
        command += ["--port", str(port)]

        process = anvil_process(command, inherited, saved, on_exit)
        url, pid = await stack.enter_async_context(process)
        rpc = await stack.enter_async_context(Rpc(url, timeout=_STOP_TIMEOUT))
        await rpc.call("anvil_setLoggingEnabled", False)
        if saved is not None:
            saved.save_port(int(url.rpartition(":")[2]))
            await saved.restore_clock(rpc)
            stopping = asyncio.Event()
            saving = asyncio.create_task(saved.keep_saving(rpc, until=stopping))
            stack.push_async_callback(asyncio.wait, [saving])
            stack.callback(stopping.set)

        anvil = Anvil(url, pid, rpc, saved, stack)
        if block_time:
            await anvil.mine_every(block_time)
        yield anvil


def check_block_time(seconds: float | None) -> None:
    if seconds is not None and not 0 <= seconds <= 86_400:
        raise AnvilError("The block time must be between 0 (mine at once) and 86,400 seconds.")


@contextlib.asynccontextmanager
async def anvil_process(
    command: list[str],
    inherited: list[int],
    saved: SavedChain | None,
    on_exit: Callable[[], None] | None,
) -> AsyncIterator[tuple[str, int]]:
    """Run `command` until the block ends, and yield its URL and process id once it listens."""
    # A file and not a pipe: anvil must still be able to print, and so to dump, with no parent.
    with tempfile.TemporaryFile() as output:
        anvil, watchdog = _spawn(command, inherited, output.fileno())
        try:
            url = await _listening_url(anvil, output.fileno(), saved)
            async with _in_background(_report_exit(anvil, watchdog, on_exit)):
                yield url, anvil.pid
        finally:
            await asyncio.to_thread(_stop, anvil, watchdog, saved)


def _spawn(
    command: list[str], inherited: list[int], output: int
) -> tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]:
    """Start anvil and its watchdog, in their own sessions so that Ctrl-C reaches only us."""
    try:
        anvil = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=inherited,
            start_new_session=True,
        )
    except OSError as error:
        raise AnvilError(f"Cannot run {command[0]}: {error.strerror}. Reinstall anvil.") from None
    watchdog = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG, str(anvil.pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    return anvil, watchdog


async def _listening_url(
    anvil: subprocess.Popen[bytes], output: int, saved: SavedChain | None
) -> str:
    deadline = asyncio.get_running_loop().time() + _START_TIMEOUT
    while asyncio.get_running_loop().time() < deadline:
        ended = anvil.poll() is not None
        printed = os.pread(output, 1 << 16, 0).decode(errors="replace")
        if ended:
            error_line = re.search(r"(?im)^error.*", printed)
            cause = error_line[0][:300] if error_line else f"exit status {anvil.returncode}"
            advice = f" If its saved state is damaged, delete {saved.folder}." if saved else ""
            raise AnvilError(f"anvil did not start ({cause}).{advice}")
        if listening := re.search(r"Listening on (127\.0\.0\.1:\d+)\s", printed):
            return f"http://{listening[1]}"
        await asyncio.sleep(0.005)
    raise AnvilError(f"anvil did not start within {_START_TIMEOUT} seconds.")


async def _report_exit(
    anvil: subprocess.Popen[bytes],
    watchdog: subprocess.Popen[bytes],
    on_exit: Callable[[], None] | None,
) -> None:
    while anvil.poll() is None:  # noqa: ASYNC110 (a Popen has nothing to await)
        await asyncio.sleep(0.2)
    watchdog.kill()  # The process id that it holds may now be given to something else.
    log.error("anvil ended by itself, with status %d.", anvil.returncode)
    if on_exit is not None:
        on_exit()


def _stop(
    anvil: subprocess.Popen[bytes], watchdog: subprocess.Popen[bytes], saved: SavedChain | None
) -> None:
    anvil.terminate()
    watchdog.kill()
    watchdog.communicate()
    try:
        anvil.wait(_STOP_TIMEOUT)
    except subprocess.TimeoutExpired:
        anvil.kill()
        anvil.wait()
    if saved is not None:
        saved.adopt_exit_dump()


@contextlib.asynccontextmanager
async def _in_background(work: Coroutine[None, None, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
