"""One job's life, from its offer to its settlement or hand-back."""

import asyncio
import logging
import math
import time
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from nacl.public import PrivateKey

from piecework.nodeapi import NodeClient, NodeError, backoff
from piecework.protocol.bounded_json import TooManyValues
from piecework.protocol.container import BadContainer
from piecework.protocol.errors import PieceworkError
from piecework.protocol.jobs import State
from piecework.protocol.payloads import Task, seal_fail_detail, seal_result
from piecework.protocol.wire.jobs import Job
from piecework.worker.backends.base import Refusal, Request
from piecework.worker.ledger import Ledger, Row
from piecework.worker.models import ServedModel
from piecework.worker.policy import OUTAGE_RETRY_SECS, Listing, objection_to, order_of, time_allowed
from piecework.worker.relay import Relay
from piecework.worker.release import released_key
from piecework.worker.state import SavedJob, StateFolder
from piecework.worker.tally import Tally
from piecework.worker.tasks import Containers, Unservable, by_size, read_task

log = logging.getLogger("piecework.worker")

MAX_RESULT_BYTES = 128 * 2**20
# A job that was in hand at one crash gets this many more tries. After that it may be the cause.
MAX_RESUMES = 1


class Skipped(PieceworkError):
    """A job was not claimed."""

    def __init__(self, reason: str, *, for_good: bool = False, outage: bool = False) -> None:
        super().__init__(reason)
        self.for_good = for_good
        self.outage = outage


def _is_brief_outage(error: PieceworkError) -> bool:
    """Whether the node cannot relay for anybody just now, and asks to be tried again soon."""
    return (
        isinstance(error, NodeError)
        and error.status == 503
        and error.retry_after <= OUTAGE_RETRY_SECS
    )


