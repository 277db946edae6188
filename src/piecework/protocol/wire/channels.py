"""Payment channels in the node's API: the operations that it relays, and its index."""

from typing import Annotated, Literal

from pydantic import Field

from piecework.protocol.channels.signing import (
    MAX_WITHDRAW_DELAY,
    MIN_WITHDRAW_DELAY,
    ChannelConfig,
    ChannelDomains,
)
from piecework.protocol.wire.base import (
    Address,
    Amount,
    Bytes32,
    Hash,
    HexBytes,
    Indexed,
    Int,
    Signature,
    Uint32,
    Wire,
)
from piecework.protocol.wire.base import Rate as Uint128Amount

MAX_CLAIM_ROWS = 100
MAX_COLLECTOR_DATA_BYTES = 1024

FeeBps = Annotated[int, Field(strict=True, ge=0, le=1000)]


class ChannelOffer(Wire):
    """What a worker publishes under `channels` in its identity's evidence."""

    version: Literal[1] = 1
    url: Annotated[str, Field(max_length=2048)] | None = None
    """Where it listens. Without one it is reached through the node."""
    withdraw_delay: Annotated[int, Field(strict=True, ge=MIN_WITHDRAW_DELAY, le=MAX_WITHDRAW_DELAY)]
    """The shortest `withdrawDelay` that it accepts, in seconds."""


class ProviderChannels(ChannelOffer):
    reachable: bool
    """Whether it has a URL, or holds a tunnel to this node now."""


class ChannelContractAddresses(Wire):
    escrow: Address
    collector: Address
    router: Address
    payout_code: Address

    def domains(self, chain_id: int) -> ChannelDomains:
        return ChannelDomains(chain_id, self.escrow, self.router, self.payout_code)


class ChannelFunding(Wire):
    """The router's `Deposit`."""

    provider_id: Uint32
    fee_bps: FeeBps
    config: ChannelConfig
    amount: Uint128Amount
    gas_fee: Uint128Amount


class ChannelDepositOp(ChannelFunding):
    op: Literal["channel_deposit"] = "channel_deposit"
    valid_before: Int
    salt: Bytes32
    signature: Signature
    """The payer's ERC-3009 authorization to the router, for `amount` plus `gas_fee`."""


class ChannelSponsoredDepositOp(ChannelFunding):
    """A stock x402 client's deposit. The gas fee comes out of the provider's earnings."""

    op: Literal["channel_sponsored_deposit"] = "channel_sponsored_deposit"
    collector_data: Annotated[HexBytes, Field(max_length=MAX_COLLECTOR_DATA_BYTES)]
    signature: Signature
    """The operator's `SponsorDeposit`."""


class ClaimRow(Wire):
    config: ChannelConfig
    ceiling: Uint128Amount
    signature: Signature
    """The `Voucher` for `ceiling`."""
    total: Uint128Amount
    """What is claimed from the channel in all."""


class ChannelClaim(Wire):
    rows: Annotated[list[ClaimRow], Field(min_length=1, max_length=MAX_CLAIM_ROWS)]
    signature: Signature
    """The operator's `ClaimBatch`."""


class ChannelClaimOp(ChannelClaim):
    op: Literal["channel_claim"] = "channel_claim"


class ChannelRefundOp(Wire):
    """A cooperative close: the claim, if any, and the refund, in one transaction."""

    op: Literal["channel_refund"] = "channel_refund"
    config: ChannelConfig
    amount: Uint128Amount
    nonce: Int
    signature: Signature
    """The operator's `Refund`."""
    claim: ChannelClaim | None = None
    """One row, for this channel."""


class ChannelRequestCloseOp(Wire):
    op: Literal["channel_request_close"] = "channel_request_close"
    config: ChannelConfig
    signature: Signature
    """The `CloseChannel` of the config's `payer_authorizer`."""


class ChannelCloseOp(Wire):
    """The refund after a request's delay. It needs no signature: only the payer can receive it."""

    op: Literal["channel_close"] = "channel_close"
    config: ChannelConfig


class ChannelPayOutOp(Wire):
    op: Literal["channel_pay_out"] = "channel_pay_out"
    provider_id: Uint32
    fee_bps: FeeBps


class SetPayoutAddressOp(Wire):
    op: Literal["set_payout_address"] = "set_payout_address"
    provider_id: Uint32
    payee: Address
    signature: Signature
    """The present payee's `SetPayoutAddress`."""


ProviderChannelOp = ChannelSponsoredDepositOp | ChannelClaimOp | ChannelRefundOp | ChannelPayOutOp
ChannelOp = (
    ProviderChannelOp
    | ChannelDepositOp
    | ChannelRequestCloseOp
    | ChannelCloseOp
    | SetPayoutAddressOp
)


class IndexedChannel(Wire):
    id: Hash
    provider_id: int
    fee_bps: int
    config: ChannelConfig
    balance: Amount
    """Deposits less refunds and withdrawals. Claims do not lower it."""
    total_claimed: Amount
    withdraw_amount: Amount = 0
    """What a pending withdrawal will take."""
    withdrawable_at: int | None = None
    closable_at: int | None = None
    """When it can be refunded without the provider, once the payer has asked to close it."""


class OneChannel(IndexedChannel, Indexed):
    pass


class ChannelStep(Wire):
    """One transaction of a channel."""

    events: list[str]
    """The names of its logs for this channel. `Settled` is the payout of a claim."""
    block: int
    tx_hash: Hash
    tx_gas: int
    tx_channels: int
    """How many channels share the transaction."""
    gas: int
    """This channel's share."""


class ChannelSteps(Indexed):
    steps: list[ChannelStep]
    next: int | None = None
    """Pass it as `offset` for the next page."""


class ChannelPage(Indexed):
    channels: list[IndexedChannel]
    next: Hash | None = None
    """Pass it as `after` for the next page."""
