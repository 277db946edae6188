"""An operation that has passed its checks and is about to enter the outbox."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from piecework.node.app import Node
from piecework.node.auth.credentials import SessionOwner
from piecework.node.cluster.election import LeaderTerm
from piecework.node.errors import ApiError, conflict
from piecework.node.limits import LOOKUPS_AT_ONCE, Caller
from piecework.node.market.job_queries import JobRow
from piecework.node.relay.calls import Declined, Landed
from piecework.node.relay.outbox_queries import FailReason, Operation
from piecework.protocol.wire.base import Wire
from piecework.protocol.wire.ops import OpRefused, Relayed


@dataclass(frozen=True)
class OpResponse:
    status: int
    body: Wire


@dataclass(frozen=True)
class ValidationContext:
    """What is looked up once for all the operations of a request."""

    session: SessionOwner | None
    jobs: Mapping[str, JobRow]
    _turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LOOKUPS_AT_ONCE))

    @asynccontextmanager
    async def reading_chain(self, node: Node) -> AsyncIterator[Caller]:
        """For one call. A request's operations take turns, or they would fill the room."""
        who = None if self.session is None else partial(node.caller, self.session.address)
        async with self._turns, node.limits.reading_chain(1, who) as caller:
            yield caller


def relayed(landed: Landed) -> OpResponse:
    return OpResponse(201, Relayed(tx_hash=landed.tx_hash, block_number=landed.block))


def op_refused(declined: Declined) -> ApiError:
    return ApiError(409, OpRefused(**vars(declined)))


def chain_refused(declined: Declined) -> ApiError:
    return conflict(declined.message or f"The chain refuses: {declined.reason}.", declined.reason)


@dataclass(frozen=True, eq=False)
class ValidatedOp:
    operation: Operation
    on_landed: Callable[[Landed], OpResponse] = relayed
    on_declined: Callable[[Declined], ApiError] = op_refused
    content: bytes | None = field(default=None, repr=False)
    """The bytes of `operation.blob`, unless they were uploaded before."""
    stored_for: str = ""
    """Whom a settle's result counts against until it lands."""
    fail_reason: FailReason | None = None
    toll: Callable[[], None] | None = None
    """Takes from the signer's allowance, or raises a `ApiError`."""
    tally: Callable[[], None] | None = None
    """Adjusts the signer's allowance once the operation has landed."""
    charged_to: str | None = None
    """The wallet that its gas is advanced to, unless a gas fee pays for it."""
    exemption: str | None = None
    """See `Advance.exemption`."""
    term: LeaderTerm | None = None
    """For an order that a leader makes itself, and may queue only while it leads."""
    advances: list[str] = field(default_factory=list)
    rpc_calls: list[tuple[int, Caller]] = field(default_factory=list)
    """What it has taken so far of the gas budget, and of the ration of RPC calls."""
