"""The keeper's transactions while they are under way, so that its loop never waits for a block."""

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

_MOST_UNDER_WAY = 32
_INDEX_PATIENCE = 30.0


class Outbox:
    def __init__(
        self, sender: Sender, follower: Follower, tasks: asyncio.TaskGroup, wake: Callable[[], None]
    ) -> None:
        self.address = sender.address
        self.sender = sender
        self._follower = follower
        self._tasks = tasks
        self._wake = wake
        self.under_way = 0
        self._answered: list[tuple[Settle, TxReceipt | ChainError]] = []

    @property
    def is_empty(self) -> bool:
        return not self.under_way

    @property
    def is_full(self) -> bool:
        """More would only go stale behind what is waiting."""
        return self.under_way >= _MOST_UNDER_WAY or self.sender.paused is not None

    async def finish_earlier(self) -> None:
        """Wait for what the last process sent, which would otherwise be sent a second time."""
        for key in await self.sender.keys():
            with contextlib.suppress(Rejected):
                await self.sender.send(Call(None, b""), key)
            await self.sender.forget(key)

    def send(self, call: Call, least_gas: int, settle: Settle) -> None:
        self.under_way += 1
        self._tasks.create_task(self._carry(call, least_gas, settle))

    def settle(self, now: int) -> None:
        """Hand over the outcomes that have come. The book is at or past their blocks."""
        answered, self._answered = self._answered, []
        for settle, outcome in answered:
            self.under_way -= 1
            settle(outcome, now)

    async def _carry(self, call: Call, least_gas: int, settle: Settle) -> None:
        key = uuid.uuid4().hex
        outcome: TxReceipt | ChainError
        try:
            outcome = await self.sender.send(call, key, least_gas=least_gas)
            # After a reorg the chain may be shorter than that, and an idle one stays so.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_INDEX_PATIENCE):
                    await self._follower.reach(outcome.block)
        except ChainError as error:
            outcome = error
        await self.sender.forget(key)
        self._answered.append((settle, outcome))
        self._wake()
