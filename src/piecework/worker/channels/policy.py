"""When to claim, close and forget a channel. No I/O."""

from collections.abc import Iterable
from enum import Enum, auto

from piecework.protocol.channels.charges import fee_in
from piecework.protocol.wire.channels import MAX_CLAIM_ROWS
from piecework.worker.channels.account import ChannelAccount

IDLE_SECS = 86_400
# How long an empty channel's record is kept: if it is paid up, and if it still owes. Then a reorg
# or an endpoint that is behind may only be hiding its deposit.
PAID_UP_SECS, OWING_SECS = 3_600, 30 * 86_400
# In quarters of a gas fee: what a claim's transaction and its payout cost, and what a row adds.
_BATCH_QUARTERS, _ROW_QUARTERS = 3, 1


class Due(Enum):
    NOTHING = auto()
    CLAIM = auto()
    CLOSE = auto()
    FINISH_REFUND = auto()
    FORGET = auto()


def exit_deadline(account: ChannelAccount) -> int | None:
    """Return when the payer can first take money back without us, if it has asked to."""
    state, delay = account.latest, account.config.withdraw_delay
    withdrawable_at = state.withdraw_amount and state.withdraw_initiated_at + delay
    return min(filter(None, (withdrawable_at, state.closable_at)), default=None)


def what_is_due(account: ChannelAccount, now: int, claimed_before: int | None) -> Due:
    """Return what a channel needs now. `claimed_before` is the deadline of its last claim."""
    state, idle = account.latest, 0 if account.has_calls else now - account.active_at
    if account.unclaimed and (deadline := exit_deadline(account)):
        is_exposed = state.closable_at or account.total > state.balance - state.withdraw_amount
        # Once at once, and once more after the calls in flight: the node pays for no more.
        if deadline != claimed_before or (is_exposed and not account.has_calls):
            return Due.CLAIM
    if idle >= IDLE_SECS and (account.unclaimed or state.balance > account.total):
        return Due.CLOSE
    if account.has_pending_refund:
        return Due.FINISH_REFUND if account.unclaimed or refund_due(account) else Due.NOTHING
    # The delay is there to let us claim. Once we have, the payer need not wait it out.
    if state.closable_at and not account.has_calls and state.balance > account.total:
        return Due.CLOSE
    kept_for = OWING_SECS if account.total > state.total_claimed else PAID_UP_SECS
    if idle >= kept_for and state.unclaimed == account.confirmed.unclaimed == 0:
        return Due.FORGET
    return Due.NOTHING


def refund_due(account: ChannelAccount) -> int:
    """Return the amount of the refund that has been promised, and that the chain does not show."""
    if account.refund is None or not account.has_pending_refund:
        return 0
    return max(0, account.latest.balance - account.refund.keeps)


def worth_claiming(accounts: Iterable[ChannelAccount], gas_fee: int) -> list[ChannelAccount]:
    """Return the largest claims, if the market's fee on them pays for one batch's gas.

    A channel that its payer is leaving is left out, to save the two claims that the node owes it.
    """

    def quarters(account: ChannelAccount) -> int:
        return 4 * fee_in(account.unclaimed, account.fee_bps) - _ROW_QUARTERS * gas_fee

    staying = (account for account in accounts if not exit_deadline(account))
    rows = [account for account in staying if account.unclaimed and quarters(account) >= 0]
    rows = sorted(rows, key=quarters, reverse=True)[:MAX_CLAIM_ROWS]
    return rows if sum(map(quarters, rows)) >= _BATCH_QUARTERS * gas_fee else []
