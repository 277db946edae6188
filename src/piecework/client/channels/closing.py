"""Finds a key's channels, and gets their deposits back."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from piecework.chain.registries.channels import ChannelState
from piecework.client.channels.channel import ATTACH_SECS, Channel
from piecework.client.channels.connection import Connection
from piecework.client.channels.context import ChannelContext
from piecework.client.channels.ledger import ChainLedger
from piecework.client.channels.store import ChannelRecord
from piecework.client.direct import DirectCalls
from piecework.client.errors import CallFailed
from piecework.client.retries import retry_deadline, waits
from piecework.nodeapi import OpRejected, OutcomeUnknown
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.stages import Stage, stage_of
from piecework.protocol.errors import PieceworkError
from piecework.protocol.wire.channels import ChannelCloseOp
from piecework.protocol.wire.discovery import OneProvider
from piecework.runtime.retry import retry

# How long a provider has to refund, before the channel is closed without it.
REFUND_SECS = 60
_VISIBLE_SECS = 10


@dataclass(frozen=True)
class ChannelStatus:
    """One channel, with amounts in atomic units."""

    id: str
    provider_id: int
    payer: str
    state: Stage
    spent: int
    """What has been claimed, or charged as far as this machine knows."""
    remaining: int
    """What would come back if it were closed now."""
    refund_at: int | None
    """When a closing channel's deposit can come back, in the chain's time."""
    refunded: int = 0
    """What closing it has just returned."""


class ChannelRefunder:
    """Closes channels. With `direct`, it needs no node: the wallet sends its own transactions."""

    def __init__(self, context: ChannelContext, direct: DirectCalls | None) -> None:
        self._context = context
        self._ledger = context.ledger
        self._direct = direct

    async def find(self, held: dict[str, Channel]) -> list[tuple[ChannelRecord, ChannelState]]:
        """Return every channel that was ever funded for this key."""
        ledger, key = self._ledger, self._context.node.wallet.address
        found = None
        try:
            found = None if self._direct else await ledger.indexed_channels(key)
        except PieceworkError:
            if not isinstance(ledger, ChainLedger):
                raise
        if found is None:
            assert isinstance(ledger, ChainLedger)
            found = await ledger.logged_channels(key)
        known = (*found, *self._context.store.records(), *(each.record for each in held.values()))
        records = {record.id: record for record in known}
        states = await ledger.states_of(list(records))
        return [(records[each], state) for each, state in states.items() if state.deposits]

    async def close(
        self, record: ChannelRecord, before: ChannelState, held: Channel | None
    ) -> ChannelStatus:
        """Return once the deposit is back, or once the time of its return is set."""
        channel = held or Channel(self._context, self._context.store.record(record.id) or record)
        self._context.store.retire(record.id)  # So that a process which holds it lets go.
        state = before
        # Also during the delay, since a provider that never saw the channel will not end it.
        is_due = state.closable_at and await self._ledger.now() >= state.closable_at
        if state.unclaimed and not is_due and not self._direct:
            with suppress(PieceworkError):
                await self._ask_provider(channel)
                state = await self._once(record, lambda state: not state.unclaimed)
        if state.unclaimed and not state.closable_at:
            state = await self._exit(record, self._request, lambda state: state.closable_at > 0)
        if state.unclaimed and await self._ledger.now() >= state.closable_at:
            state = await self._exit(record, self._refund, lambda state: not state.unclaimed)
        await channel.end_as(state)
        return status_of(record, state, refunded=before.balance - state.balance)

    async def _ask_provider(self, channel: Channel) -> None:
        context, record = self._context, channel.record
        if record.config.payer_authorizer != context.node.wallet.address:
            raise PieceworkError("Only the key that signs its vouchers can attach a channel.")
        path = f"/evm/providers/{record.provider_id}"
        offer = (await context.node.get(path, OneProvider)).channels
        waits.debug("Waiting for provider %d to refund a channel.", record.provider_id)
        url = offer.url if offer else None
        session, operator = await context.dialler.connect(record.provider_id, url)
        connection = Connection(session, record.provider_id, operator)

        async def attempt() -> None:
            try:
                await connection.attach(context.attach_message(record, session.id), ATTACH_SECS)
            except CallFailed as failure:
                if failure.code != "channel_closing":
                    raise
            await connection.close_channel(REFUND_SECS)

        try:
            await retry(attempt, when=_is_retryable, timeout=min(context.patience, _VISIBLE_SECS))
        finally:
            await connection.close()

    async def _exit(
        self,
        record: ChannelRecord,
        send: Callable[[ChannelRecord], Awaitable[None]],
        is_done: Callable[[ChannelState], bool],
    ) -> ChannelState:
        """Take one step of the exit, which the provider or the node may just have taken too."""
        failure: PieceworkError = OutcomeUnknown(f"Channel {record.id} is unchanged. Try again.")
        try:
            await send(record)
        except (OpRejected, OutcomeUnknown) as error:
            failure = error
        state = await self._once(record, lambda state: is_done(state) or not state.unclaimed)
        if state.unclaimed and not is_done(state):
            raise failure
        return state

    async def _request(self, record: ChannelRecord) -> None:
        if self._direct and isinstance(self._ledger, ChainLedger):
            router = self._ledger.contracts.router
            await self._direct.send(router.call("requestClose", record.config.values, b""))
        else:
            await self._context.request_close(record)

    async def _refund(self, record: ChannelRecord) -> None:
        if self._direct and isinstance(self._ledger, ChainLedger):
            payout = self._ledger.contracts.payout_at(record.config.receiver)
            await self._direct.send(payout.call("close", record.config.values))
        else:
            await self._context.node.relay(ChannelCloseOp(config=record.config))

    async def _once(
        self, record: ChannelRecord, shows: Callable[[ChannelState], bool]
    ) -> ChannelState:
        """Return the state once it `shows` a transaction, or after a short wait if it does not."""
        deadline = retry_deadline(min(self._context.patience, _VISIBLE_SECS))
        while not shows(state := await self._ledger.state_of(record.id)):
            if not await deadline.sleep():
                break
        return state


def status_of(record: ChannelRecord, state: ChannelState, refunded: int = 0) -> ChannelStatus:
    charged = with_fee(record.charged, record.fee_bps)
    spent = min(max(state.total_claimed, charged), state.balance)
    refund_at = state.closable_at if state.unclaimed and state.closable_at else None
    return ChannelStatus(
        id=record.id,
        provider_id=record.provider_id,
        payer=record.config.payer,
        state=stage_of(state.unclaimed, state.closable_at),
        spent=spent,
        remaining=state.balance - spent,
        refund_at=refund_at,
        refunded=refunded,
    )


def _is_retryable(error: PieceworkError) -> bool:
    return isinstance(error, CallFailed) and (error.retryable or error.code == "superseded")
