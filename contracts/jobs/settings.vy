# pragma version 0.4.3
"""
@title Settings
@notice What curation decides for the job registry. A job keeps the fees that it was posted under.
"""

from ..shared import curated
from ..shared import errors

uses: curated


event FeesChanged:
    feeBps: uint16
    gasFee: uint128


event SlaAllowedChanged:
    secs: uint32
    allowed: bool


event TreasuryChanged:
    treasury: address


MAX_FEE_BPS: constant(uint16) = 1000

treasury: public(address)
allowedSla: public(HashMap[uint32, bool])
# Every post reads both, so they share a slot: gasFee above 16 bits of feeBps.
packed_fees: uint256


@deploy
def __init__(treasury: address):
    self.set_fees(100, 30_000)
    self.set_sla_allowed(3600, True)
    self.set_sla_allowed(86_400, True)
    self.set_treasury(treasury)


# Curation


@external
def setFees(feeBps: uint16, gasFee: uint128):
    """
    @notice Set the fees of jobs posted from now on.
    @param feeBps The treasury's fee on top of a charge, at most 1,000 basis points.
    @param gasFee What the treasury takes from every claimed job, in the token's atomic units.
    """
    curated.only_curation()
    self.set_fees(feeBps, gasFee)


@external
def setSlaAllowed(secs: uint32, allowed: bool):
    """
    @notice Allow or stop new posts with an SLA of `secs`.
    """
    curated.only_curation()
    self.set_sla_allowed(secs, allowed)


@external
def setTreasury(treasury: address):
    """
    @notice Send the fees of jobs that end from now on to `treasury`.
    """
    curated.only_curation()
    self.set_treasury(treasury)


# Views


@external
@view
def feeBps() -> uint16:
    return convert(self.fees()[0], uint16)


@external
@view
def gasFee() -> uint128:
    return convert(self.fees()[1], uint128)


# Internals


@internal
@view
def fees() -> (uint256, uint256):
    """
    @return feeBps and gasFee.
    """
    word: uint256 = self.packed_fees
    return word & (2**16 - 1), word >> 16


@internal
def set_fees(fee_bps: uint16, gas_fee: uint128):
    errors.require(fee_bps <= MAX_FEE_BPS, errors.FEE_TOO_HIGH)

    self.packed_fees = convert(gas_fee, uint256) << 16 | convert(fee_bps, uint256)
    log FeesChanged(feeBps=fee_bps, gasFee=gas_fee)


@internal
def set_sla_allowed(secs: uint32, allowed: bool):
    self.allowedSla[secs] = allowed
    log SlaAllowedChanged(secs=secs, allowed=allowed)


@internal
def set_treasury(treasury: address):
    errors.require(treasury != empty(address), errors.ZERO_TREASURY)
    # Fees that the registry paid to itself would belong to nobody.
    errors.require(treasury != self, errors.INVALID_RECIPIENT)

    self.treasury = treasury
    log TreasuryChanged(treasury=treasury)
