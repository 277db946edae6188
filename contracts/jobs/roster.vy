# pragma version 0.4.3
"""
@title Roster
@notice The job registry's side of its providers: how many jobs each holds, and what one call
        does to their reputations.
@dev The tally is transient. Whoever calls `operator_of` or `release` must call `flush` before
     it returns. Within one call all changes have the same sign, so clamping their sum gives the
     same reputation as clamping each in turn.
"""

from ..providers import IProviderRegistry
from . import types

# Set above every count, so that a provider who falls idle does not pay for a fresh slot next time.
IN_USE: constant(uint256) = 1 << 32

registry: public(immutable(IProviderRegistry))

counts: HashMap[uint32, uint256]

seen: transient(DynArray[uint32, types.MAX_LINES])
operators: transient(HashMap[uint32, address])
reputation_changes: transient(HashMap[uint32, int16])


@deploy
def __init__(providers: IProviderRegistry):
    registry = providers


@external
@view
def activeJobs(providerId: uint32) -> uint32:
    """
    @notice How many Claimed jobs the provider holds.
    """
    return self.active_jobs(providerId)


@internal
@view
def active_jobs(provider_id: uint32) -> uint32:
    return convert(self.counts[provider_id] & (IN_USE - 1), uint32)


@internal
def occupy(provider_id: uint32):
    self.counts[provider_id] = (self.counts[provider_id] | IN_USE) + 1


@internal
def release(provider_id: uint32, reputation_change: int16):
    self.operator_of(provider_id)  # puts the provider on the list that `flush` walks
    self.counts[provider_id] -= 1
    self.reputation_changes[provider_id] += reputation_change


@internal
def operator_of(provider_id: uint32) -> address:
    """
    @return The provider's current key, which is never zero. It is looked up once for each call.
    """
    operator: address = self.operators[provider_id]
    if operator == empty(address):
        operator = staticcall registry.operatorOf(provider_id)
        self.operators[provider_id] = operator
        self.seen.append(provider_id)
    return operator


@internal
def flush():
    """
    @notice Report the reputation changes. A revoked registry drops them, and still ends its jobs.
    """
    for provider_id: uint32 in self.seen:
        change: int16 = self.reputation_changes[provider_id]
        self.reputation_changes[provider_id] = 0
        self.operators[provider_id] = empty(address)
        if change != 0 and staticcall registry.isJobRegistry(self):
            extcall registry.applyReputationDelta(provider_id, change)
    self.seen = []
