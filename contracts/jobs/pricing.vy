# pragma version 0.4.3
"""
@title Pricing
@notice What a job costs. A price rounds up, for the provider. A fee rounds down, for the client.
"""

from . import types

RATE_SCALE: public(constant(uint256)) = 1_000_000
BPS_SCALE: constant(uint256) = 10_000


@internal
@pure
def price(terms: types.Terms, units_out: uint256) -> uint256:
    scaled: uint256 = terms.rate_in * terms.units_in + terms.rate_out * units_out
    return max(1, (scaled + (RATE_SCALE - 1)) // RATE_SCALE)


@internal
@pure
def fee(amount: uint256, fee_bps: uint256) -> uint256:
    return amount * fee_bps // BPS_SCALE


@internal
@pure
def cap(terms: types.Terms) -> uint256:
    return self.price(terms, terms.units_out)


@internal
@pure
def escrow(terms: types.Terms) -> uint256:
    """
    @return What a claim pulls, and so what the job's exit pays out.
    """
    most: uint256 = self.cap(terms)
    return most + self.fee(most, terms.fee_bps) + terms.gas_fee
