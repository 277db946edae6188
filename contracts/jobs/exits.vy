# pragma version 0.4.3
"""
@title Exits
@notice The three ends of a Claimed job: settle, fail and reclaim. Each pays out exactly the
        escrow that the claim pulled.
"""

from ..shared import ecdsa
from ..shared import errors
from . import balances
from . import batches
from . import cids
from . import ledger
from . import messages
from . import pages
from . import payouts
from . import pricing
from . import results
from . import roster
from . import rows
from . import settings
from . import types

uses: balances
uses: ledger
uses: messages
uses: pages
uses: payouts
uses: results
uses: roster
uses: settings


event Settled:
    jobId: indexed(bytes32)
    completionTok: uint32
    fee: uint128
    resultCid: Bytes[types.MAX_CID_BYTES]


FAIL_GRACE: public(constant(uint64)) = 300

REWARD: constant(int16) = 5
PENALTY: constant(int16) = -40

MAX_DRAFT_BYTES: constant(uint256) = pages.BLANK_BYTES + types.MAX_LINES * types.MAX_CID_BYTES


# Anyone, with the signature of the claimant's current operator


@external
@nonreentrant
def submitAndSettle(
    jobId: bytes32,
    completionTok: uint32,
    resultCid: Bytes[types.MAX_CID_BYTES],
    issuedAt: uint64,
    sig: Bytes[ecdsa.MAX_BYTES],
):
    """
    @notice Record a job's result, pay for the work, and refund the rest of the escrow.
    @param completionTok The units produced. More than the order's `unitsOut` count as `unitsOut`.
    @param sig A `LocatedSettle` or a `Settle`.
    """
    line: types.Settlement = types.Settlement(
        jobId=jobId,
        completionTok=completionTok,
        resultCid=resultCid,
        issuedAt=issuedAt,
        sig=ecdsa.parse(sig),
    )
    kept: cids.Kept = cids.shorten(resultCid)
    errors.check(self.try_settle(line, kept.form))

    results.keep_in_slots(jobId, kept.data)
    self.flush()


@external
@nonreentrant
def settleMany(
    lines: DynArray[types.Settlement, types.MAX_LINES]
) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `submitAndSettle` for each line, skipping those that are refused.
    @return For each line zero, or its refusal.
    """
    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    draft: Bytes[MAX_DRAFT_BYTES] = pages.BLANK
    for line: types.Settlement in lines:
        kept: cids.Kept = cids.shorten(line.resultCid)
        pointer: uint256 = pages.pointer(len(draft)) | kept.form
        refusal: bytes4 = batches.report(len(outcomes), self.try_settle(line, pointer))
        outcomes.append(refusal)
        if refusal == errors.OK:
            draft = convert(concat(draft, kept.data), Bytes[MAX_DRAFT_BYTES])
    if len(draft) > pages.BLANK_BYTES:
        pages.record(raw_create(draft))
    self.flush()
    return outcomes


@external
@nonreentrant
def fail(jobId: bytes32, issuedAt: uint64, sig: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Hand a job back and refund all but the gas fee. After the grace it costs reputation.
    """
    errors.check(self.try_fail(messages.operation(jobId, issuedAt, sig)))

    self.flush()


@external
@nonreentrant
def failMany(
    lines: DynArray[types.Operation, types.MAX_LINES]
) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `fail` for each line, skipping those that are refused.
    @return For each line zero, or its refusal.
    """
    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    for line: types.Operation in lines:
        refusal: bytes4 = batches.report(len(outcomes), self.try_fail(line))
        outcomes.append(refusal)

    self.flush()
    return outcomes


# Anyone, since the money can only go back to the client


@external
@nonreentrant
def reclaim(jobId: bytes32):
    """
    @notice End a job whose SLA has passed and refund all but the gas fee. It costs reputation.
    """
    errors.check(self.try_reclaim(jobId))

    self.flush()


@external
@nonreentrant
def reclaimMany(jobIds: DynArray[bytes32, types.MAX_LINES]) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `reclaim` for each job, skipping those that are refused.
    @return For each line zero, or its refusal.
    """
    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    for job_id: bytes32 in jobIds:
        refusal: bytes4 = batches.report(len(outcomes), self.try_reclaim(job_id))
        outcomes.append(refusal)

    self.flush()
    return outcomes


