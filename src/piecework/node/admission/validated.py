"""What a validator is given, and what it returns."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.cluster.election import LeaderTerm
from piecework.node.errors import ApiError, conflict
from piecework.node.limits import LOOKUPS_AT_ONCE, Caller
from piecework.node.market.job_queries import JobRow
from piecework.node.relay.outbox_queries import FailReason, Operation
from piecework.node.relay.outcomes import OpMined, OpReverted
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
    _callers: Callers
    _lookups: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LOOKUPS_AT_ONCE))

    @asynccontextmanager
    async def reading_chain(self) -> AsyncIterator[Caller]:
        """Charge one RPC call. A request's operations take turns, or it would use up the limit."""
        who = (
            None if self.session is None else partial(self._callers.of_wallet, self.session.address)
        )
        async with self._lookups, self._callers.limits.reading_chain(1, who) as caller:
            yield caller


def relayed(mined: OpMined) -> OpResponse:
    return OpResponse(201, Relayed(tx_hash=mined.tx_hash, block_number=mined.block))


def op_reverted(revert: OpReverted) -> ApiError:
    return ApiError(409, OpRefused(**vars(revert)))


def revert_conflict(revert: OpReverted) -> ApiError:
    return conflict(revert.message or f"The call reverts: {revert.reason}.", revert.reason)


@dataclass(eq=False)
class ValidatedOp:
    """An operation that has passed validation, with what admission and the reply need."""

    operation: Operation
    on_mined: Callable[[OpMined], OpResponse] = relayed
    on_reverted: Callable[[OpReverted], ApiError] = op_reverted
    content: bytes | None = field(default=None, repr=False)
    """The bytes of `operation.blob`, unless they were uploaded before."""
    stored_for: str = ""
    """Whom a settle's result counts against until it is mined."""
    fail_reason: FailReason | None = None
    charge_rate: Callable[[], None] | None = None
    """Charges the signer's rate limit, or raises a 429."""
    after_mined: Callable[[], None] | None = None
    """Adjusts the signer's rate limit once the operation is mined."""
    charged_to: str | None = None
    """The wallet whose sponsored gas it counts as, unless a gas fee pays for it."""
    exemption: str | None = None
    """See `GasCharge.exemption`."""
    will_pay: bool = False
    """For a channel's deposit: its signature outlasts its way to a block."""
    term: LeaderTerm | None = None
    """For an order that a leader makes itself, and may queue only while it leads."""
    is_offered: bool = False
    """For an order that this request, and no earlier copy, offers to its provider."""
    gas_charges: list[str] = field(default_factory=list)
    rpc_calls: list[tuple[int, Caller]] = field(default_factory=list)
    """What it has taken so far of the gas budget, and of the RPC rate limit."""
