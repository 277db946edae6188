"""What a job costs, in atomic token units, and the parsing and formatting of amounts."""

import re
from dataclasses import dataclass

from piecework.protocol.errors import InvalidInput

NATIVE_DECIMALS = 18
RATE_SCALE = 1_000_000
BASIS_POINTS = 10_000
MAX_FEE_BPS = 1_000
# The largest escrow that a client signs unless it is told otherwise, in whole tokens.
DEFAULT_MAX_JOB_COST = "1"

# 78 digits hold any uint256. The bound keeps `int()` cheap on hostile input.
AMOUNT_PATTERN = r"^(0|[1-9][0-9]{0,77})(\.[0-9]{1,78})?$"


@dataclass(frozen=True, slots=True)
class Fees:
    """The protocol's share and the flat gas fee. A job keeps those of the moment it was posted."""

    fee_bps: int
    gas_fee: int

    def fee_on(self, amount: int) -> int:
        return amount * self.fee_bps // BASIS_POINTS

    def escrow_for(self, cap: int) -> int:
        return cap + self.fee_on(cap) + self.gas_fee


@dataclass(frozen=True, slots=True)
class Payout:
    """Where a claimed job's escrow goes when the job ends."""

    provider: int
    treasury: int
    client: int


def price(rate_in: int, units_in: int, rate_out: int, units_out: int) -> int:
    """Return the price of these units at these rates: rounded up, and never zero."""
    return max(1, -(-(rate_in * units_in + rate_out * units_out) // RATE_SCALE))


def settlement(cap: int, charge: int, fees: Fees) -> Payout:
    """Return the payout of a job that settles for `charge`."""
    treasury = fees.fee_on(charge) + fees.gas_fee
    return Payout(charge, treasury, fees.escrow_for(cap) - charge - treasury)


def refund(cap: int, fees: Fees) -> Payout:
    """Return the payout of a job that was failed or reclaimed."""
    return Payout(0, fees.gas_fee, fees.escrow_for(cap) - fees.gas_fee)


def parse_amount(text: str, decimals: int) -> int:
    """Convert whole tokens, such as "0.03", to atomic units. Never rounds."""
    if not re.fullmatch(AMOUNT_PATTERN, text):
        raise InvalidInput('An amount is written in whole tokens, like "12" or "0.03".')
    whole, _, fraction = text.partition(".")
    if len(fraction) > decimals:
        raise InvalidInput(f"{text} has more than the token's {decimals} decimal places.")
    return int(whole + fraction.ljust(decimals, "0"))


def format_amount(atomic: int, decimals: int) -> str:
    """Format atomic units as whole tokens, in the shortest form."""
    whole, fraction = divmod(atomic, 10**decimals)
    return f"{whole}.{fraction:0{decimals}d}".rstrip("0").rstrip(".")
