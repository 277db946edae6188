# pragma version 0.4.3
"""
@title Cancelling
@notice How an owner withdraws a job that nobody has claimed. No money has moved yet, and none does.
"""

from ..shared import ecdsa
from ..shared import errors
from . import batches
from . import ledger
from . import messages
from . import rows
from . import types

uses: ledger
uses: messages


# Anyone, with the owner's signature


@external
@nonreentrant
def cancel(jobId: bytes32, issuedAt: uint64, sig: Bytes[ecdsa.MAX_BYTES]):
    """
    @notice Cancel an Open job, expired or not. Nothing happens if the job has ended.
    """
    errors.check(self.try_signed_cancel(messages.operation(jobId, issuedAt, sig)))


@external
@nonreentrant
def cancelMany(
    lines: DynArray[types.Operation, types.MAX_LINES]
) -> DynArray[bytes4, types.MAX_LINES]:
    """
    @notice `cancel` for each line, skipping those that are refused.
    @return For each line zero, or its refusal.
    """
    outcomes: DynArray[bytes4, types.MAX_LINES] = []
    for line: types.Operation in lines:
        refusal: bytes4 = batches.report(len(outcomes), self.try_signed_cancel(line))
        outcomes.append(refusal)
    return outcomes


# The owner


@external
@nonreentrant
def cancelAsSender(jobId: bytes32):
    """
    @notice `cancel` for a job that the caller owns, with no signature.
    """
    errors.check(self.try_cancel(jobId, msg.sender))


# Internals


@internal
def try_signed_cancel(line: types.Operation) -> bytes4:
    if not messages.is_fresh(line.issuedAt):
        return errors.STALE_OP
    return self.try_cancel(line.jobId, messages.signer_of(messages.CANCEL_TYPEHASH, line))


@internal
def try_cancel(job_id: bytes32, account: address) -> bytes4:
    job: ledger.Job = ledger.load(job_id)
    if job.row == 0 or rows.read_terms(job.row).owner != account:
        return errors.NOT_THE_OWNER
    if job.state == ledger.CLAIMED:
        return errors.NOT_CANCELLABLE

    if job.state == ledger.OPEN:
        ledger.cancel(job_id, job, ledger.BY_CANCEL)
    return errors.OK
