# pragma version 0.4.3
"""
@title Claiming
@notice How a provider takes an Open job, which moves the client's money into escrow.
"""

from ..providers import IProviderRegistry
from ..shared import ecdsa
from ..shared import errors
from . import balances
from . import batches
from . import ledger
from . import messages
from . import pricing
from . import roster
from . import rows
from . import token
from . import types

uses: balances
uses: ledger
uses: messages
uses: roster
uses: token


event Claimed:
    jobId: indexed(bytes32)
    provider: indexed(uint32)
    claimedAt: uint64


# The provider registry's last answer, which a batch reuses while the operator and model repeat.
# It starts out empty, and that is also the true answer for the zero address.
struct Lookup:
    operator: address
    model_id: uint32
    standing: IProviderRegistry.Standing


# Anyone, with an operator's signature


@external
@nonreentrant
def claim(jobId: bytes32, issuedAt: uint64, sig: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Give a job to the provider whose operator signed the `Claim`, and start its SLA.
    """
    token.check(self.try_claim(messages.operation(jobId, issuedAt, sig), empty(Lookup))[0])


@external
@nonreentrant
def claimMany(
    lines: DynArray[types.Operation, types.MAX_LINES]
) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `claim` for each line, skipping those that are refused.
    @return For each line zero, or the first four bytes of its refusal.
    """
    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    reason: Bytes[token.MAX_REASON_BYTES] = b""
    lookup: Lookup = empty(Lookup)
    for line: types.Operation in lines:
        reason, lookup = self.try_claim(line, lookup)
        outcome: bytes4 = batches.report_reason(len(outcomes), reason)
        outcomes.append(outcome)
    return outcomes


# Internals


@internal
def try_claim(line: types.Operation, lookup: Lookup) -> (Bytes[token.MAX_REASON_BYTES], Lookup):
    """
    @return The refusal, empty if the job was claimed, and the lookup for the next line.
    """
    job: ledger.Job = ledger.load(line.jobId)
    terms: types.Terms = empty(types.Terms)
    if job.row != 0:
        terms = rows.read_terms(job.row)

    refusal: bytes4 = self.job_refusal(job, terms.expires_at, line.issuedAt)
    if refusal == errors.OK:
        operator: address = messages.signer_of(messages.CLAIM_TYPEHASH, line)
        if operator != lookup.operator or terms.model_id != lookup.model_id:
            lookup.operator = operator
            lookup.model_id = terms.model_id
            lookup.standing = staticcall roster.registry.standingOf(operator, terms.model_id, self)
        refusal = self.provider_refusal(lookup.standing, terms.designated)
    if refusal != errors.OK:
        return errors.as_bytes(refusal), lookup
    # The token's answer is the last check, so it comes before the effects: a skipped line must
    # leave no trace. The reentrancy lock covers the gap.
    reason: Bytes[token.MAX_REASON_BYTES] = self.pull_escrow(line.jobId, job.row, terms)
    if len(reason) == 0:
        job.state = ledger.CLAIMED
        job.provider_id = lookup.standing.providerId
        job.claimed_at = block.timestamp
        ledger.store(line.jobId, job)
        roster.occupy(job.provider_id)
        log Claimed(
            jobId=line.jobId, provider=job.provider_id, claimedAt=convert(block.timestamp, uint64)
        )
    return reason, lookup


@internal
@view
def job_refusal(job: ledger.Job, expires_at: uint256, issued_at: uint64) -> bytes4:
    if job.row == 0:
        return errors.UNKNOWN_JOB
    if job.state != ledger.OPEN or block.timestamp > expires_at:
        return errors.NOT_OPEN
    if not messages.is_fresh(issued_at):
        return errors.STALE_OP
    return errors.OK


@internal
@view
def provider_refusal(standing: IProviderRegistry.Standing, designated: uint32) -> bytes4:
    if standing.providerId == 0:
        return errors.UNKNOWN_PROVIDER
    if not standing.listed:
        return errors.NOT_LISTED
    if not standing.modelAllowed:
        return errors.MODEL_NOT_ALLOWED
    if designated != 0 and designated != standing.providerId:
        return errors.NOT_DESIGNATED
    if roster.active_jobs(standing.providerId) >= standing.effectiveCap:
        return errors.AT_CAPACITY
    if not standing.registryAuthorized:
        return errors.NOT_JOB_REGISTRY
    return errors.OK


@internal
def pull_escrow(job_id: bytes32, row: uint256, terms: types.Terms) -> Bytes[token.MAX_REASON_BYTES]:
    escrow: uint256 = pricing.escrow(terms)
    if terms.prepaid:
        if balances.try_debit(terms.owner, escrow):
            return b""
        return errors.as_bytes(errors.INSUFFICIENT_BALANCE)

    payment: token.Payment = token.Payment(
        payer=terms.owner, amount=escrow, valid_before=terms.expires_at + 1, nonce=job_id
    )
    return token.pull_authorized(payment, rows.read_authorization(row))
