"""Getting a claim, a settle or a hand-back onto the chain, through lost replies and outages."""

import asyncio
import logging
import time

from piecework.nodeapi import NodeClient, OutcomeUnknown, Refused, backoff, is_transient
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import cid_of
from piecework.protocol.jobs import State
from piecework.protocol.wire.ops import ClaimOp, FailOp, SettleOp
from piecework.worker.backends.base import Refusal
from piecework.worker.ledger import Ledger, Row
from piecework.worker.policy import hand_back_is_free
from piecework.worker.tasks import by_size

log = logging.getLogger("piecework.worker")

# A connection can die without a word, and the grace may be running meanwhile.
REPLY_SECS = 45
# How long the chain may take to show a claim that the node says has landed.
CONFIRMATION_SECS = 90
SETTLE_REFUSALS = 4
_NO_LONGER_OURS = ("NotClaimed", "NotTheClaimant")


class Relay:
    def __init__(self, link: NodeClient, ledger: Ledger) -> None:
        self._link = link
        self._ledger = ledger

    async def claim(self, job_id: str) -> Row | None:
        """The job once the chain shows that it has left Open, to us or not.

        None if the node says that it has, and the chain does not bear that out. Raises only when
        it is known that no claim was sent.
        """
        in_doubt = False
        left_open_at: float | None = None
        pauses = backoff(0.02, 2)
        while True:
            if left_open_at is None:
                try:
                    async with asyncio.timeout(REPLY_SECS):
                        await self._link.relay_dated(lambda at: self._signed_claim(job_id, at))
                    left_open_at = time.monotonic()
                except (OutcomeUnknown, TimeoutError):
                    in_doubt = True
                except PieceworkError as error:
                    if isinstance(error, Refused) and error.code == "NotOpen":
                        left_open_at = time.monotonic()  # perhaps through an earlier claim of ours
                    elif not in_doubt:
                        raise
                    elif not is_transient(error):
                        if row := await self._beyond_open(job_id):
                            return row
                        raise

            if row := await self._beyond_open(job_id):
                return row
            if left_open_at is not None and time.monotonic() - left_open_at > CONFIRMATION_SECS:
                return None
            await asyncio.sleep(next(pauses))

    async def settle(self, row: Row, result: bytes, completion_tok: int) -> bool:
        """False if the node says that it is not ours. Raises `Refusal` to have it handed back."""
        result_cid = await by_size(result, lambda: cid_of(result))

        def signed(issued_at: int) -> SettleOp:
            digest = self._link.domains.settle(row.job_id, completion_tok, result_cid, issued_at)
            return SettleOp(
                job_id=row.job_id,
                completion_tok=completion_tok,
                result=result,
                signed_location=True,
                issued_at=issued_at,
                signature=self._link.wallet.sign(digest),
            )

        refusals = 0
        for attempt, pause in enumerate(backoff()):
            try:
                await self._link.relay_dated(signed)
                break
            except PieceworkError as error:
                code = error.code if isinstance(error, Refused) else None
                if code in _NO_LONGER_OURS:
                    return False
                now = self._link.now()
                if code == "SlaExpired" or now > row.claimed_at + row.order.sla_secs:
                    raise Refusal("timeout", "The result missed the job's deadline.") from None
                refusals += not is_transient(error)
                if refusals >= SETTLE_REFUSALS and hand_back_is_free(row.claimed_at, now):
                    raise Refusal("result_refused", f"The node refuses it: {error}") from None
                if attempt == 0:
                    log.warning(
                        "Job %(job_id)s is not settled yet, and will be retried: %(reason)s",
                        {"job_id": row.job_id, "reason": error},
                    )
            await asyncio.sleep(pause)
        return True

    async def hand_back(self, job_id: str, code: str, sealed_detail: bytes | None) -> None:
        def signed(issued_at: int) -> FailOp:
            return FailOp(
                job_id=job_id,
                fail_code=code,
                fail_detail=sealed_detail,
                issued_at=issued_at,
                signature=self._link.wallet.sign(self._link.domains.fail(job_id, issued_at)),
            )

        for attempt, pause in enumerate(backoff()):
            try:
                async with asyncio.timeout(REPLY_SECS):
                    await self._link.relay_dated(signed)
                return
            except (PieceworkError, TimeoutError) as error:
                if isinstance(error, Refused) and error.code in _NO_LONGER_OURS:
                    return
                if attempt == 0:
                    log.warning(
                        "Job %(job_id)s is not handed back yet, and will be retried: %(reason)s",
                        {"job_id": job_id, "reason": error},
                    )
            await asyncio.sleep(pause)

    async def has_ended(self, job_id: str) -> bool:
        """By the chain's word. False if the chain cannot be asked."""
        row = await self._beyond_open(job_id)
        return row is not None and row.state.ended

    def _signed_claim(self, job_id: str, issued_at: int) -> ClaimOp:
        signature = self._link.wallet.sign(self._link.domains.claim(job_id, issued_at))
        return ClaimOp(job_id=job_id, issued_at=issued_at, signature=signature)

    async def _beyond_open(self, job_id: str) -> Row | None:
        try:
            row = await self._ledger.job(job_id)
        except PieceworkError:
            return None
        return None if row is None or row.state == State.OPEN else row
