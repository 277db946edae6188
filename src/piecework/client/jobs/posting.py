"""Posts one order, and never a second job, whatever becomes of the node's responses."""

from dataclasses import replace

from piecework.client.errors import (
    InputTooLarge,
    InsufficientFunds,
    SpendingLimit,
    SubmissionUnknown,
)
from piecework.client.orders import Draft, Submitted, fees_of_quote, sign
from piecework.client.retries import note_retry, retry_deadline
from piecework.client.spending_limit import SpendingLimiter
from piecework.nodeapi import (
    BadAnswer,
    NodeClient,
    NodeError,
    NodeUnreachable,
    OpRejected,
    OutcomeUnknown,
    Requote,
    is_busy,
    is_transient,
    pause_asked_by,
)
from piecework.nodeapi.retries import RequestRetries
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.protocol.wire.jobs import OneJob
from piecework.protocol.wire.orders import PaymentRequired, Posted

MAX_QUOTES = 3


class OrderPoster:
    """Signs and sends one draft, with its escrow reserved in the spending limit."""

    def __init__(
        self,
        draft: Draft,
        node: NodeClient,
        limiter: SpendingLimiter,
        patience: float,
        fees_may_rise: bool,
    ) -> None:
        self._draft = draft
        self._node = node
        self._limiter = limiter
        self._deadline = retry_deadline(patience)
        self._fees_may_rise = fees_may_rise
        self._quotes = 0
        # Once true it stays true: no later error proves that an earlier copy will not be mined.
        self._in_doubt = limiter.holds(draft.job_id)

    async def post(self) -> Submitted:
        """Post the order. Any error but `SubmissionUnknown` means that it was never posted."""
        try:
            return await self._send_until_known()
        except PieceworkError as error:
            if not self._in_doubt:
                self._limiter.release(self._draft.job_id)
                raise self._explained(error) from None
            if found := await self._look_up():
                return found
            raise SubmissionUnknown(self._draft, error) from error

    async def _send_until_known(self) -> Submitted:
        """Send the order until it is mined or fails for good. Every error passes through here."""
        node, brief_retries, op = self._node, RequestRetries(), None
        while True:
            draft = self._draft
            self._limiter.reserve(draft.job_id, draft.escrow, draft.fees)
            try:
                op = op or await node.offload_payload(sign(draft, node.wallet, node.domains))
                posted = node.parse(Posted, await node.relay_once(op))
                return Submitted(draft.job_id, draft.order.designated, draft.escrow, posted.tx_hash)
            except PieceworkError as error:
                self._in_doubt |= _may_be_mined(error)
                if self._in_doubt and (found := await self._look_up()):
                    return found
                if isinstance(error, Requote):
                    self._accept_quote(error)
                elif await brief_retries.sleep(error):
                    continue
                elif not await self._wait_out(error):
                    raise
                op = None  # The fees are new, or the node may have lost the upload meanwhile.

    def _accept_quote(self, requote: Requote) -> None:
        old, quote = self._draft, self._node.parse(PaymentRequired, requote.body).quote
        self._draft = replace(old, fees=fees_of_quote(quote, old, self._node.domains))
        if self._draft.escrow > old.escrow and not self._fees_may_rise:
            message = "The fees have risen since the cost was worked out. Try again."
            raise SpendingLimit(message) from None
        self._quotes += 1
        if self._quotes == MAX_QUOTES:
            raise BadAnswer(f"The node changed its quote {MAX_QUOTES} times. Try again later.")

    async def _wait_out(self, error: PieceworkError) -> bool:
        # A node that says why it cannot relay is reported at once, unless the order is in doubt.
        is_outage = is_busy(error) or isinstance(error, NodeUnreachable)
        if not (is_outage or (self._in_doubt and is_transient(error))):
            return False
        note_retry(error)
        return await self._deadline.sleep(pause_asked_by(error))

    async def _look_up(self) -> Submitted | None:
        try:
            job = await self._node.get(f"/evm/jobs/{self._draft.job_id}", OneJob)
        except PieceworkError:
            return None
        return Submitted(self._draft.job_id, self._draft.order.designated, job.escrow, None)

    def _explained(self, error: PieceworkError) -> PieceworkError:
        if not isinstance(error, NodeError):
            return error
        if error.status == 413:
            return InputTooLarge(f"The input is too large for this node: split it up. {error}")
        if error.code == "insufficient_funds":
            escrow = format_amount(self._draft.escrow, self._node.info.decimals)
            source, advice = (
                ("The prepaid balance of", "Add to it with `piecework balance deposit`")
                if self._draft.prepaid
                else ("The wallet", "Send tokens to it")
            )
            return InsufficientFunds(
                f"{source} {self._node.wallet.address} does not cover this job's escrow of "
                f"{escrow} and its unclaimed orders. {advice}, or cancel some of those."
            )
        return error


def _may_be_mined(error: PieceworkError) -> bool:
    """Return whether the order may have been broadcast. If it reverted, a reorg can revive it."""
    if isinstance(error, Requote):
        return error.body.get("maybe_sent") is True
    if isinstance(error, OpRejected):
        return error.code == "unknown" or (error.code or "")[:1].isupper()
    if isinstance(error, NodeError):
        # The 503s with which a node drops a queued order, perhaps after it has reverted once.
        return error.code in ("dropped_from_queue", "transaction_rejected")
    return isinstance(error, OutcomeUnknown | BadAnswer)
