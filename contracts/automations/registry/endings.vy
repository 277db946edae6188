# pragma version 0.4.3
"""
@title Endings
@notice The one way out of Pending, and the exits that need no definition.
"""

from ...shared import errors
from . import accounts
from . import earnings
from . import fees
from . import ledger

uses: accounts
uses: earnings
uses: fees
uses: ledger


event Ended:
    id: indexed(uint256)
    status: uint8
    cause: uint8
    refund: uint256
    fee: uint256


event EvictionRewarded:
    id: indexed(uint256)
    keeper: indexed(address)
    reward: uint256


BY_RUNS: constant(uint8) = 1
BY_UNTIL: constant(uint8) = 2
BY_FAILURES: constant(uint8) = 3
BY_UPDATE: constant(uint8) = 4
BY_OWNER: constant(uint8) = 5
BY_STOP: constant(uint8) = 6
BY_EVICTION: constant(uint8) = 7


# The owner


@external
@nonreentrant
def deleteJob(id: uint256):
    """
    @notice End a Pending job, and get back its unspent rewards less the cancellation fee.
    """
    job: ledger.Job = ledger.load(id)
    ledger.require_pending(job.status, job.expires_at)
    errors.require(msg.sender == job.owner, errors.NOT_THE_OWNER)

    fee: uint256 = job.budget * fees.at(job.fee_version).cancellationBps // 10_000
    self.end(job, ledger.CANCELLED, BY_OWNER, fee)


# Anyone


@external
@nonreentrant
def evict(id: uint256):
    """
    @notice End a job whose time has run out, for its eviction reward. The owner gets the rest.
    """
    job: ledger.Job = ledger.load(id)
    ledger.require_pending(job.status, max_value(uint256))
    errors.require(block.timestamp > job.expires_at, errors.NOT_EXPIRED)

    self.end(job, ledger.EVICTED, BY_EVICTION, 0)


@external
@nonreentrant
def sweep(id: uint256):
    """
    @notice Return what an ended job's own account holds, once its compute jobs have ended too.
    """
    job: ledger.Job = ledger.load(id)
    errors.require(job.status != 0, errors.UNKNOWN_JOB)
    errors.require(job.status != ledger.PENDING, errors.NOT_ENDED)
    errors.require(job.has_own_account, errors.NEEDS_OWN_ACCOUNT)

    errors.require(not accounts.sweep(id), errors.COMPUTE_JOB_RUNNING)


# Internals


@internal
def end(job: ledger.Job, status: uint256, cause: uint8, fee: uint256):
    refund: uint256 = job.budget - fee
    log Ended(id=job.id, status=convert(status, uint8), cause=cause, refund=refund, fee=fee)

    if cause >= BY_STOP:
        earnings.credit(msg.sender, job.eviction_reward)
        log EvictionRewarded(id=job.id, keeper=msg.sender, reward=job.eviction_reward)
    else:
        fee += job.eviction_reward
    ledger.close(job.id, job.runs, job.failures, status, fee)

    if refund != 0:
        earnings.pay_or_hold(job.owner, refund)
    if job.has_own_account:
        accounts.sweep(job.id)
