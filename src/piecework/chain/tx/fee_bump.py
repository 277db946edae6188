"""Decides when an unmined transaction is rebroadcast or has its fees bumped, and by how much."""

import math
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from piecework.chain.tx.policy import GWEI, GasFees, Policy, can_outbid, outbid, with_room
from piecework.chain.tx.rejections import Rejection

# A transaction that is passed over at this many times the market's tip has another trouble.
_MOST_TIMES_THE_MARKET = 10


@dataclass(slots=True)
class Progress:
    """What has happened to an unmined transaction. Times are from a monotonic clock."""

    priced_at: float
    priced_in_block: int | None = None
    broadcast_at: float = -math.inf
    rejection: Rejection | None = None
    rejected_since: float | None = None
    stuck_because: str | None = None
    """Set while a rejection lasts that the sender has no remedy for."""
    cancelled_at: float = -math.inf
    first_in_line_at: float | None = None


class ChainView(NamedTuple):
    head: int
    base_fee: int
    nonce: int
    """How many of our key's transactions are mined."""


class NextAction(Enum):
    WAIT = auto()
    RESEND = auto()
    BUMP = auto()
    FIND_WHO_USED_THE_NONCE = auto()


def next_action(
    nonce: int, fees: GasFees, progress: Progress, chain: ChainView, now: float, policy: Policy
) -> NextAction:
    """Return what to do about a transaction for which no receipt has been seen."""
    if nonce < chain.nonce:
        return NextAction.FIND_WHO_USED_THE_NONCE
    if can_outbid(fees, policy) and is_too_cheap(nonce, fees, progress, chain, now, policy):
        return NextAction.BUMP
    return NextAction.RESEND if is_due_again(progress, now, policy) else NextAction.WAIT


def is_due_again(progress: Progress, now: float, policy: Policy) -> bool:
    return now - progress.broadcast_at >= policy.resend_after


def is_too_cheap(
    nonce: int, fees: GasFees, progress: Progress, chain: ChainView, now: float, policy: Policy
) -> bool:
    """Return whether its fees are what keeps a transaction from being mined."""
    if progress.rejection is Rejection.NO_FUNDS:
        return False
    # Higher fees do nothing for a transaction that waits for an earlier one.
    is_first = nonce == chain.nonce
    return fees.max_fee < chain.base_fee or (
        is_first and _is_passed_over(progress, chain, now, policy)
    )


def _is_passed_over(progress: Progress, chain: ChainView, now: float, policy: Policy) -> bool:
    if now - progress.priced_at < policy.bump_after:
        return False
    if progress.rejection is not None:
        return progress.rejection in (
            Rejection.UNDERPRICED,
            Rejection.MIN_TIP,
            Rejection.UNRECOGNISED,
        )
    since = chain.head if progress.priced_in_block is None else progress.priced_in_block
    return chain.head - since >= policy.bump_after_blocks


def bumped(fees: GasFees, market: GasFees, policy: Policy) -> GasFees | None:
    """Return the next version's fees, or None if a replacement would pass a cap or be of no use."""
    least = outbid(fees)
    generous = least.tip > max(_MOST_TIMES_THE_MARKET * market.tip, GWEI)
    if not can_outbid(fees, policy) or (generous and fees.max_fee >= market.max_fee):
        return None
    return with_room(
        GasFees(max(least.max_fee, market.max_fee), max(least.tip, market.tip)), policy
    )
