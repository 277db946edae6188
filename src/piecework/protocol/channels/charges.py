"""What a channel's calls cost, in atomic token units."""

from piecework.protocol.money import BASIS_POINTS


def with_fee(charged: int, fee_bps: int) -> int:
    """Return the running total for calls whose charges sum to `charged`.

    The fee is taken on the sum, so that rounding cannot erase it from small calls.
    """
    return charged + charged * fee_bps // BASIS_POINTS
