"""Validates the operations on payment channels. The leader checks their coverage again, in turn."""

import asyncio
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from piecework.chain.errors import ChainError
from piecework.chain.rpc.clock import ChainClock
from piecework.keys.wallet import signer_of
from piecework.node.admission.rate_limits import SignerRates
from piecework.node.admission.sponsored_gas import EXEMPT_MARGIN_SECS
from piecework.node.admission.validated import ValidatedOp, ValidationContext, op_reverted
from piecework.node.catalog import ProviderEntry
from piecework.node.channels import channel_queries
from piecework.node.channels.coverage import GasCoverage
from piecework.node.channels.errors import no_channels
from piecework.node.channels.operations import claim_args, close_operation, on_channels
from piecework.node.cluster.sync_status import SyncStatus
from piecework.node.db.database import Database
from piecework.node.errors import ApiError, api_error, busy, chain_unreachable, invalid, no_session
from piecework.node.index_view import IndexView
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.outcomes import OpReverted
from piecework.protocol.channels.signing import ChannelConfig, ChannelDomains, deposit_nonce
from piecework.protocol.signing import Domains
from piecework.protocol.wire import channels as wire

_CATCH_UP_SECS = 5


@dataclass(eq=False)
class ChannelOpValidator:
    _channels: ChannelDomains | None
    _domains: Domains
    _database: Database
    _index: IndexView
    _sync: SyncStatus
    _clock: ChainClock
    _outbox: Outbox
    _coverage: GasCoverage
    _rates: SignerRates

    async def validate_deposit(
        self, op: wire.ChannelDepositOp, context: ValidationContext
    ) -> ValidatedOp:
        channels, payer = self._deployed(), op.config.payer
        channel_id = channels.channel_id(op.config)
        if op.amount == 0:
            raise invalid("The amount must be above zero.", param="amount")
        nonce = deposit_nonce(channel_id, op.amount, op.salt)
        payment = (op.amount + op.gas_fee, op.valid_before, nonce)
        digest = self._domains.authorization(payer, channels.router, *payment)
        if signer_of(digest, op.signature) != payer:
            message = "The deposit is not signed by its payer, for this chain and router."
            raise invalid(message, "invalid_payment_signature", "signature")
        args = (channels.router, _deposit(op), op.valid_before, op.salt, op.signature)
        operation = on_channels("channelDeposit", [channel_id], *args)
        return await self._funding(operation, payer, op.valid_before)

    async def validate_sponsored_deposit(
        self, op: wire.ChannelSponsoredDepositOp, context: ValidationContext
    ) -> ValidatedOp:
        channels = self._deployed()
        channel_id = channels.channel_id(op.config)
        digest = channels.sponsor_deposit(channel_id, op.amount, op.gas_fee, op.collector_data)
        self._require_signed(self._session_provider(context, op.provider_id), digest, op.signature)
        args = (channels.router, _deposit(op), op.collector_data, op.signature)
        operation = on_channels("channelSponsoredDeposit", [channel_id], *args)
        valid_before = int.from_bytes(op.collector_data[32:64])  # The second word of its ABI.
        return await self._funding(operation, op.config.payer, valid_before)

    async def validate_claim(
        self, op: wire.ChannelClaimOp, context: ValidationContext
    ) -> ValidatedOp:
        escrow, ids = self._deployed().escrow, self._claimed_ids(op, context)
        return await self._covered(on_channels("channelClaim", ids, escrow, *claim_args(op)))

    async def validate_refund(
        self, op: wire.ChannelRefundOp, context: ValidationContext
    ) -> ValidatedOp:
        channels = self._deployed()
        channel_id = channels.channel_id(op.config)
        if op.claim and self._claimed_ids(op.claim, context) != [channel_id]:
            raise invalid("A refund's claim has one row, for the same channel.", param="claim")
        digest = channels.refund(channel_id, op.nonce, op.amount)
        self._require_signed(self._session_provider(context), digest, op.signature)
        refund = (op.config.values, op.amount, op.nonce, op.signature)
        args = (channels.escrow, refund, op.claim and claim_args(op.claim))
        return await self._covered(on_channels("channelRefund", [channel_id], *args))

    async def validate_request_close(
        self, op: wire.ChannelRequestCloseOp, context: ValidationContext
    ) -> ValidatedOp:
        channels, config = self._deployed(), op.config
        channel_id = channels.channel_id(config)
        signer = signer_of(channels.close_channel(channel_id), op.signature)
        if signer not in (config.payer, config.payer_authorizer):
            raise _bad_signer("the channel's payer or its authorizer")
        if await self._closable_at(config) is not None:
            raise op_reverted(OpReverted("CloseAlreadyRequested"))
        args = (channels.router, config.values, op.signature)
        operation = on_channels("channelRequestClose", [channel_id], *args)
        # A key can sign one request in many ways, and no limit on the queue stops them.
        if not (self._outbox.find(operation) or self._rates.transfers.take(channel_id)):
            raise _too_often("This channel's close is requested")
        return await self._covered(operation, context)

    async def validate_close(
        self, op: wire.ChannelCloseOp, context: ValidationContext
    ) -> ValidatedOp:
        # Anyone may ask, so a request that cannot succeed must not reach the outbox.
        operation = close_operation(self._deployed().channel_id(op.config), op.config)
        if (closable_at := await self._closable_at(op.config)) is None:
            raise op_reverted(OpReverted("CloseNotRequested"))
        with suppress(ChainError):
            if await self._clock.now() < closable_at:
                raise op_reverted(OpReverted("CloseDelayNotElapsed"))
        return await self._covered(operation, context)

    async def validate_pay_out(
        self, op: wire.ChannelPayOutOp, context: ValidationContext
    ) -> ValidatedOp:
        payout = self._deployed().payout_of(op.provider_id, op.fee_bps)
        # Anybody else could use up the payouts that the provider's channels have paid for.
        provider = self._session_provider(context, op.provider_id)
        async with context.reading_chain():
            is_sponsored = await self._coverage.needs_sponsor(payout, op.fee_bps)
        operation = on_channels("channelPayOut", [payout], payout, op.fee_bps, is_sponsored)
        return ValidatedOp(operation, charged_to=provider.operator if is_sponsored else None)

    async def validate_payout_address(
        self, op: wire.SetPayoutAddressOp, context: ValidationContext
    ) -> ValidatedOp:
        args = (self._deployed().router, op.provider_id, op.payee, op.signature)
        if (provider := self._index.catalog.providers.get(op.provider_id)) is None:
            raise op_reverted(OpReverted("UnknownProviderId"))

        def charge_rate() -> None:
            if not self._rates.provider_updates.take(provider.id):
                raise _too_often("This provider's record is changed")

        operation = Operation("setPayoutAddress", args, subject=provider.operator)
        return ValidatedOp(operation, charge_rate=charge_rate, charged_to=provider.operator)

    def _deployed(self) -> ChannelDomains:
        if self._channels is None:
            raise no_channels()
        return self._channels

    async def _funding(self, operation: Operation, payer: str, valid_before: int) -> ValidatedOp:
        """Return a deposit. It counts as sponsored gas until it is mined, and so pays its fee."""

        def charge_rate() -> None:
            if not self._rates.channel_deposits.take(payer):
                raise _too_often("This wallet deposits")

        # One that lapsed on its way would revert, at no cost to its payer.
        will_pay = valid_before >= await self._clock.recent() + EXEMPT_MARGIN_SECS
        return ValidatedOp(operation, charge_rate=charge_rate, charged_to=payer, will_pay=will_pay)

    async def _covered(
        self, operation: Operation, limited_by: ValidationContext | None = None
    ) -> ValidatedOp:
        """Reject what is not paid for. In an outage it is queued, and the leader decides later."""
        try:
            rejection = await self._coverage.rejection(
                operation, partial(self._catch_up, limited_by)
            )
        except (ChainError, TimeoutError):
            # Only a provider's word is taken against the index, or anybody could fill the queue.
            if limited_by is not None:
                raise chain_unreachable() from None
            rejection = None
        if rejection is not None:
            raise op_reverted(rejection)
        return ValidatedOp(operation)

    async def _catch_up(self, limited_by: ValidationContext | None) -> None:
        async with limited_by.reading_chain() if limited_by else nullcontext():
            await asyncio.wait_for(self._sync.catch_up(), _CATCH_UP_SECS)

    async def _closable_at(self, config: ChannelConfig) -> int | None:
        channel_id = self._deployed().channel_id(config)
        row = (await self._database.read(channel_queries.by_id, [channel_id])).get(channel_id)
        return None if row is None else row.status.closable_at

    def _claimed_ids(self, claim: wire.ChannelClaim, context: ValidationContext) -> list[str]:
        """Return the ids of a claim's channels, or raise if it is not the session's provider's."""
        channels = self._deployed()
        ids = [channels.channel_id(row.config) for row in claim.rows]
        if len(set(ids)) < len(ids):
            raise invalid("A claim has one row for each channel.", param="rows")
        entries = [(id_, row.ceiling, row.total) for id_, row in zip(ids, claim.rows, strict=True)]
        provider = self._session_provider(context)
        self._require_signed(provider, channels.claim_batch(entries), claim.signature)
        return ids

    def _session_provider(
        self, context: ValidationContext, provider_id: int | None = None
    ) -> ProviderEntry:
        if context.session is None:
            raise no_session()
        provider = self._index.catalog.provider_of(context.session.address)
        if provider is None or provider_id not in (None, provider.id):
            self._index.require_ready()
            message = "This needs a session of the provider's operator."
            raise api_error(403, "authentication_error", message, "not_the_operator")
        return provider

    def _require_signed(self, provider: ProviderEntry, digest: bytes, signature: bytes) -> None:
        if signer_of(digest, signature) != provider.operator:
            raise _bad_signer(f"the operator of provider {provider.id}")


def _deposit(op: wire.ChannelFunding) -> tuple[Any, ...]:
    return op.provider_id, op.fee_bps, op.config.values, op.amount, op.gas_fee


def _bad_signer(expected: str) -> ApiError:
    message = f"This is not signed by {expected}, for this chain and these contracts."
    return api_error(403, "invalid_op_signature", message, "invalid_signature", "signature")


def _too_often(what: str) -> ApiError:
    return busy(f"{what} too often. Try again in ten seconds.", "transfer_rate", retry_after=10)
