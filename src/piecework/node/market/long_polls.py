"""The push channel: requests that are held open until there is something to say."""

import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

from piecework.node.app import Node
from piecework.node.indexer.indexer import book_of
from piecework.node.limits import ANYBODY, Caller
from piecework.node.market import job_queries
from piecework.node.market.job_queries import JobFilter, JobRow
from piecework.node.market.leases import Polled
from piecework.node.market.views import job_view, state_of
from piecework.protocol.jobs import State
from piecework.protocol.wire.jobs import Offers, WaitAnswer

# A wait takes one place, and one more for each so many jobs that it watches.
JOBS_IN_A_PLACE = 32
# Expiries, deadlines and lapsed leases make no event, and a chain's clock can jump.
_CLOCK_CHECK_SECS = 1.0
_CHECK_IN_SECS = 2.0


async def wait_for_jobs(
    node: Node, job_ids: Sequence[str], wait_secs: float, who: Callable[[], Awaitable[Caller]]
) -> WaitAnswer:
    room, places, seated = node.limits.waits, 1 + len(job_ids) // JOBS_IN_A_PLACE, False
    give_up_at = time.monotonic() + wait_secs
    with node.signals.listen(job_ids) as listener, ExitStack() as seat:
        progress = await node.database.read(job_queries.progress_by_id, job_ids)
        while True:
            now = await node.clock.now()
            due = [job_id for job_id, row in progress.items() if _needs_its_client(row, now)]
            unknown = [job_id for job_id in job_ids if job_id not in progress]
            left = give_up_at - time.monotonic()
            if due or unknown or left <= 0 or node.signals.closed:
                break
            # Anyone can fill the room, so only the waiting is refused, and never the news.
            if not seated:
                seat.enter_context(
                    room.place(places, ANYBODY if room.fits(places) else await who())
                )
                seated = True
            if signalled := await listener.wait(min(left, _CLOCK_CHECK_SECS)):
                moved = [job_id for job_id in job_ids if job_id in signalled]
                progress = {k: row for k, row in progress.items() if k not in signalled}
                progress |= await node.database.read(job_queries.progress_by_id, moved)

    rows = await node.database.read(job_queries.by_id, due)
    # A reorg may have come between the two readings.
    views = [
        job_view(row, node.catalog, now) for row in rows.values() if _needs_its_client(row, now)
    ]
    return WaitAnswer(jobs=views, unknown=unknown, now=now, as_of_block=node.block)


def _needs_its_client(row: JobRow, now: int) -> bool:
    state, _ = state_of(row, now)
    return state.ended or (state is State.CLAIMED and now > row.claimed_at + row.sla_secs)


async def poll_for_offers(
    node: Node,
    provider_id: int,
    model_id: int,
    wanted: JobFilter,
    *,
    free: int,
    wait_secs: float,
    after_lease: int,
) -> Offers:
    desk = node.book.desk(model_id, provider_id)
    this_poll = Polled(model_id, provider_id, uuid.uuid4().hex, is_new=True, free=free)
    give_up_at = time.monotonic() + wait_secs
    await node.news.tell(this_poll)
    told_at = time.monotonic()

    with node.signals.listen([book_of(model_id), (model_id, provider_id)]) as listener:
        while True:
            now, unleased = await node.clock.now(), []
            if desk.poll == this_poll.poll:
                lookahead = node.book.lookahead(model_id, desk)
                if len(desk.leases) < free:
                    matching = _servable(node, provider_id, model_id, wanted)
                    found = await node.database.read(
                        job_queries.open_jobs, matching, now, lookahead
                    )
                    if len(found) == lookahead < node.book.lookahead(model_id, desk):
                        continue  # More were leased during the read, so it has not gone far enough.
                    unleased = node.book.unleased(model_id, found)
                if unleased or time.monotonic() > told_at + _CHECK_IN_SECS:
                    await node.news.tell(replace(this_poll, is_new=False, now=now, wanted=unleased))
                    told_at = time.monotonic()

            superseded = desk.poll != this_poll.poll
            was_beaten = any(job.job_id not in desk.leases for job in unleased)
            if was_beaten and len(desk.leases) < free and not superseded:
                continue  # Another provider's poll came first, and there may be more jobs.
            has_news = any(lease.cursor > after_lease for lease in desk.leases.values())
            left = give_up_at - time.monotonic()
            if has_news or superseded or left <= 0 or node.signals.closed:
                break
            await listener.wait(min(left, _CLOCK_CHECK_SECS))

    leases = dict(desk.leases)
    rows = await node.database.read(job_queries.by_id, leases) if leases else {}
    still_open = {k for k, row in rows.items() if state_of(row, now)[0] is State.OPEN}
    node.book.release(leases.keys() - still_open)
    return Offers(
        jobs=[job_view(rows[k], node.catalog, now) for k in leases if k in still_open],
        lease_cursor=max([after_lease, *(lease.cursor for lease in leases.values())]),
        now=now,
        as_of_block=node.block,
    )


def _servable(node: Node, provider_id: int, model_id: int, wanted: JobFilter) -> JobFilter:
    """A provider is not offered an SLA that it does not quote: some daemons exit on one."""
    # The index may have been rolled back past its registration since the poll came.
    if (provider := node.catalog.providers.get(provider_id)) is None:
        return replace(wanted, designated=())
    quoted = tuple(sla for model, sla in provider.asks if model == model_id)
    # Without a key to release, a claim of an open order would only cost its owner the gas fee.
    designated = {0, provider_id} if node.escrow_keys else {provider_id}
    if wanted.designated is not None:
        designated &= set(wanted.designated)
    return replace(wanted, designated=tuple(designated), slas=quoted or None)
