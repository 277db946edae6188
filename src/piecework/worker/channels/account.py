"""One channel's account: what it has been charged, and how much more it can pay. No I/O."""

from dataclasses import dataclass
from typing import NamedTuple

from piecework.chain.registries.channels import ChannelState
from piecework.protocol.channels.charges import with_fee
from piecework.protocol.channels.messages import Voucher
from piecework.protocol.channels.signing import ChannelConfig
from piecework.protocol.money import BASIS_POINTS

UNFUNDED = ChannelState(0, 0, 0, 0, 0, 0, 0)


class SignedRefund(NamedTuple):
    """A refund that the operator has signed. It has no deadline, and only its nonce retires it."""

    nonce: int
    keeps: int
    """The channel's balance after it."""


@dataclass(eq=False)
class ChannelAccount:
    id: str
    config: ChannelConfig
    fee_bps: int
    active_at: int
    """The chain's time at its last call or deposit."""
    charged: int = 0
    """The sum of its calls' charges, without the market's fee."""
    gross: int = 0
    """The sum of the charges that get no fee on top, such as an x402 deposit's gas fee."""
    voucher: Voucher | None = None
    """The highest so far."""
    refund: SignedRefund | None = None
    is_stock: bool = False
    """A stock x402 client's. Its vouchers alone admit calls, so no session may use it."""
    published: Voucher | None = None
    """A stock client's highest voucher that others may have seen. None up to it pays again."""

    # The rest is not saved.
    latest: ChannelState = UNFUNDED
    confirmed: ChannelState = UNFUNDED
    read_at: float | None = None
    """When the two states were read, on the monotonic clock."""
    in_flight: int = 0
    """The sum of the ceilings of the calls that are running."""
    is_refunding: bool = False

    @property
    def total(self) -> int:
        """What the payer owes in all."""
        return with_fee(self.charged, self.fee_bps) + self.gross

    @property
    def committed(self) -> int:
        """What the total would be if every call in flight cost its ceiling."""
        return with_fee(self.charged + self.in_flight, self.fee_bps) + self.gross

    @property
    def has_calls(self) -> bool:
        return bool(self.in_flight)

    @property
    def claimable(self) -> int:
        """The highest total that the escrow would accept a claim for."""
        ceiling = self.voucher.ceiling if self.voucher else 0
        return min(self.total, ceiling, self.latest.balance)

    @property
    def unclaimed(self) -> int:
        return max(0, self.claimable - self.latest.total_claimed)

    @property
    def has_pending_refund(self) -> bool:
        return self.refund is not None and self.latest.refund_nonce <= self.refund.nonce

    def spendable(self, unconfirmed_risk: int) -> int:
        """Return how high the total may go, counting that much of unconfirmed deposits."""
        return min(self._kept(self.latest), self._kept(self.confirmed) + unconfirmed_risk)

    def observe(self, latest: ChannelState, confirmed: ChannelState) -> None:
        """Take in the chain's view of the channel."""
        self.latest, self.confirmed = latest, confirmed
        if self.refund is not None and confirmed.refund_nonce > self.refund.nonce:
            self.refund = None
        if latest.total_claimed > self.total:
            # Our record is lost or old. What was claimed has been earned, and cannot pay again.
            billed = latest.total_claimed - self.gross
            self.charged = ((billed + 1) * BASIS_POINTS - 1) // (BASIS_POINTS + self.fee_bps)
            self.gross += latest.total_claimed - self.total

    def _kept(self, state: ChannelState) -> int:
        """Return the balance that nobody can take back without a new delay."""
        kept = state.balance - state.withdraw_amount
        if self.refund is not None and state.refund_nonce <= self.refund.nonce:
            kept = min(kept, self.refund.keeps)
        return max(kept, state.total_claimed)
