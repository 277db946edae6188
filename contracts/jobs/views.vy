# pragma version 0.4.3
"""
@title Views
@notice A job put back together from its slot and its pages. None of these reverts.
"""

from . import ledger
from . import pricing
from . import results
from . import rows
from . import types

uses: ledger
uses: results


struct JobView:
    found: bool
    jobId: bytes32
    owner: address
    c: bytes32
    state: uint8
    endedBecause: uint8
    providerId: uint32
    designated: uint32
    modelId: uint32
    rateIn: uint128
    rateOut: uint128
    unitsIn: uint32
    unitsOut: uint32
    completionTok: uint32
    slaSecs: uint32
    expiresAt: uint64
    claimedAt: uint64
    taskCid: Bytes[types.MAX_CID_BYTES]
    resultCid: Bytes[types.MAX_CID_BYTES]
    gasFee: uint128


@external
@view
def getJob(jobId: bytes32) -> JobView:
    """
    @notice The whole job, all zero if unknown. An Open job past its expiry reads as Cancelled.
    """
    job: ledger.Job = ledger.load(jobId)
    if job.row == 0:
        return empty(JobView)

    terms: types.Terms = rows.read_terms(job.row)
    if job.state == ledger.OPEN and block.timestamp > terms.expires_at:
        job.state = ledger.CANCELLED
        job.cause = ledger.BY_EXPIRY
    return JobView(
        found=True,
        jobId=jobId,
        owner=terms.owner,
        c=rows.read_commitment(job.row),
        state=convert(job.state, uint8),
        endedBecause=convert(job.cause, uint8),
        providerId=job.provider_id,
        designated=terms.designated,
        modelId=terms.model_id,
        rateIn=convert(terms.rate_in, uint128),
        rateOut=convert(terms.rate_out, uint128),
        unitsIn=convert(terms.units_in, uint32),
        unitsOut=convert(terms.units_out, uint32),
        completionTok=convert(job.completion_tok, uint32),
        slaSecs=convert(terms.sla_secs, uint32),
        expiresAt=convert(terms.expires_at, uint64),
        claimedAt=convert(job.claimed_at, uint64),
        taskCid=rows.read_task_cid(job.row, terms.prepaid),
        resultCid=results.read(jobId, job.result),
        gasFee=convert(terms.gas_fee, uint128),
    )


@external
@view
def capOf(jobId: bytes32) -> uint128:
    """
    @notice The most that the provider can charge. Zero until the job is claimed.
    """
    job: ledger.Job = ledger.load(jobId)
    if job.provider_id == 0:
        return 0
    return convert(pricing.cap(rows.read_terms(job.row)), uint128)


@external
@view
def escrowOf(jobId: bytes32) -> (uint256, uint16, bool):
    """
    @return What its claim pulls, its feeBps, and whether it is prepaid. Zeros if it is unknown.
    """
    job: ledger.Job = ledger.load(jobId)
    if job.row == 0:
        return 0, 0, False
    terms: types.Terms = rows.read_terms(job.row)
    return pricing.escrow(terms), convert(terms.fee_bps, uint16), terms.prepaid
