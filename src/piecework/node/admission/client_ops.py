"""Checks a client's operations other than posting."""

from dataclasses import replace

from piecework.node.admission import sponsored_gas_queries
from piecework.node.admission.sponsored_gas import EXEMPT_MARGIN_SECS
from piecework.node.admission.validated import (
    OpResponse,
    ValidatedOp,
    ValidationContext,
    chain_refused,
    op_refused,
)
from piecework.node.app import Node
from piecework.node.errors import busy, invalid
from piecework.node.market import job_queries
from piecework.node.market.views import state_of
from piecework.node.relay.calls import Declined
from piecework.node.relay.outbox_queries import Operation
from piecework.protocol.ids import from_hex
from piecework.protocol.jobs import FRESHNESS, State
from piecework.protocol.keys import signer_of
from piecework.protocol.wire.ops import Cancelled, CancelOp, DepositOp, ReclaimOp, WithdrawOp


async def draft_cancel(
    node: Node, op: CancelOp, context: ValidationContext
) -> ValidatedOp | OpResponse:
    now = await node.clock.now()
    if abs(op.issued_at - now) > FRESHNESS:
        raise chain_refused(Declined("StaleOp"))
    job = context.jobs.get(op.job_id)
    signer = signer_of(node.domains.cancel(op.job_id, op.issued_at), op.signature)
    if job is None or signer != job.owner:
        raise chain_refused(Declined("NotTheOwner"))
    if state_of(job, now)[0].ended:
        return OpResponse(200, Cancelled(job_id=op.job_id, tx_hash=None))
    # Asking the chain would cost a call each time, for as long as the job runs.
    if job.state == State.CLAIMED:
        raise chain_refused(Declined("NotCancellable"))
    return ValidatedOp(
        Operation("cancel", (from_hex(op.job_id), op.issued_at, op.signature)),
        on_landed=lambda landed: OpResponse(
            200, Cancelled(job_id=op.job_id, tx_hash=landed.tx_hash)
        ),
        on_declined=chain_refused,
        charged_to=job.owner,
        exemption=op.job_id if op.issued_at + FRESHNESS >= now + EXEMPT_MARGIN_SECS else None,
    )


async def draft_reclaim(node: Node, op: ReclaimOp, context: ValidationContext) -> ValidatedOp:
    # Anyone may ask, so a request that cannot succeed must not reach the outbox.
    job = context.jobs.get(op.job_id)
    if job is None or job.claimed_at is None or job.ended_at is not None:
        raise op_refused(Declined("NotClaimed"))
    if await node.clock.now() <= job.claimed_at + job.sla_secs:
        raise op_refused(Declined("SlaNotExpired"))
    return ValidatedOp(Operation("reclaim", (from_hex(op.job_id),)))


async def draft_deposit(node: Node, op: DepositOp, context: ValidationContext) -> ValidatedOp:
    _check_transfer(op, node.domains.deposit(op.owner, op.amount, op.valid_before, op.salt))
    args = (op.owner, op.amount, op.valid_before, op.salt, op.signature)
    return _transfer(node, op.owner, Operation("depositWithAuthorization", args, subject=op.owner))


async def draft_withdrawal(node: Node, op: WithdrawOp, context: ValidationContext) -> ValidatedOp:
    digest = node.domains.withdrawal(op.owner, op.to, op.amount, op.nonce, op.deadline)
    _check_transfer(op, digest)
    args = (op.owner, op.to, op.amount, op.deadline, op.signature)
    draft = _transfer(node, op.owner, Operation("withdrawWithSignature", args, subject=op.owner))
    now = await node.clock.now()
    if op.deadline < now + EXEMPT_MARGIN_SECS:
        return draft
    async with context.reading_chain(node) as caller:
        draft.rpc_calls.append((1, caller))
        balance = await node.contracts.job_registry.read("balanceOf", op.owner)
    # Orders that are only queued may yet be rejected for free, so they do not count.
    needed = await node.database.read(job_queries.prepaid_on_chain, op.owner, now)
    if op.amount in (balance, balance - needed):
        return replace(draft, exemption=f"withdrawal {op.owner} {op.nonce}")
    return replace(draft, exemption=sponsored_gas_queries.partial_withdrawal(op.owner))


def _transfer(node: Node, owner: str, operation: Operation) -> ValidatedOp:
    return ValidatedOp(operation, toll=lambda: _toll(node, owner), charged_to=owner)


def _check_transfer(op: DepositOp | WithdrawOp, digest: bytes) -> None:
    if op.amount == 0:
        raise invalid("The amount must be above zero.", param="amount")
    if signer_of(digest, op.signature) != op.owner:
        message = f"The {op.op} is not signed by its owner, for this chain and registry."
        raise invalid(message, "invalid_payment_signature", "signature")


def _toll(node: Node, owner: str) -> None:
    if not node.allowances.transfers.take(owner):
        message = "This wallet deposits and withdraws too often. Try again in ten seconds."
        raise busy(message, "transfer_rate", retry_after=10)
