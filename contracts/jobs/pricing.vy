# pragma version 0.4.3
"""
@title Pricing
@notice What a job costs. A price rounds up, for the provider. A fee rounds down, for the client.
@dev Rates have 128 bits and units 32, so no value here reaches 2**180 and none needs a check.
"""

from . import types

RATE_SCALE: public(constant(uint256)) = 1_000_000
BPS_SCALE: constant(uint256) = 10_000


@internal
@pure
def price(terms: types.Terms, units_out: uint256) -> uint256:
    scaled: uint256 = unsafe_add(
        unsafe_mul(terms.rate_in, terms.units_in), unsafe_mul(terms.rate_out, units_out)
    )
    return max(1, unsafe_add(scaled, RATE_SCALE - 1) // RATE_SCALE)


@internal
@pure
def fee(amount: uint256, fee_bps: uint256) -> uint256:
    return unsafe_mul(amount, fee_bps) // BPS_SCALE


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
    most: uint256 = self.price(terms, terms.units_out)
    return unsafe_add(unsafe_add(most, self.fee(most, terms.fee_bps)), terms.gas_fee)
