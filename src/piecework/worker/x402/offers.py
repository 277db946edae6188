"""The terms that a 402 offers, the checks of a payment against them, and receipts. No I/O."""

from dataclasses import dataclass
from functools import cached_property

from piecework.keys.wallet import signer_of
from piecework.protocol.channels.messages import Voucher
from piecework.protocol.channels.signing import CANONICAL_ESCROW, ChannelDomains
from piecework.protocol.ids import checksummed, from_hex, to_hex
from piecework.protocol.money import BASIS_POINTS, Fees
from piecework.protocol.payloads import JsonObject
from piecework.protocol.signing import Domains
from piecework.worker.channels.account import ChannelAccount
from piecework.worker.channels.ledger import ChannelTerms
from piecework.worker.x402.wire import SCHEME, PaymentRejected, StockPayment

# How long a client's deposit stays valid.
MAX_TIMEOUT_SECS = 600
MIN_DEPOSIT_GAS_FEES = 10
# What stock clients deposit when they are given no minimum.
_DEPOSIT_CEILINGS = 5


@dataclass(frozen=True)
class StockTerms:
    """What is asked of stock clients while the market's fees stay as they are."""

    channels: ChannelDomains
    token: Domains
    provider: ChannelTerms
    fees: Fees

    @property
    def can_sell(self) -> bool:
        """Whether the escrow is at x402's own address, which stock clients have built in."""
        return self.channels.escrow == CANONICAL_ESCROW

    @property
    def network(self) -> str:
        return f"eip155:{self.channels.chain_id}"

    @cached_property
    def receiver(self) -> str:
        return self.channels.payout_of(self.provider.provider_id, self.fees.fee_bps)

    @property
    def min_deposit(self) -> int:
        return max(1, MIN_DEPOSIT_GAS_FEES * self.fees.gas_fee)

    def amount_for(self, ceiling: int) -> int:
        """Return the most that a call can add to a channel's total.

        It always has room for a gas fee, because an unpaid request does not say who will deposit.
        """
        return ceiling - (-ceiling * self.fees.fee_bps // BASIS_POINTS) + self.fees.gas_fee

    def payment_required(
        self, url: str, amount: int, rejection: PaymentRejected | None, clock_ahead: float
    ) -> JsonObject:
        """Return a PAYMENT-REQUIRED.

        A client dates its deposit by its own clock, and a development chain's may be `clock_ahead`.
        """
        extra = {
            "name": self.token.token_name,
            "version": self.token.token_version,
            "receiverAuthorizer": checksummed(self.receiver),
            "withdrawDelay": self.provider.withdraw_delay,
            "minDeposit": str(max(self.min_deposit, _DEPOSIT_CEILINGS * amount)),
        }
        offer = {
            "scheme": SCHEME,
            "network": self.network,
            "asset": checksummed(self.provider.token),
            "amount": str(amount),
            "payTo": checksummed(self.receiver),
            "maxTimeoutSeconds": MAX_TIMEOUT_SECS
            * (1 + max(0, round(clock_ahead / MAX_TIMEOUT_SECS))),
            "extra": extra | rejection.extra if rejection else extra,
        }
        error = rejection.error if rejection else "Payment required"
        return {"x402Version": 2, "error": error, "resource": {"url": url}, "accepts": [offer]}

    def verify(self, payment: StockPayment) -> Voucher:
        """Return the voucher of a payment on these terms, or raise `PaymentRejected`."""
        config, voucher = payment.config, payment.voucher
        if self.channels.channel_id(config) != voucher.channel_id:
            raise PaymentRejected("channel_id_mismatch", "The voucher is for another channel.")
        for name, given, offered in (
            ("receiver", config.receiver, self.receiver),
            ("receiver_authorizer", config.receiver_authorizer, self.receiver),
            ("token", config.token, self.provider.token),
            ("withdraw_delay", config.withdraw_delay, self.provider.withdraw_delay),
        ):
            if given != offered:
                raise PaymentRejected(f"{name}_mismatch", f"The {name} must be {offered}.")
        signature = from_hex(voucher.signature)
        digest = self.channels.voucher(voucher.channel_id, voucher.max_claimable_amount)
        # Nothing recovers to zero, so this also rejects a channel without an authorizer, whose
        # payer could void its vouchers by gaining code.
        if signer_of(digest, signature) != config.payer_authorizer:
            raise PaymentRejected(
                "voucher_signature", "The channel's payerAuthorizer did not sign the voucher."
            )
        return Voucher(ceiling=voucher.max_claimable_amount, signature=signature)

    def receipt(
        self,
        account: ChannelAccount,
        total: int,
        charged: int | None,
        transaction: str,
        amount: int | None,
    ) -> JsonObject:
        """Return a PAYMENT-RESPONSE. `transaction` and `amount` are a deposit's or a refund's."""
        extra: JsonObject = {} if charged is None else {"chargedAmount": str(charged)}
        return {
            "success": True,
            "payer": checksummed(account.config.payer),
            "network": self.network,
            "transaction": transaction,
            "amount": "" if amount is None else str(amount),
            "extra": extra | {"channelState": _channel_state(account, total)},
        }


def base_for(account: ChannelAccount, amount: int) -> int:
    """Return the total to which a client must add a call's `amount`.

    It is the channel's, unless the sum would be a voucher that others may have. Then it is raised
    until the sum is one above those. Nothing is charged for the difference.
    """
    published = account.published.ceiling if account.published else 0
    return max(account.total, published + 1 - amount)


def correction(account: ChannelAccount, base: int, proof: Voucher | None) -> PaymentRejected:
    """Return the rejection on which a stock client adopts `base`, and reads its balance."""
    extra = {"channelState": _channel_state(account, base)}
    if proof is not None:  # If not, our record was lost, and the chain has the total.
        extra["voucherState"] = {
            "signedMaxClaimable": str(proof.ceiling),
            "signature": to_hex(proof.signature),
        }
    return PaymentRejected(
        "cumulative_amount_mismatch",
        f"Pay again from a total of {base} and a balance of {account.latest.balance}. "
        "A stock client does so if its signer can read the chain.",
        extra,
    )


def proof_of(base: int, *vouchers: Voucher | None) -> Voucher | None:
    """Return the first voucher that shows a client that it has signed for `base`."""
    return next((each for each in vouchers if each and each.ceiling >= base), None)


def _channel_state(account: ChannelAccount, total: int) -> JsonObject:
    state = account.latest
    return {
        "channelId": account.id,
        "balance": str(state.balance),
        "totalClaimed": str(state.total_claimed),
        "withdrawRequestedAt": state.withdraw_initiated_at,
        "refundNonce": str(state.refund_nonce),
        "chargedCumulativeAmount": str(total),
    }
