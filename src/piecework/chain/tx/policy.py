"""What the sender decides: gas, fees, nonces and what a refusal means. No I/O."""

import itertools
import math
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple, Self

from piecework.protocol.money import format_amount

GWEI = 10**9
MAX_TRANSACTION_GAS = 16_777_216  # EIP-7825
# A transaction that is passed over at this many times the market's tip has another trouble.
_MOST_TIMES_THE_MARKET = 10
# A fee cap with less room than this over the base fee may be overtaken within two blocks.
_LEAST_HEADROOM_PERCENT = 25


class GasFees(NamedTuple):
    max_fee: int
    tip: int


_NO_MINIMUM = GasFees(0, 0)


@dataclass(frozen=True, slots=True)
class Policy:
    """Times are in seconds."""

    gas_margin_percent: int = 25
    gas_margin_flat: int = 25_000
    max_fee_per_gas: int = 500 * GWEI
    max_priority_fee_per_gas: int = 100 * GWEI
    confirmations: int | None = None
    """None leaves it to `Depth`."""
    wait_for_confirmations: bool = False
    """Whether `send` returns only then, and not as soon as the transaction is mined."""
    poll_interval: float = 0.5
    resend_after: float = 5.0
    bump_after: float = 20.0
    bump_after_blocks: int = 3
    patience: float = 60.0
    """How long an unknown refusal lasts before it is believed."""
    stuck_after: float = 180.0
    """How long the first in line may stay unmined, for any cause, before that is reported."""
    final_depth: int = 256
    """For endpoints that do not say which block is final."""
    wait_for_funds: bool = True
    """Whether an empty wallet or a base fee above the cap pauses the queue, or fails the send."""
    min_fees: GasFees = _NO_MINIMUM
    """The least that the endpoint accepts, which `FeeLimits` measures."""
    max_tx_fee: int | None = None
    """The most wei that the endpoint allows for gas times fee cap, measured likewise."""

    def for_gas(self, gas: int) -> Self:
        """The policy for one transaction, whose fee cap keeps it within `max_tx_fee`."""
        if self.max_tx_fee is None:
            return self
        return replace(self, max_fee_per_gas=min(self.max_fee_per_gas, self.max_tx_fee // gas))


DEFAULT_POLICY = Policy()


class Rejection(Enum):
    """Why an endpoint did not take a transaction."""

    KNOWN = auto()
    NONCE_USED = auto()
    UNDERPRICED = auto()
    MIN_TIP = auto()
    TX_FEE_CAP = auto()
    NO_FUNDS = auto()
    BUSY = auto()
    INVALID = auto()
    UNRECOGNISED = auto()


# Clients share no error codes. These match messages with everything but their letters removed.
_WORDINGS = {
    Rejection.KNOWN: "alreadyknown|(?<!un)knowntransaction|already(imported|exists|in)",
    Rejection.NONCE_USED: "nonce(is)?toolow|oldnonce|noncehasalreadybeenused",
    Rejection.NO_FUNDS: "insufficient(funds|balance)|exceeds(account)?balance|enoughfunds",
    Rejection.MIN_TIP: "(price|fee|tip)below(configured)?minimum|tipcapminimumneeded",
    Rejection.TX_FEE_CAP: "exceedstheconfiguredcap",
    Rejection.UNDERPRICED: (
        "underpriced|(fee|price)(cap|is)?toolow|lessthanblockbasefee|replacementnotallowed"
        "|couldnotreplace|toolowforthenextblock"
    ),
    Rejection.BUSY: (
        "delegated|inflight|nonce(is)?toohigh|noncegap|pool(is)?full|ratelimit|toomany"
        "|accountlimit|authorityalreadyreserved"
    ),
    Rejection.INVALID: (
        "intrinsicgas|floordatagas|oversized|toolarge|exceedsblockgaslimit|gaslimittoohigh"
        "|initcodesize|invalid(sender|chainid|signature)|typenotsupported"
        "|requiresatleastgas"
    ),
}


def classify(message: str) -> Rejection:
    letters = re.sub("[^a-z]", "", message.lower())
    matches = (refusal for refusal, wording in _WORDINGS.items() if re.search(wording, letters))
    return next(matches, Rejection.UNRECOGNISED)


def with_margin(estimate: int, ceiling: int, policy: Policy) -> int:
    """State can change between an estimate and its block, and unused gas costs nothing."""
    margin = estimate * policy.gas_margin_percent // 100 + policy.gas_margin_flat
    return min(estimate + margin, ceiling)


def market_fees(base_fee: int, tip: int, policy: Policy) -> GasFees:
    """Twice the base fee outlasts six full blocks."""
    tip = max(tip, policy.min_fees.tip)
    max_fee = max(2 * base_fee + tip, policy.min_fees.max_fee)
    return _with_room(capped(GasFees(max_fee, tip), policy), policy)


def capped(fees: GasFees, policy: Policy) -> GasFees:
    max_fee = min(fees.max_fee, policy.max_fee_per_gas)
    return GasFees(max_fee, min(fees.tip, policy.max_priority_fee_per_gas, max_fee))


def _with_room(fees: GasFees, policy: Policy) -> GasFees:
    """A tip that cannot rise allows no replacement, so it goes with the highest fee at once."""
    if outbid(fees).tip > policy.max_priority_fee_per_gas:
        return GasFees(policy.max_fee_per_gas, fees.tip)
    return fees


def can_outbid(fees: GasFees, policy: Policy) -> bool:
    return capped(outbid(fees), policy) == outbid(fees)


def in_gwei(wei: int) -> str:
    return f"{format_amount(wei, 9)} gwei"


def above_the_cap(base_fee: int, policy: Policy) -> str | None:
    if base_fee <= policy.max_fee_per_gas:
        return None
    return (
        f"The chain's base fee of {in_gwei(base_fee)} is above the fee cap of "
        f"{in_gwei(policy.max_fee_per_gas)}: wait, or raise PIECEWORK_MAX_FEE_PER_GAS."
    )


def max_gas(base_fee: int, tip: int, policy: Policy) -> int:
    """The highest gas limit that leaves a useful fee cap within the endpoint's cap on the total."""
    if policy.max_tx_fee is None:
        return MAX_TRANSACTION_GAS
    tip = min(max(tip, policy.min_fees.tip), policy.max_priority_fee_per_gas)
    price = base_fee * (100 + _LEAST_HEADROOM_PERCENT) // 100 + tip
    return min(MAX_TRANSACTION_GAS, policy.max_tx_fee // max(price, 1))


def above_the_tx_fee_cap(gas: int, base_fee: int, tip: int, policy: Policy) -> str | None:
    if policy.max_tx_fee is None or gas <= max_gas(base_fee, tip, policy):
        return None
    return (
        f"At a base fee of {in_gwei(base_fee)}, a transaction of {gas:,} gas would pass the RPC "
        f"endpoint's cap on its fee, {format_amount(policy.max_tx_fee, 18)} of the native coin: "
        "wait, raise the endpoint's --rpc.txfeecap, or use another endpoint."
    )


def below_the_minimum_tip(policy: Policy) -> str | None:
    if policy.min_fees.tip <= policy.max_priority_fee_per_gas:
        return None
    return (
        f"The RPC endpoint requires a tip of {in_gwei(policy.min_fees.tip)}, above the cap of "
        f"{in_gwei(policy.max_priority_fee_per_gas)}: raise PIECEWORK_MAX_PRIORITY_FEE_PER_GAS, "
        "or use another endpoint."
    )


def outbid(fees: GasFees) -> GasFees:
    """Fees at which a pool replaces `fees`: it wants both at least 10% higher."""
    return GasFees(fees.max_fee * 9 // 8 + 1, fees.tip * 9 // 8 + 1)


def bumped(fees: GasFees, market: GasFees, policy: Policy) -> GasFees | None:
    """The next version's fees, or None if a replacement would pass a cap or be of no use."""
    least = outbid(fees)
    generous = least.tip > max(_MOST_TIMES_THE_MARKET * market.tip, GWEI)
    if not can_outbid(fees, policy) or (generous and fees.max_fee >= market.max_fee):
        return None
    return _with_room(
        GasFees(max(least.max_fee, market.max_fee), max(least.tip, market.tip)), policy
    )


def free_nonce(chain_nonce: int, held: Container[int]) -> int:
    """The lowest nonce that nothing holds, so that a hole is filled before the queue grows."""
    return next(nonce for nonce in itertools.count(chain_nonce) if nonce not in held)


@dataclass(slots=True)
class Progress:
    """What has happened to an unmined transaction. Times are from a monotonic clock."""

    priced_at: float
    priced_in_block: int | None = None
    offered_at: float = -math.inf
    refusal: Rejection | None = None
    refused_since: float | None = None
    stuck_because: str | None = None
    """Set while a rejection lasts that the sender has no cure for."""
    cancelled_at: float = -math.inf
    first_in_line_at: float | None = None


class ChainView(NamedTuple):
    head: int
    base_fee: int
    nonce: int
    """How many of our key's transactions are mined."""


class Step(Enum):
    WAIT = auto()
    RESEND = auto()
    BUMP = auto()
    FIND_WHO_USED_THE_NONCE = auto()


def next_step(
    nonce: int, fees: GasFees, progress: Progress, chain: ChainView, now: float, policy: Policy
) -> Step:
    """What to do about a transaction for which no receipt has been seen."""
    if nonce < chain.nonce:
        return Step.FIND_WHO_USED_THE_NONCE
    if can_outbid(fees, policy) and is_too_cheap(nonce, fees, progress, chain, now, policy):
        return Step.BUMP
    return Step.RESEND if is_due_again(progress, now, policy) else Step.WAIT


def is_due_again(progress: Progress, now: float, policy: Policy) -> bool:
    return now - progress.offered_at >= policy.resend_after


def is_too_cheap(
    nonce: int, fees: GasFees, progress: Progress, chain: ChainView, now: float, policy: Policy
) -> bool:
    if progress.refusal is Rejection.NO_FUNDS:
        return False
    # Higher fees do nothing for a transaction that waits for an earlier one.
    is_first = nonce == chain.nonce
    return fees.max_fee < chain.base_fee or (
        is_first and _is_passed_over(progress, chain, now, policy)
    )


def _is_passed_over(progress: Progress, chain: ChainView, now: float, policy: Policy) -> bool:
    if now - progress.priced_at < policy.bump_after:
        return False
    if progress.refusal is not None:
        return progress.refusal in (
            Rejection.UNDERPRICED,
            Rejection.MIN_TIP,
            Rejection.UNRECOGNISED,
        )
    since = chain.head if progress.priced_in_block is None else progress.priced_in_block
    return chain.head - since >= policy.bump_after_blocks
