"""Getting one draft on chain, at most once, whatever becomes of the node's replies."""

from dataclasses import replace

from piecework.client.errors import (
    InputTooLarge,
    InsufficientFunds,
    SpendingLimit,
    SubmissionUnknown,
)
from piecework.client.orders import Draft, Submitted, fees_of_quote, sign
from piecework.client.patience import Patience, note_retry
from piecework.client.spending_limit import Budget
from piecework.nodeapi import (
    BadAnswer,
    NodeClient,
    NodeError,
    NodeUnreachable,
    OutcomeUnknown,
    Refused,
    Requote,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.jobs import OneJob
from piecework.protocol.wire.orders import PaymentRequired, Posted, Submission

SIGNING_ATTEMPTS = 3


class Posting:
    def __init__(
        self,
        draft: Draft,
        link: NodeClient,
        budget: Budget,
        patience: float,
        fees_may_rise: bool = True,
    ) -> None:
        self._fees_may_rise = fees_may_rise
        self._draft = draft
        self._link = link
        self._budget = budget
        self._patience = Patience(patience)
        # Once true it stays true: no later refusal proves that an earlier copy did not land.
        self._may_have_landed = budget.holds(draft.job_id)

    async def run(self) -> Submitted:
        try:
            return await self._sign_and_deliver()
        except PieceworkError as error:
            if not self._may_have_landed:
                self._budget.release(self._draft.job_id)
                raise self._explained(error) from None
            if found := await self._look_up():
                return found
            raise SubmissionUnknown(self._draft, error) from error

    async def _sign_and_deliver(self) -> Submitted:
        link = self._link
        for _ in range(SIGNING_ATTEMPTS):
            draft = self._draft
            self._budget.reserve(draft.job_id, draft.escrow, draft.fees)
            try:
                return await self._deliver(sign(draft, link.wallet, link.domains))
            except Requote as requote:
                quote = link.parse(PaymentRequired, requote.body).quote
                self._draft = replace(draft, fees=fees_of_quote(quote, draft, link.domains))
                if self._draft.escrow > draft.escrow and not self._fees_may_rise:
                    message = "The fees have risen since the cost was worked out. Try again."
                    raise SpendingLimit(message) from None
        raise BadAnswer(f"The node changed its quote {SIGNING_ATTEMPTS} times. Try again later.")

    async def _deliver(self, submission: Submission) -> Submitted:
        while True:
            try:
                posted = self._link.parse(Posted, await self._link.relay(submission))
            except PieceworkError as error:
                self._may_have_landed |= _leaves_doubt(error)
                if self._may_have_landed and (found := await self._look_up()):
                    return found
                if not self._is_worth_resending(error):
                    raise
                note_retry(error)
                if not await self._patience.pause(pause_asked_by(error)):
                    raise
            else:
                return Submitted(
                    submission.job_id, submission.designated, submission.amount, posted.tx_hash
                )

    def _is_worth_resending(self, error: PieceworkError) -> bool:
        # A node that says why it cannot relay is reported at once, unless we must find out more.
        passing = is_busy(error) or isinstance(error, NodeUnreachable)
        return passing or (self._may_have_landed and is_transient(error))

    async def _look_up(self) -> Submitted | None:
        try:
            job = await self._link.get(f"/evm/jobs/{self._draft.job_id}", OneJob)
        except PieceworkError:
            return None
        return Submitted(self._draft.job_id, self._draft.order.designated, job.escrow, None)

    def _explained(self, error: PieceworkError) -> PieceworkError:
        if not isinstance(error, NodeError):
            return error
        if error.status == 413:
            return InputTooLarge(f"The input is too large for this node: split it up. {error}")
        if error.code == "insufficient_funds":
            escrow = format_amount(self._draft.escrow, self._link.info.decimals)
            source, way_out = (
                ("The prepaid balance of", "Add to it with `piecework balance deposit`")
                if self._draft.prepaid
                else ("The wallet", "Send tokens to it")
            )
            return InsufficientFunds(
                f"{source} {self._link.wallet.address} does not cover this job's escrow of "
                f"{escrow} and its unclaimed orders. {way_out}, or cancel some of those."
            )
        return error


def _leaves_doubt(error: PieceworkError) -> bool:
    # The contract may have refused the order in a block that a reorg replaces.
    if isinstance(error, Requote):
        return error.body.get("maybe_sent") is True
    if isinstance(error, Refused):
        return error.code == "unknown" or (error.code or "")[:1].isupper()
    return isinstance(error, OutcomeUnknown | BadAnswer)
