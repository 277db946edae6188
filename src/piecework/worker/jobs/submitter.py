"""Submits gasless claims, settles and hand-backs, retrying through lost replies and outages."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from piecework.chain.registries.reader import RegistryReader
from piecework.chain.registries.views import JobView
from piecework.nodeapi import NodeClient, OpRejected, OutcomeUnknown, is_transient
from piecework.protocol.errors import PieceworkError
from piecework.protocol.ids import cid_of, to_hex
from piecework.protocol.jobs import FRESHNESS, State
from piecework.protocol.wire.ops import ClaimOp, FailOp, SettleOp
from piecework.runtime.retry import Backoff
from piecework.worker.backends.base import Refusal
from piecework.worker.jobs.containers import offload
from piecework.worker.jobs.policy import hand_back_is_free

log = logging.getLogger("piecework.worker")

# A connection can die silently, and the grace period may be running meanwhile.
REPLY_SECS = 45
# How long the chain may take to show a claim that the node says is mined.
CONFIRMATION_SECS = 90
MAX_SETTLE_REJECTIONS = 4
_NO_LONGER_OURS = ("NotClaimed", "NotTheClaimant")


def _offer_has_lapsed(error: PieceworkError) -> bool:
    """Return whether the offer has ended, which it also does by an earlier try of this claim."""
    return isinstance(error, OpRejected) and error.code == "OfferLapsed"


class OpSubmitter:
    def __init__(self, node: NodeClient, registry: RegistryReader) -> None:
        self._node = node
        self._registry = registry

    async def claim_early(self, job_id: str, valid_until: int) -> JobView | None:
        """Claim an unposted order, and return the job as `claim` does.

        Whoever has seen the claim can use it until `valid_until`, even if this raises.
        """
        claim = self._signed_claim(job_id, valid_until - FRESHNESS, unposted=True)
        return await self._claim(job_id, lambda: self._node.relay(claim))

    async def claim(self, job_id: str) -> JobView | None:
        """Claim a job, and return it once the chain shows that it has left Open, to us or not.

        Return None if the node says that it has, and the chain does not confirm it. Raise only
        when it is known that no claim was sent.
        """
        sign = partial(self._signed_claim, job_id)
        return await self._claim(job_id, lambda: self._node.relay_dated(sign))

    async def _claim(self, job_id: str, send: Callable[[], Awaitable[object]]) -> JobView | None:
        in_doubt = False
        left_open_at: float | None = None
        delays = Backoff(0.02, 2).delays()
        while True:
            if left_open_at is None:
                try:
                    async with asyncio.timeout(REPLY_SECS):
                        await send()
                    left_open_at = time.monotonic()
                except (OutcomeUnknown, TimeoutError):
                    in_doubt = True
                except PieceworkError as error:
                    if isinstance(error, OpRejected) and error.code == "NotOpen":
                        left_open_at = time.monotonic()  # perhaps through an earlier claim of ours
                    elif not (in_doubt or _offer_has_lapsed(error)):
                        raise
                    elif not is_transient(error):
                        if job := await self._job_past_open(job_id):
                            return job
                        raise

            if job := await self._job_past_open(job_id):
                return job
            if left_open_at is not None and time.monotonic() - left_open_at > CONFIRMATION_SECS:
                return None
            await asyncio.sleep(next(delays))

    async def settle(self, job: JobView, result: bytes, completion_tok: int) -> bool:
        """Settle, or return False if the job is not ours. Raise `Refusal` to hand it back."""
        job_id = to_hex(job.job_id)
        result_cid = await offload(result, lambda: cid_of(result))

        def signed(issued_at: int) -> SettleOp:
            digest = self._node.domains.settle(job_id, completion_tok, result_cid, issued_at)
            return SettleOp(
                job_id=job_id,
                completion_tok=completion_tok,
                result=result,
                signed_location=True,
                issued_at=issued_at,
                signature=self._node.wallet.sign(digest),
            )

        rejections = 0
        for attempt, delay in enumerate(Backoff().delays()):
            try:
                await self._node.relay_dated(signed)
                break
            except PieceworkError as error:
                code = error.code if isinstance(error, OpRejected) else None
                if code in _NO_LONGER_OURS:
                    return False
                now = self._node.now()
                if code == "SlaExpired" or now > job.claimed_at + job.sla_secs:
                    raise Refusal("timeout", "The result missed the job's deadline.") from None
                rejections += not is_transient(error)
                if rejections >= MAX_SETTLE_REJECTIONS and hand_back_is_free(job.claimed_at, now):
                    raise Refusal("result_refused", f"The node rejected it: {error}") from None
                if attempt == 0:
                    log.warning(
                        "Job %(job_id)s is not settled yet, and will be retried: %(reason)s",
                        {"job_id": job_id, "reason": error},
                    )
            await asyncio.sleep(delay)
        return True

    async def hand_back(self, job_id: str, code: str, sealed_detail: bytes | None) -> None:
        def signed(issued_at: int) -> FailOp:
            return FailOp(
                job_id=job_id,
                fail_code=code,
                fail_detail=sealed_detail,
                issued_at=issued_at,
                signature=self._node.wallet.sign(self._node.domains.fail(job_id, issued_at)),
            )

        for attempt, delay in enumerate(Backoff().delays()):
            try:
                async with asyncio.timeout(REPLY_SECS):
                    await self._node.relay_dated(signed)
                return
            except (PieceworkError, TimeoutError) as error:
                if isinstance(error, OpRejected) and error.code in _NO_LONGER_OURS:
                    return
                if attempt == 0:
                    log.warning(
                        "Job %(job_id)s is not handed back yet, and will be retried: %(reason)s",
                        {"job_id": job_id, "reason": error},
                    )
            await asyncio.sleep(delay)

    async def has_ended(self, job_id: str) -> bool:
        """Return whether the chain shows the job as ended. False if it cannot be read."""
        job = await self._job_past_open(job_id)
        return job is not None and State(job.state).ended

    def _signed_claim(self, job_id: str, issued_at: int, *, unposted: bool = False) -> ClaimOp:
        signature = self._node.wallet.sign(self._node.domains.claim(job_id, issued_at))
        return ClaimOp(job_id=job_id, issued_at=issued_at, signature=signature, unposted=unposted)

    async def _job_past_open(self, job_id: str) -> JobView | None:
        try:
            job = await self._registry.job(job_id)
        except PieceworkError:
            return None
        return job if job.found and job.state != State.OPEN else None
