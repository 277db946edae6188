"""The sender's settings, and the gas limits and fees that follow from them. No I/O."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from piecework.protocol.money import format_amount

GWEI = 10**9
# The gas of a plain transfer, which every transaction pays before its data and its code.
INTRINSIC_GAS = 21_000
MAX_TRANSACTION_GAS = 16_777_216  # EIP-7825
# A fee cap with less room than this over the base fee may be overtaken within two blocks.
_LEAST_HEADROOM_PERCENT = 25


class GasFees(NamedTuple):
    max_fee: int
    tip: int


_NO_MINIMUM = GasFees(0, 0)


@dataclass(frozen=True, slots=True)
class Policy:
    """How a sender prices, retries and confirms. Times are in seconds."""

    gas_margin_percent: int = 25
    gas_margin_flat: int = 25_000
    max_fee_per_gas: int = 500 * GWEI
    max_priority_fee_per_gas: int = 100 * GWEI
    confirmations: int | None = None
    """None leaves it to `Confirmations`."""
    wait_for_confirmations: bool = False
    """Whether `send` returns only then, and not as soon as the transaction is mined."""
    poll_interval: float = 0.5
    reuse_readings_for: float = 0.0
    """How long a reading of the tip and the nonce serves. Zero suits a key that others use too."""
    resend_after: float = 5.0
    bump_after: float = 20.0
    bump_after_blocks: int = 3
    patience: float = 60.0
    """How long an unknown rejection lasts before it is believed."""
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
    nonce: int | None = None
    """For a sender of one transaction, the only nonce to use. If it is taken, the send fails."""

    def for_gas(self, gas: int) -> Self:
        """Return the policy for one transaction, whose fee cap keeps it within `max_tx_fee`."""
        if self.max_tx_fee is None:
            return self
        return replace(self, max_fee_per_gas=min(self.max_fee_per_gas, self.max_tx_fee // gas))


DEFAULT_POLICY = Policy()


def with_margin(estimate: int, ceiling: int, policy: Policy) -> int:
    """Return a gas limit. State can change after an estimate, and unused gas costs nothing."""
    margin = estimate * policy.gas_margin_percent // 100 + policy.gas_margin_flat
    return min(estimate + margin, ceiling)


def market_fees(base_fee: int, tip: int, policy: Policy) -> GasFees:
    """Return the fees for a new transaction. Twice the base fee outlasts six full blocks."""
    tip = max(tip, policy.min_fees.tip)
    max_fee = max(2 * base_fee + tip, policy.min_fees.max_fee)
    return with_room(capped(GasFees(max_fee, tip), policy), policy)


def capped(fees: GasFees, policy: Policy) -> GasFees:
    max_fee = min(fees.max_fee, policy.max_fee_per_gas)
    return GasFees(max_fee, min(fees.tip, policy.max_priority_fee_per_gas, max_fee))


def with_room(fees: GasFees, policy: Policy) -> GasFees:
    """Raise the fee cap to the maximum if the tip can rise no more, and so cannot be bumped."""
    if outbid(fees).tip > policy.max_priority_fee_per_gas:
        return GasFees(policy.max_fee_per_gas, fees.tip)
    return fees


def can_outbid(fees: GasFees, policy: Policy) -> bool:
    return capped(outbid(fees), policy) == outbid(fees)


def in_gwei(wei: int) -> str:
    return f"{format_amount(wei, 9)} gwei"


def above_the_cap(base_fee: int, policy: Policy) -> str | None:
    """Return an error message if the base fee is above the operator's fee cap."""
    if base_fee <= policy.max_fee_per_gas:
        return None
    return (
        f"The chain's base fee of {in_gwei(base_fee)} is above the fee cap of "
        f"{in_gwei(policy.max_fee_per_gas)}: wait, or raise PIECEWORK_MAX_FEE_PER_GAS."
    )


def max_gas(base_fee: int, tip: int, policy: Policy) -> int:
    """Return the highest gas limit that leaves a useful fee cap within `max_tx_fee`."""
    if policy.max_tx_fee is None:
        return MAX_TRANSACTION_GAS
    tip = min(max(tip, policy.min_fees.tip), policy.max_priority_fee_per_gas)
    price = base_fee * (100 + _LEAST_HEADROOM_PERCENT) // 100 + tip
    return min(MAX_TRANSACTION_GAS, policy.max_tx_fee // max(price, 1))


def above_the_tx_fee_cap(gas: int, base_fee: int, tip: int, policy: Policy) -> str | None:
    """Return an error message if the total fee would be above the endpoint's cap."""
    if policy.max_tx_fee is None or gas <= max_gas(base_fee, tip, policy):
        return None
    return (
        f"At a base fee of {in_gwei(base_fee)}, a transaction of {gas:,} gas would pass the RPC "
        f"endpoint's cap on its fee, {format_amount(policy.max_tx_fee, 18)} of the native "
        "currency: wait, raise the endpoint's --rpc.txfeecap, or use another endpoint."
    )


def below_the_minimum_tip(policy: Policy) -> str | None:
    """Return an error message if the tip cap is below the endpoint's minimum."""
    if policy.min_fees.tip <= policy.max_priority_fee_per_gas:
        return None
    return (
        f"The RPC endpoint requires a tip of {in_gwei(policy.min_fees.tip)}, above the cap of "
        f"{in_gwei(policy.max_priority_fee_per_gas)}: raise PIECEWORK_MAX_PRIORITY_FEE_PER_GAS, "
        "or use another endpoint."
    )


def outbid(fees: GasFees) -> GasFees:
    """Return the fees that replace `fees` in a pool, which wants both at least 10% higher."""
    return GasFees(fees.max_fee * 9 // 8 + 1, fees.tip * 9 // 8 + 1)
