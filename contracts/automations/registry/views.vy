# pragma version 0.4.3
"""
@title Views
@notice Jobs, counters and quotes.
"""

from .. import types
from . import accounts
from . import fees
from . import ledger

uses: accounts
uses: fees
uses: ledger


struct JobView:
    status: uint8
    ended: bool
    owner: address
    account: address
    revision: uint256
    definitionHash: bytes28
    createdAt: uint256
    expiresAt: uint256
    budget: uint256
    runs: uint256
    failures: uint256
    lastRunAt: uint256
    evictionReward: uint256
    feeVersion: uint256


@external
@view
def getJob(id: uint256) -> JobView:
    """
    @notice The job, all zero if unknown. Past its time it reads as Evicted before it has `ended`.
    """
    job: ledger.Job = ledger.load(id)
    if job.status == 0:
        return empty(JobView)

    ended: bool = job.status != ledger.PENDING
    if not ended and block.timestamp > job.expires_at:
        job.status = ledger.EVICTED
    return JobView(
        status=convert(job.status, uint8),
        ended=ended,
        owner=job.owner,
        account=accounts.of_job(id, job.owner, job.has_own_account),
        revision=job.revision,
        definitionHash=convert(convert(job.digest, uint224), bytes28),
        createdAt=job.created_at,
        expiresAt=job.expires_at,
        budget=job.budget,
        runs=job.runs,
        failures=job.failures,
        lastRunAt=job.last_run_at,
        evictionReward=job.eviction_reward,
        feeVersion=job.fee_version,
    )


@external
@view
def variablesOf(id: uint256) -> uint256[types.MAX_VARIABLES]:
    return ledger.variables[id]


@external
@view
def jobCount() -> uint256:
    return ledger.counters % ledger.ONE_QUEUED - 1


@external
@view
def queueLength() -> uint256:
    return ledger.queue_length()


@external
@view
def quote(duration: uint256, escrow: uint256) -> (uint256, uint256, uint256):
    """
    @return The creation, maintenance and protocol fees of a new job.
    """
    settings: fees.Fees = fees.at(0)
    return (
        fees.creation(settings, ledger.queue_length()),
        fees.maintenance(settings, duration),
        fees.protocol(settings, escrow),
    )


@external
@view
def quoteUpdate(id: uint256, addedDuration: uint256, addedEscrow: uint256) -> uint256:
    job: ledger.Job = ledger.load(id)
    duration: uint256 = job.expires_at - job.created_at
    return fees.for_adding(fees.at(job.fee_version), duration, addedDuration, addedEscrow)
