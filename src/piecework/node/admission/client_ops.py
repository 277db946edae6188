"""Validates a client's operations other than posting."""

from dataclasses import dataclass, replace

from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.clock import ChainClock
from piecework.keys.wallet import signer_of
from piecework.node.admission.rate_limits import SignerRates
from piecework.node.admission.sponsored_gas import EXEMPT_MARGIN_SECS
from piecework.node.admission.validated import (
    OpResponse,
    ValidatedOp,
    ValidationContext,
    op_reverted,
    revert_conflict,
)
from piecework.node.db.database import Database
from piecework.node.errors import busy, invalid
from piecework.node.market import job_queries
from piecework.node.market.views import state_of
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.outcomes import OpReverted
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.protocol.ids import from_hex
from piecework.protocol.jobs import FRESHNESS, State
from piecework.protocol.signing import Domains
from piecework.protocol.wire.ops import Cancelled, CancelOp, DepositOp, ReclaimOp, WithdrawOp


@dataclass(eq=False)
class ClientOpValidator:
    _database: Database
    _contracts: Contracts
    _clock: ChainClock
    _domains: Domains
    _rates: SignerRates

    async def validate_cancel(
        self, op: CancelOp, context: ValidationContext
    ) -> ValidatedOp | OpResponse:
        now = await self._clock.now()
        if abs(op.issued_at - now) > FRESHNESS:
            raise revert_conflict(OpReverted("StaleOp"))
        job = context.jobs.get(op.job_id)
        signer = signer_of(self._domains.cancel(op.job_id, op.issued_at), op.signature)
        if job is None or signer != job.owner:
            raise revert_conflict(OpReverted("NotTheOwner"))
        if state_of(job, now)[0].ended:
            return OpResponse(200, Cancelled(job_id=op.job_id, tx_hash=None))
        # Asking the chain would cost a call each time, for as long as the job runs.
        if job.state == State.CLAIMED:
            raise revert_conflict(OpReverted("NotCancellable"))
        return ValidatedOp(
            Operation("cancel", (from_hex(op.job_id), op.issued_at, op.signature)),
            on_mined=lambda mined: OpResponse(
                200, Cancelled(job_id=op.job_id, tx_hash=mined.tx_hash)
            ),
            on_reverted=revert_conflict,
            charged_to=job.owner,
            exemption=op.job_id if op.issued_at + FRESHNESS >= now + EXEMPT_MARGIN_SECS else None,
        )

    async def validate_reclaim(self, op: ReclaimOp, context: ValidationContext) -> ValidatedOp:
        # Anyone may ask, so a request that cannot succeed must not reach the outbox.
        job = context.jobs.get(op.job_id)
        if job is None or job.claimed_at is None or job.ended_at is not None:
            raise op_reverted(OpReverted("NotClaimed"))
        if await self._clock.now() <= job.claimed_at + job.sla_secs:
            raise op_reverted(OpReverted("SlaNotExpired"))
        return ValidatedOp(Operation("reclaim", (from_hex(op.job_id),)))

    async def validate_deposit(self, op: DepositOp, context: ValidationContext) -> ValidatedOp:
        _check_transfer(op, self._domains.deposit(op.owner, op.amount, op.valid_before, op.salt))
        args = (op.owner, op.amount, op.valid_before, op.salt, op.signature)
        return self._transfer(
            op.owner, Operation("depositWithAuthorization", args, subject=op.owner)
        )

    async def validate_withdrawal(self, op: WithdrawOp, context: ValidationContext) -> ValidatedOp:
        digest = self._domains.withdrawal(op.owner, op.to, op.amount, op.nonce, op.deadline)
        _check_transfer(op, digest)
        args = (op.owner, op.to, op.amount, op.deadline, op.signature)
        validated = self._transfer(
            op.owner, Operation("withdrawWithSignature", args, subject=op.owner)
        )
        now = await self._clock.now()
        if op.deadline < now + EXEMPT_MARGIN_SECS:
            return validated
        async with context.reading_chain() as caller:
            validated.rpc_calls.append((1, caller))
            balance = await self._contracts.job_registry.read("balanceOf", op.owner)
        # Orders that are only queued may yet be rejected for free, so they do not count.
        needed = await self._database.read(job_queries.prepaid_on_chain, op.owner, now)
        if op.amount in (balance, balance - needed):
            return replace(validated, exemption=f"withdrawal {op.owner} {op.nonce}")
        return replace(validated, exemption=sponsored_gas_queries.partial_withdrawal(op.owner))

    def _transfer(self, owner: str, operation: Operation) -> ValidatedOp:
        return ValidatedOp(
            operation, charge_rate=lambda: self._charge_rate(owner), charged_to=owner
        )

    def _charge_rate(self, owner: str) -> None:
        if not self._rates.transfers.take(owner):
            message = "This wallet deposits and withdraws too often. Try again in ten seconds."
            raise busy(message, "transfer_rate", retry_after=10)


def _check_transfer(op: DepositOp | WithdrawOp, digest: bytes) -> None:
    if op.amount == 0:
        raise invalid("The amount must be above zero.", param="amount")
    if signer_of(digest, op.signature) != op.owner:
        message = f"The {op.op} is not signed by its owner, for this chain and registry."
        raise invalid(message, "invalid_payment_signature", "signature")
