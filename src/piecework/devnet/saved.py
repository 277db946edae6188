"""A development chain's folder: its state, its clock, and the lock that keeps it to one anvil.

anvil's own periodic dump overwrites its file in place, so a kill would leave half a chain. It
therefore dumps only on exit, to a second file, and the copies in between are written from here.
"""

import asyncio
import contextlib
import fcntl
import gzip
import json
import logging
import socket
import time
from collections.abc import AsyncIterator
from pathlib import Path

from piecework.chain.errors import ChainError
from piecework.chain.rpc.blocks import get_header
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import next_block_time
from piecework.devnet.binary import AnvilError
from piecework.protocol.ids import from_hex
from piecework.runtime.files import move_durably, write_atomically
from piecework.runtime.retry import Backoff, RetryDeadline
from piecework.runtime.state import Stored
from piecework.runtime.tasks import sleep_unless

log = logging.getLogger(__name__)

_SAVE_INTERVAL = 1.0
# A dump holds all history, so it slows as the chain grows. It gets this share of the time.
_SAVE_SHARE = 0.05
_NEVER = str(10 * 365 * 86_400)
# Block times are whole seconds, so the clock's offset jitters by one.
_CLOCK_JITTER = 1


class _Clock(Stored):
    seconds_ahead: int


class SavedChain:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._state = folder / "state.json"
        self._exit_dump = folder / "state-at-exit.json"
        self._clock = folder / "clock.json"
        self._port = folder / "port"
        self._saved_head: str | None = None
        self._offset = 0
        self._saving = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def locked(self, wait: float) -> AsyncIterator[int]:
        """Yield the lock's descriptor. anvil inherits it, so an orphan holds it until its dump."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            file = (self.folder / "lock").open("w")
        except OSError as error:
            raise AnvilError(f"Cannot keep a chain in {self.folder}: {error.strerror}.") from None
        with file:
            deadline = RetryDeadline(wait, Backoff(0.05, 0.05))
            while True:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if not await deadline.sleep():
                    raise AnvilError(
                        f"Another development chain is running in {self.folder}: "
                        "stop it, or use another folder."
                    )
            yield file.fileno()

    def anvil_arguments(self) -> list[str]:
        arguments = ["--dump-state", str(self._exit_dump), "--state-interval", _NEVER]
        return [*arguments, "--load-state", str(self._state)] if self._state.exists() else arguments

    def last_port_if_free(self) -> int:
        """Return the last run's port, so that running clients reconnect, or 0 if it is taken."""
        try:
            port = int(self._port.read_text())
            socket.create_server(("127.0.0.1", port)).close()
        except (OSError, ValueError, OverflowError):
            return 0
        return port

    def save_port(self, port: int) -> None:
        write_atomically(self._port, f"{port}\n")

    def adopt_exit_dump(self) -> None:
        """Make anvil's last dump the state, unless a kill or a full disk cut it short."""
        if not self._exit_dump.exists():
            return
        try:
            json.loads(self._exit_dump.read_bytes())
        except ValueError:
            self._exit_dump.unlink()
        else:
            move_durably(self._exit_dump, self._state)

    async def restore_clock(self, rpc: Rpc) -> None:
        """Restore the clock's offset: anvil restarts at wall time, even if its head is later."""
        self._offset = self._read_offset()
        head = await get_header(rpc)
        now = int(time.time())
        if (resumed := max(now + self._offset, head.timestamp)) > now:
            await rpc.call("evm_setTime", resumed)

    async def save_clock(self, rpc: Rpc) -> None:
        offset = max(0, await next_block_time(rpc) - int(time.time()))
        if abs(offset - self._offset) > _CLOCK_JITTER:
            record = _Clock(seconds_ahead=offset).model_dump_json()
            await asyncio.to_thread(write_atomically, self._clock, record)
            self._offset = offset

    async def save_state(self, rpc: Rpc) -> None:
        async with self._saving:
            head = (await get_header(rpc)).hash
            if head == self._saved_head:
                return
            dump = await rpc.call("anvil_dumpState")
            # A block mined during the dump could be in its accounts and not in its logs.
            if (await get_header(rpc)).hash == head:
                await asyncio.to_thread(self._write_state, dump)
                self._saved_head = head

    async def keep_saving(self, rpc: Rpc, until: asyncio.Event) -> None:
        """Save until `until` is set. If cancelled, a late write could undo the exit dump."""
        interval = _SAVE_INTERVAL
        while not until.is_set():
            await sleep_unless(interval, unless=until)
            started = time.monotonic()
            try:
                await self.save_clock(rpc)
                if not until.is_set():
                    await self.save_state(rpc)
            except ChainError as error:
                log.debug("The development chain was not saved. %s", error)
            except OSError as error:
                log.warning("The development chain cannot be saved: %s", error)
            interval = max(_SAVE_INTERVAL, (time.monotonic() - started) / _SAVE_SHARE)

    def _write_state(self, dump: str) -> None:
        write_atomically(self._state, gzip.decompress(from_hex(dump)))

    def _read_offset(self) -> int:
        if not self._clock.exists():
            return 0
        if clock := _Clock.parse(self._clock.read_bytes(), self._clock, AnvilError):
            return clock.seconds_ahead
        raise AnvilError(
            f"{self._clock} is damaged: delete it to go on from the last block's time."
        )
