# pragma version 0.4.3
"""
@title Provider records
@notice All that a claim or a payout needs to know of a provider, in one storage slot.
@dev From the high bits down: operator 160, ceiling 32, requested 32, reputation 16,
     listed 8, all_models 8.
"""

from ..shared import errors


struct Record:
    operator: address
    ceiling: uint32
    requested: uint32
    reputation: uint16
    listed: bool
    all_models: bool


MIN_REPUTATION: constant(int256) = 100
MAX_REPUTATION: constant(int256) = 1000

slots: HashMap[uint32, uint256]


@internal
@view
def require_known(provider_id: uint32):
    errors.require(self.slots[provider_id] != 0, errors.UNKNOWN_PROVIDER_ID)


@internal
@view
def load(provider_id: uint32) -> Record:
    """
    @dev Reverts for an id that was never registered.
    """
    word: uint256 = self.slots[provider_id]
    errors.require(word != 0, errors.UNKNOWN_PROVIDER_ID)
    return Record(
        operator=convert(word >> 96, address),
        ceiling=convert((word >> 64) & (2**32 - 1), uint32),
        requested=convert((word >> 32) & (2**32 - 1), uint32),
        reputation=convert((word >> 16) & (2**16 - 1), uint16),
        listed=(word >> 8) & 1 == 1,
        all_models=word & 1 == 1,
    )


@internal
def store(provider_id: uint32, record: Record):
    self.slots[provider_id] = (
        convert(record.operator, uint256) << 96
        | convert(record.ceiling, uint256) << 64
        | convert(record.requested, uint256) << 32
        | convert(record.reputation, uint256) << 16
        | convert(record.listed, uint256) << 8
        | convert(record.all_models, uint256)
    )


@internal
@pure
def clamp_reputation(milli: int256) -> uint16:
    return convert(min(max(milli, MIN_REPUTATION), MAX_REPUTATION), uint16)


@internal
@pure
def effective_cap(record: Record) -> uint32:
    """
    @return How many jobs the provider may hold at once: at least one, unless its ceiling is zero.
    """
    if record.ceiling == 0:
        return 0
    granted: int256 = convert(min(record.requested, record.ceiling), int256)
    return convert(max(1, granted * convert(record.reputation, int256) // MAX_REPUTATION), uint32)
