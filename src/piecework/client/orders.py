"""Signs an order, and checks a quote against our own arithmetic. No I/O."""

from dataclasses import asdict, dataclass, field

from piecework.keys.wallet import Wallet
from piecework.nodeapi import BadAnswer
from piecework.protocol.ids import cid_of
from piecework.protocol.jobs import MAX_EXPIRY, Order
from piecework.protocol.money import MAX_FEE_BPS, Fees
from piecework.protocol.signing import Domains
from piecework.protocol.wire.orders import Authorization, Quote, Submission

# Our reading of the chain's clock may run a little ahead of the block that posts the order.
MAX_LIFETIME = MAX_EXPIRY - 60
DEFAULT_LIFETIME = 3_600


@dataclass(frozen=True)
class Draft:
    """A sealed task and its terms, not yet signed. However often it is posted, it is one job."""

    job_id: str
    order: Order
    fees: Fees
    prepaid: bool
    container: bytes = field(repr=False)

    @property
    def escrow(self) -> int:
        """The most that the job can cost, at the fees that it was drafted under."""
        return self.fees.escrow_for(self.order.cap)


@dataclass(frozen=True)
class Submitted:
    """A job that is on chain."""

    job_id: str
    provider_id: int
    escrow: int
    tx_hash: str | None
    """None if the node's response was lost. The receipt has it."""


def default_lifetime(sla: int) -> int:
    """Return the seconds for which an order waits for its claim."""
    return min(max(sla, DEFAULT_LIFETIME), MAX_LIFETIME)


def sign(draft: Draft, wallet: Wallet, domains: Domains) -> Submission:
    order, task_cid = draft.order, cid_of(draft.container)
    if draft.prepaid:
        digest, auth_sig = domains.prepaid_order(order, task_cid, draft.escrow), None
    else:
        digest = domains.order(order, task_cid)
        payment = domains.payment(wallet.address, draft.job_id, draft.escrow, order.expires_at)
        auth_sig = wallet.sign(payment)
    return Submission(
        **asdict(order),
        owner=wallet.address,
        job_id=draft.job_id,
        signature=wallet.sign(digest),
        task_cid=task_cid,
        amount=draft.escrow,
        auth_sig=auth_sig,
        prepaid=draft.prepaid,
        container=draft.container,
    )


def checked_fees(fee_bps: int, gas_fee: int) -> Fees:
    if not 0 <= fee_bps <= MAX_FEE_BPS:
        raise BadAnswer(f"The node names a fee of {fee_bps} bps, which the contract cannot have.")
    return Fees(fee_bps, gas_fee)


def fees_of_quote(quote: Quote, draft: Draft, domains: Domains) -> Fees:
    """Return the quote's fees, if the rest of it follows from them and from our order."""
    fees, cap = checked_fees(quote.fee_bps, quote.gas_fee), draft.order.cap
    escrow = fees.escrow_for(cap)
    expected = {
        "cap": cap,
        "fee": fees.fee_on(cap),
        "amount": escrow,
        "authorization": Authorization.of(domains, draft.job_id, escrow, draft.order.expires_at),
    }
    for member, value in expected.items():
        if getattr(quote, member) != value:
            raise BadAnswer(f"The node's quote has a wrong {member}, so it was not signed.")
    return fees