class Runner:
    def __init__(
        self,
        link: NodeClient,
        ledger: Ledger,
        state: StateFolder,
        provider_id: int,
        box_key: PrivateKey,
    ) -> None:
        self._link = link
        self._ledger = ledger
        self._saved = state.jobs
        self._provider_id = provider_id
        self._box_key = box_key
        self._relay = Relay(link, ledger)
        self._containers = Containers(link)
        self._limits: set[asyncio.Timeout] = set()
        self._stop_at = math.inf
        self.tally = Tally()

    def wind_down(self, secs: float) -> None:
        """Claim no more, and hand back whatever is still running in `secs`."""
        self._stop_at = asyncio.get_running_loop().time() + secs
        for limit in self._limits:
            if not limit.expired():
                limit.reschedule(min(limit.when() or math.inf, self._stop_at))

    async def check(self, offer: Job, listing: Listing) -> bytes | None:
        """The offer's container, once the offer is known to be true and worth claiming."""
        if objection := objection_to(offer, listing):
            raise Skipped(objection, for_good=True)
        try:
            # The node's word is not enough: it could show better rates than the client signed.
            row = await self._ledger.job(offer.job_id)
            if row is None or row.state != State.OPEN:
                raise Skipped("the chain does not show it as open")
            if row.order != order_of(offer):
                raise Skipped("the chain has other terms than the node offered")
            return await self._fetch(row, listing.model)
        except PieceworkError as error:
            raise Skipped(str(error), for_good=isinstance(error, BadContainer)) from None
        except Exception as error:  # The job would be offered again after a restart.
            raise Skipped(f"checking it raised {type(error).__name__}", for_good=True) from None

    async def take(
        self,
        offer: Job,
        listing: Listing,
        container: bytes | None,
        claimed: Callable[[], None],
        computed: Callable[[], Awaitable[None]],
    ) -> None:
        """Claim an offer that has been checked, and see the job to its end."""
        async with self._containers.room_for(container):
            if self._stop_at < math.inf:
                raise Skipped("the worker is stopping")
            try:
                row = await self._relay.claim(offer.job_id)
            except PieceworkError as error:
                raise Skipped(str(error), outage=_is_brief_outage(error)) from None
            if row is None:
                await self._hand_back(offer.job_id, Refusal("claim_unconfirmed"), None)
                raise Skipped("the chain does not show the claim that the node reported")
            if not self.holds(row):
                raise Skipped("it is no longer open")
            claimed()
            self.tally.claimed += 1

            async def fetched() -> bytes | None:
                return container

            is_known = row.job_id in self._saved.job_ids
            saved = await self._saved.load(row.job_id) if is_known else SavedJob()
            if saved.result is None:
                await self._work(row, listing.model, fetched, computed)
            else:
                # A reorg has reopened the job, and its client may have this result already.
                await computed()
                await self._settle(row, saved.result, saved.completion_tok, None, time.monotonic())

    def holds(self, row: Row) -> bool:
        return row.state == State.CLAIMED and row.provider_id == self._provider_id

    async def is_dismissed(self) -> bool:
        """By the chain's word, since a node that is reading the logs again knows no provider."""
        try:
            return await self._ledger.standing(self._link.wallet.address) is None
        except PieceworkError:
            return False

    async def resume(self, row: Row, model: ServedModel | None) -> None:
        """See to the end a job that was claimed before a restart."""
        saved = await self._saved.load(row.job_id)
        # No crash counts against a result: it is our own, bounded, and sent without being parsed.
        if saved.result is not None:
            await self._settle(row, saved.result, saved.completion_tok, None, time.monotonic())
        elif saved.resumes >= MAX_RESUMES:
            await self._hand_back(row.job_id, Refusal("worker_crashed"), None)
        elif model is None:
            await self._hand_back(row.job_id, Refusal("model_not_served"), None)
        else:
            log.info("Resuming job %(job_id)s.", {"job_id": row.job_id})
            await self._saved.save(row.job_id, SavedJob(resumes=saved.resumes + 1))
            await self._work(row, model, lambda: self._fetch_patiently(row, model))

    async def let_go(self, job_id: str) -> None:
        """Drop what is saved of an ended job, unless a reorg could still bring the job back.

        What is kept comes up again in each sweep.
        """
        if await self._ledger.ending_is_confirmed(job_id):
            await self._saved.discard(job_id)

    async def _work(
        self,
        row: Row,
        model: ServedModel,
        fetch: Callable[[], Awaitable[bytes | None]],
        computed: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        started = time.monotonic()
        allowed = time_allowed(model.timeout, row.claimed_at, row.order.sla_secs, self._link.now())
        result_key = None
        try:
            async with self._limited(allowed), _contained(row.job_id):
                task = await self._open(await fetch(), row, model)
                result_key = task.result_key
                if allowed == 0:
                    raise Refusal("timeout", "The job's deadline came before it could be run.")
                result, completion_tok = await _compute(task, row, model)
        except Refusal as refusal:
            if isinstance(refusal, Unservable):
                result_key = refusal.result_key
            await self._hand_back(row.job_id, refusal, result_key)
        else:
            await self._saved.save(
                row.job_id, SavedJob(result=result, completion_tok=completion_tok)
            )
            if computed is not None:
                await computed()
            await self._settle(row, result, completion_tok, result_key, started)

    async def _open(self, container: bytes | None, row: Row, model: ServedModel) -> Task:
        if container is None:
            raise Unservable("task_too_large", f"The limit is {model.max_task_bytes:,} bytes.")
        key: PrivateKey | bytes = self._box_key
        if row.order.designated == 0:
            key = await released_key(self._link, row.job_id, container, self._relay.has_ended)
        return await by_size(container, lambda: read_task(container, row, key))

    async def _settle(
        self, row: Row, result: bytes, completion_tok: int, result_key: bytes | None, since: float
    ) -> None:
        try:
            settled = await self._relay.settle(row, result, completion_tok)
        except Refusal as refusal:
            await self._hand_back(row.job_id, refusal, result_key)
            return
        if settled:
            await self.let_go(row.job_id)
            seconds = round(time.monotonic() - since, 3)
            self.tally.note_settled(row.order, completion_tok, seconds)
            fields = {"job_id": row.job_id, "seconds": seconds}
            log.info("Settled job %(job_id)s in %(seconds).2f s.", fields)
        elif await self._relay.has_ended(row.job_id):
            await self.let_go(row.job_id)
            log.info("Job %(job_id)s has ended.", {"job_id": row.job_id})
        else:
            # The node's endpoint may be behind the claim. The next sweep finds the saved result.
            kept = "The node does not show job %(job_id)s as ours. Its result is kept."
            log.info(kept, {"job_id": row.job_id})

    async def _hand_back(self, job_id: str, refusal: Refusal, result_key: bytes | None) -> None:
        detail = None
        if result_key is not None and refusal.detail:
            detail = seal_fail_detail(refusal.detail, job_id, result_key)
        await self._relay.hand_back(job_id, refusal.code, detail)
        await self.let_go(job_id)
        self.tally.handed_back[refusal.code] += 1
        log.info("Handed back job %(job_id)s: %(code)s.", {"job_id": job_id, "code": refusal.code})

    async def _fetch(self, row: Row, model: ServedModel) -> bytes | None:
        return await self._containers.fetch(row.task_cid, row.order.c, model.max_task_bytes)

    async def _fetch_patiently(self, row: Row, model: ServedModel) -> bytes | None:
        pauses = backoff()
        while True:
            try:
                return await self._fetch(row, model)
            except PieceworkError:
                await asyncio.sleep(next(pauses))

    @asynccontextmanager
    async def _limited(self, secs: float) -> AsyncIterator[None]:
        """Turns the end of the job's time, or of the worker's, into a refusal."""
        now = asyncio.get_running_loop().time
        limit = asyncio.timeout_at(min(now() + secs, self._stop_at))
        try:
            async with limit:
                self._limits.add(limit)
                yield
        except TimeoutError:
            if limit.when() == self._stop_at:
                raise Refusal("worker_stopping", "The provider stopped. Order it again.") from None
            raise Refusal("timeout", f"The job was not done within {secs:g} s.") from None
        finally:
            self._limits.discard(limit)


async def _compute(task: Task, row: Row, model: ServedModel) -> tuple[bytes, int]:
    """The sealed result, and the output units to bill."""
    order = row.order
    request = Request(row.job_id, row.owner, task.input, order.units_in, order.units_out)
    reply = await model.backend.run(request)
    try:
        result = seal_result(reply.body, row.job_id, task)
    except TooManyValues as error:
        raise Refusal("result_too_large", f"The result {error.cause}.") from None
    if len(result) > MAX_RESULT_BYTES:
        raise Refusal("result_too_large", f"The result passed {MAX_RESULT_BYTES:,} bytes.")
    return result, min(reply.completion_tok, order.units_out)


@asynccontextmanager
async def _contained(job_id: str) -> AsyncIterator[None]:
    """Turns whatever a task provokes into a refusal, an exit or a native panic included."""
    try:
        yield
    except (Refusal, KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        running = asyncio.current_task()
        if isinstance(error, asyncio.CancelledError) and running and running.cancelling():
            raise
        # Its text may quote the task or the provider's secrets, so neither side is shown it.
        kind = type(error).__name__
        frames = traceback.extract_tb(error.__traceback__)[-3:]
        where = " < ".join(f"{frame.filename}:{frame.lineno}" for frame in reversed(frames))
        fields = {"job_id": job_id, "error": kind, "where": where}
        log.error("Job %(job_id)s raised %(error)s at %(where)s.", fields)
        raise Refusal("backend_error", f"The provider's back end raised {kind}.") from None