# Internals


@internal
def try_settle(line: types.Settlement, result_pointer: uint256) -> bytes4:
    """
    @param result_pointer Where the caller will keep the result's CID, unless this refuses.
           For a CID in slots that is just its form.
    """
    job: ledger.Job = ledger.load(line.jobId)
    if job.state != ledger.CLAIMED:
        return errors.NOT_CLAIMED
    operator: address = roster.operator_of(job.provider_id)
    if not messages.signed_settlement(operator, line):
        return errors.NOT_THE_CLAIMANT
    terms: types.Terms = rows.read_terms(job.row)
    if block.timestamp > job.claimed_at + terms.sla_secs:
        return errors.SLA_EXPIRED
    if not messages.is_fresh(line.issuedAt):
        return errors.STALE_OP
    if len(line.resultCid) == 0:
        return errors.EMPTY_RESULT_CID

    job.state = ledger.SETTLED
    job.cause = ledger.BY_SETTLE
    job.completion_tok = min(convert(line.completionTok, uint256), terms.units_out)
    job.result = result_pointer
    ledger.store(line.jobId, job)
    roster.release(job.provider_id, REWARD)

    charge: uint256 = pricing.price(terms, job.completion_tok)
    fee: uint256 = pricing.fee(charge, terms.fee_bps)
    payouts.owe(operator, charge)
    self.split_rest(terms, charge, fee)
    log Settled(
        jobId=line.jobId,
        completionTok=convert(job.completion_tok, uint32),
        fee=convert(fee, uint128),
        resultCid=line.resultCid,
    )
    return errors.OK


@internal
def try_fail(line: types.Operation) -> bytes4:
    job: ledger.Job = ledger.load(line.jobId)
    if job.state != ledger.CLAIMED:
        return errors.NOT_CLAIMED
    if messages.signer_of(messages.FAIL_TYPEHASH, line) != roster.operator_of(job.provider_id):
        return errors.NOT_THE_CLAIMANT
    if not messages.is_fresh(line.issuedAt):
        return errors.STALE_OP

    in_grace: bool = block.timestamp <= job.claimed_at + convert(FAIL_GRACE, uint256)
    ledger.cancel(line.jobId, job, ledger.BY_FAIL)
    roster.release(job.provider_id, 0 if in_grace else PENALTY)
    self.split_rest(rows.read_terms(job.row), 0, 0)
    return errors.OK


@internal
def try_reclaim(job_id: bytes32) -> bytes4:
    job: ledger.Job = ledger.load(job_id)
    if job.state != ledger.CLAIMED:
        return errors.NOT_CLAIMED
    terms: types.Terms = rows.read_terms(job.row)
    if block.timestamp <= job.claimed_at + terms.sla_secs:
        return errors.SLA_NOT_EXPIRED

    ledger.cancel(job_id, job, ledger.BY_RECLAIM)
    roster.release(job.provider_id, PENALTY)
    self.split_rest(terms, 0, 0)
    return errors.OK


@internal
def split_rest(terms: types.Terms, charge: uint256, fee: uint256):
    """
    @notice Share out what `charge` leaves of the escrow: the fees to the treasury, and the
            remainder back to where it came from.
    """
    fees: uint256 = fee + terms.gas_fee
    refund: uint256 = pricing.escrow(terms) - charge - fees
    payouts.owe(settings.treasury, fees)
    if terms.prepaid:
        balances.credit(terms.owner, refund)
    else:
        payouts.owe(terms.owner, refund)


@internal
def flush():
    """
    @notice The interactions, after every line's effects: once for each provider and each payee.
    """
    roster.flush()
    payouts.flush()
