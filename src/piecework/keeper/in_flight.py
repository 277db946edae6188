"""Tracks in-flight transactions, so that the keeper's loop never waits for a block."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable

from piecework.chain.abi.calls import Call
from piecework.chain.errors import ChainError
from piecework.chain.logs.follower import Follower
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.sender import Rejected, Sender

Settle = Callable[[TxReceipt | ChainError, int], None]
"""Takes the receipt, or why there will be none, and the chain's time."""

_MAX_IN_FLIGHT = 32
_INDEX_TIMEOUT = 30.0


class InFlightTxs:
    def __init__(
        self, sender: Sender, follower: Follower, tasks: asyncio.TaskGroup, wake: Callable[[], None]
    ) -> None:
        self.address = sender.address
        self.sender = sender
        self._follower = follower
        self._tasks = tasks
        self._wake = wake
        self.count = 0
        self._finished: list[tuple[Settle, TxReceipt | ChainError]] = []

    @property
    def is_empty(self) -> bool:
        return not self.count

    @property
    def is_full(self) -> bool:
        """Return whether to apply backpressure: more would go stale behind what is waiting."""
        return self.count >= _MAX_IN_FLIGHT or self.sender.paused is not None

    async def finish_earlier(self) -> None:
        """Wait for what the last process sent, which would otherwise be sent a second time."""
        for key in await self.sender.keys():
            with contextlib.suppress(Rejected):
                await self.sender.send(Call(None, b""), key)
            await self.sender.forget(key)

    def send(self, call: Call, least_gas: int, settle: Settle, *, estimate: bool = True) -> None:
        """Send `call` in the background. Without `estimate`, `least_gas` is taken to be enough."""
        self.count += 1
        self._tasks.create_task(self._send(call, least_gas, settle, estimate))

    def settle(self, now: int) -> None:
        """Pass finished outcomes to their callbacks. The index is at or past their blocks."""
        finished, self._finished = self._finished, []
        for settle, outcome in finished:
            self.count -= 1
            settle(outcome, now)

    async def _send(self, call: Call, least_gas: int, settle: Settle, estimate: bool) -> None:
        key, enough = uuid.uuid4().hex, None if estimate else least_gas
        outcome: TxReceipt | ChainError
        try:
            outcome = await self.sender.send(call, key, least_gas=least_gas, enough_gas=enough)
            # After a reorg the chain may be shorter than that, and an idle one stays so.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INDEX_TIMEOUT):
                    await self._follower.reach(outcome.block)
        except ChainError as error:
            outcome = error
        await self.sender.forget(key)
        self._finished.append((settle, outcome))
        self._wake()
