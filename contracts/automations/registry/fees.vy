# pragma version 0.4.3
"""
@title Fees
@notice What a job costs. Every version of the settings stays, and a job keeps its own.
@dev A version is the code of a data contract, so all of it costs as much to read as one slot.
"""

from ...shared import curated
from ...shared import errors

uses: curated


struct Fees:
    creationMin: uint256
    creationMax: uint256
    queueLow: uint256
    queueHigh: uint256
    maintenanceMin: uint256
    maintenanceMax: uint256
    daysLow: uint256
    daysHigh: uint256
    protocolBps: uint256
    protocolMin: uint256
    cancellationBps: uint256
    evictionReward: uint256
    minReward: uint256
    maxDuration: uint256


event FeesChanged:
    version: uint256
    fees: Fees


DAY: constant(uint256) = 86_400
MAX_AMOUNT: constant(uint256) = 100_000_000
MAX_BPS: constant(uint256) = 1_000

# Init code that returns the 449 bytes after it, and the first of those: STOP, so they cannot run.
FEES_BYTES: constant(uint256) = 14 * 32
PAGE_PREFIX: constant(Bytes[11]) = x"6101c180600a5f395ff300"

# A version, and under it the address of its page. Index 0 repeats the present one.
pages: HashMap[uint256, uint256]


@deploy
def __init__():
    self.publish(
        Fees(
            creationMin=10_000,
            creationMax=500_000,
            queueLow=5_000,
            queueHigh=50_000,
            maintenanceMin=10_000,
            maintenanceMax=100_000,
            daysLow=7,
            daysHigh=90,
            protocolBps=100,
            protocolMin=1_000,
            cancellationBps=500,
            evictionReward=5_000,
            minReward=1_000,
            maxDuration=1_830 * DAY,
        )
    )


@external
def setFees(fees: Fees):
    """
    @notice Set the fees of the jobs that are created from now on.
    """
    curated.only_curation()
    errors.require(
        fees.creationMin <= fees.creationMax
        and fees.maintenanceMin <= fees.maintenanceMax
        and fees.evictionReward <= fees.maintenanceMin
        and max(fees.creationMax, fees.maintenanceMax) <= MAX_AMOUNT
        and max(fees.protocolMin, fees.minReward) <= MAX_AMOUNT
        and fees.minReward != 0
        and fees.queueLow < fees.queueHigh
        and fees.daysLow < fees.daysHigh
        and max(fees.queueHigh, fees.daysHigh) < 2**32
        and max(fees.protocolBps, fees.cancellationBps) <= MAX_BPS
        and fees.maxDuration >= 731 * DAY
        and fees.maxDuration <= 3_660 * DAY,
        errors.INVALID_FEES,
    )

    self.publish(fees)


@external
@view
def feeVersion() -> uint256:
    return self.present_version()


@external
@view
def feesAt(version: uint256) -> Fees:
    return self.at(version)


@internal
def publish(fees: Fees):
    version: uint256 = self.present_version() + 1
    assert version < 2**24
    page: address = raw_create(concat(PAGE_PREFIX, abi_encode(fees)))
    self.pages[0] = version << 160 | convert(page, uint256)
    self.pages[version] = self.pages[0]
    log FeesChanged(version=version, fees=fees)


@internal
@view
def present_version() -> uint256:
    return self.pages[0] >> 160


@internal
@view
def at(version: uint256) -> Fees:
    """
    @param version 0 for the present one.
    """
    page: address = convert(self.pages[version] % 2**160, address)
    return abi_decode(slice(page.code, 1, FEES_BYTES), Fees)


@internal
@pure
def creation(fees: Fees, queue_length: uint256) -> uint256:
    return self.curve(
        queue_length, fees.queueLow, fees.queueHigh, fees.creationMin, fees.creationMax
    )


@internal
@pure
def maintenance(fees: Fees, duration: uint256) -> uint256:
    """
    @return 0 for no time at all, so that a new job is an extension from nothing.
    """
    if duration == 0:
        return 0
    days: uint256 = (duration - 1) // DAY + 1
    return self.curve(days, fees.daysLow, fees.daysHigh, fees.maintenanceMin, fees.maintenanceMax)


@internal
@pure
def protocol(fees: Fees, escrow: uint256) -> uint256:
    return max(fees.protocolMin, escrow * fees.protocolBps // 10_000) if escrow != 0 else 0


@internal
@pure
def for_adding(fees: Fees, duration: uint256, added_duration: uint256, escrow: uint256) -> uint256:
    upkeep: uint256 = self.maintenance(fees, duration + added_duration)
    return upkeep - self.maintenance(fees, duration) + self.protocol(fees, escrow)


@internal
@pure
def curve(x: uint256, low: uint256, high: uint256, least: uint256, most: uint256) -> uint256:
    return least + (most - least) * (min(max(x, low), high) - low) // (high - low)
