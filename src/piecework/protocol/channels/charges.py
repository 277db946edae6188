"""What a channel's calls cost, in atomic token units."""

from piecework.protocol.money import BASIS_POINTS


def with_fee(charged: int, fee_bps: int) -> int:
    """Return the running total for calls whose charges sum to `charged`.

    The fee is taken on the sum, so that rounding cannot erase it from small calls.
    """
    return charged + charged * fee_bps // BASIS_POINTS


def fee_in(total: int, fee_bps: int) -> int:
    """Return the treasury's share of an amount that includes the market's fee."""
    return total * fee_bps // (BASIS_POINTS + fee_bps)
