"""What all of a client's channels share."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from piecework.client.channels.deposits import Depositor
from piecework.client.channels.dialling import Dialler
from piecework.client.channels.ledger import NodeLedger
from piecework.client.channels.store import ChannelRecord, ChannelRecordStore
from piecework.client.routing.router import Router
from piecework.nodeapi import NodeClient
from piecework.protocol.channels.messages import Attach
from piecework.protocol.errors import PieceworkError
from piecework.protocol.wire.channels import ChannelRequestCloseOp
from piecework.runtime.tasks import cancel_all

# How long a closing client waits for its deposits and close requests to be mined.
CLOSE_SECS = 15


@dataclass
class ChannelContext:
    node: NodeClient
    ledger: NodeLedger
    store: ChannelRecordStore
    dialler: Dialler
    depositor: Depositor
    decimals: int
    patience: float
    deposit: int
    max_in_flight: int
    router: Router
    _tasks: set[asyncio.Task[None]] = field(default_factory=set)

    @property
    def voucher_step(self) -> int:
        """How far a voucher is signed beyond need, so that most calls need none: 0.001 token."""
        return int(10**self.decimals // 1000)

    def attach_message(self, record: ChannelRecord, session_id: bytes) -> Attach:
        signature = self.node.wallet.sign(self.ledger.domains.attach(record.id, session_id))
        return Attach(config=record.config, fee_bps=record.fee_bps, signature=signature)

    async def request_close(self, record: ChannelRecord) -> None:
        """Have the node start the exit that needs no provider."""
        signature = self.node.wallet.sign(self.ledger.domains.close_channel(record.id))
        await self.node.relay(ChannelRequestCloseOp(config=record.config, signature=signature))

    async def abandon(self, record: ChannelRecord) -> None:
        """Start the return of a channel's deposit, unless it is back or on its way."""
        state = await self.ledger.state_of(record.id)
        if state.unclaimed and not state.closable_at:
            await self.request_close(record)

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that the next command or client would do again if it failed."""

        async def run() -> None:
            with suppress(PieceworkError):
                await work

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def close(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSE_SECS)
        await cancel_all(self._tasks)
        await self.dialler.close()
        self.store.close()
