"""Long polls: a client's wait for its jobs, and a provider's wait for offers."""

import asyncio
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, contextmanager
from dataclasses import replace

from sqlalchemy import Connection

from piecework.chain.rpc.clock import ChainClock
from piecework.node.cluster.bus import EventBus, Stamp
from piecework.node.cluster.wakeups import Wakeups
from piecework.node.db.database import Database
from piecework.node.index_view import IndexView, new_jobs_topic
from piecework.node.market import job_queries
from piecework.node.market.job_queries import JobFilter, JobRow, OpenJob
from piecework.node.market.leases import OfferLease, OfferLeases, Polled
from piecework.node.market.unposted import UnpostedOrders
from piecework.node.market.views import job_view, state_of
from piecework.protocol.jobs import State
from piecework.protocol.wire.jobs import Offers, WaitAnswer

# A wait takes one slot of the limit, and one more for each so many jobs that it watches.
JOBS_IN_A_SLOT = 32
# Expiries, deadlines and lapsed leases make no event, and a chain's clock can jump.
_CLOCK_CHECK_SECS = 1.0
_HEARTBEAT_SECS = 2.0


class LongPolls:
    def __init__(
        self,
        database: Database,
        index: IndexView,
        clock: ChainClock,
        wakeups: Wakeups,
        bus: EventBus,
        leases: OfferLeases,
        unposted: UnpostedOrders,
        has_escrow_key: bool,
    ) -> None:
        self._database = database
        self._index = index
        self._clock = clock
        self._wakeups = wakeups
        self._bus = bus
        self._leases = leases
        self._unposted = unposted
        self._has_escrow_key = has_escrow_key
        bus.subscribe(Polled, self._on_polled, replay=True)

    async def wait_for_jobs(
        self,
        job_ids: Sequence[str],
        wait_secs: float,
        hold: Callable[[int], AbstractAsyncContextManager[None]],
    ) -> WaitAnswer:
        """Wait until a job needs its client, and return those. `hold` charges the wait limit."""
        is_held = False
        deadline = time.monotonic() + wait_secs
        async with AsyncExitStack() as stack:
            listener = stack.enter_context(self._wakeups.listen(job_ids))
            due_after = await self._due_times(job_ids)
            while True:
                now = await self._now_before(deadline)
                due = [job_id for job_id, after in due_after.items() if now > after]
                unknown = [job_id for job_id in job_ids if job_id not in due_after]
                left = deadline - time.monotonic()
                if due or unknown or left <= 0 or self._wakeups.closed:
                    break
                # At the long-poll limit, still return finished jobs. Reject only what would block.
                if not is_held:
                    await stack.enter_async_context(hold(1 + len(job_ids) // JOBS_IN_A_SLOT))
                    is_held = True
                if signalled := await listener.wait(min(left, _CLOCK_CHECK_SECS)):
                    moved = [job_id for job_id in job_ids if job_id in signalled]
                    due_after = {k: after for k, after in due_after.items() if k not in signalled}
                    due_after |= await self._due_times(moved)

        rows = await self._database.read(job_queries.by_id, due)
        # A reorg may have come between the two readings.
        views = [
            job_view(row, self._index.catalog, now)
            for row in rows.values()
            if now > _due_after(row)
        ]
        return WaitAnswer(jobs=views, unknown=unknown, now=now, as_of_block=self._index.block)

    async def poll_for_offers(
        self,
        provider_id: int,
        model_id: int,
        wanted: JobFilter,
        *,
        free: int,
        wait_secs: float,
        after_lease: int,
        takes_unposted: bool,
        only_new: bool,
    ) -> Offers:
        """Lease up to `free` open jobs to the provider, waiting for a new lease."""
        slots = self._leases.slots(model_id, provider_id)
        this_poll = Polled(
            model_id,
            provider_id,
            uuid.uuid4().hex,
            is_new=True,
            free=free,
            takes_unposted=takes_unposted,
        )
        started = time.monotonic()
        deadline = started + wait_secs
        await self._bus.publish(this_poll)
        published_at = time.monotonic()

        topics = [new_jobs_topic(model_id), (model_id, provider_id)]
        with self._noting_hang_up(this_poll), self._wakeups.listen(topics) as listener:
            while True:
                now, unleased = await self._now_before(deadline), []
                if slots.poll == this_poll.poll:
                    lookahead = self._leases.lookahead(model_id, slots)
                    if len(slots.leases) < free:
                        matching = self._servable(provider_id, model_id, wanted)
                        found = await self._database.read(
                            job_queries.open_jobs, matching, now, lookahead
                        )
                        if len(found) == lookahead < self._leases.lookahead(model_id, slots):
                            continue  # More were leased during the read, so it stopped short.
                        if takes_unposted:
                            found += await self._unposted_for(model_id, provider_id)
                        unleased = self._leases.unleased(model_id, found)
                    if unleased or time.monotonic() > published_at + _HEARTBEAT_SECS:
                        await self._bus.publish(
                            replace(this_poll, is_new=False, now=now, wanted=unleased)
                        )
                        published_at = time.monotonic()

                superseded = slots.poll != this_poll.poll
                was_beaten = any(job.job_id not in slots.leases for job in unleased)
                if was_beaten and len(slots.leases) < free and not superseded:
                    continue  # Another provider's poll came first, and there may be more jobs.
                has_new_lease = any(lease.cursor > after_lease for lease in slots.leases.values())
                left = deadline - time.monotonic()
                if has_new_lease or superseded or left <= 0 or self._wakeups.closed:
                    break
                await listener.wait(min(left, _CLOCK_CHECK_SECS))

        if slots.leases:
            now = await self._clock.recent(since=started)
        return await self._offers(dict(slots.leases), now, after_lease, takes_unposted, only_new)

    async def _offers(
        self,
        held: Mapping[str, OfferLease],
        now: int,
        after_lease: int,
        takes_unposted: bool,
        only_new: bool,
    ) -> Offers:
        """Return the leased jobs that are still open, and release the others."""
        # Before the index, since an order leaves the outbox only once the index has it.
        early = {
            k: order for k in held if takes_unposted and (order := self._unposted.by_job.get(k))
        }
        seen = {k for k in held if only_new and held[k].cursor <= after_lease and k not in early}

        def read(db: Connection) -> dict[str, JobRow]:
            earlier = job_queries.progress_by_id(db, seen) if seen else {}
            return earlier | job_queries.by_id(db, held.keys() - seen)

        rows = await self._database.read(read) if held else {}
        unposted = {k: order for k, order in early.items() if k not in rows}
        still_open = {k for k, row in rows.items() if state_of(row, now)[0] is State.OPEN}
        self._leases.release(held.keys() - still_open - unposted.keys())
        posted = [k for k in held if k in still_open]
        return Offers(
            jobs=[job_view(rows[k], self._index.catalog, now) for k in posted if k not in seen],
            earlier=[k for k in posted if k in seen],
            unposted=[order.view(self._index.catalog, now) for order in unposted.values()],
            lease_cursor=max([after_lease, *(lease.cursor for lease in held.values())]),
            now=now,
            as_of_block=self._index.block,
        )

    async def _due_times(self, job_ids: Sequence[str]) -> dict[str, int]:
        rows = await self._database.read(job_queries.progress_by_id, job_ids)
        return {job_id: _due_after(row) for job_id, row in rows.items()}

    async def _unposted_for(self, model_id: int, provider_id: int) -> list[OpenJob]:
        """Return the offered orders that need a lease. One that is indexed has had its claim."""
        offered = self._leases.unleased(model_id, self._unposted.open_to(model_id, provider_id))
        ids = [job.job_id for job in offered]
        indexed = await self._database.read(job_queries.progress_by_id, ids) if ids else {}
        return [job for job in offered if job.job_id not in indexed]

    async def _now_before(self, deadline: float) -> int:
        """Return the time. A poll that may still wait will see a jump at its next look."""
        return await (self._clock.recent() if time.monotonic() < deadline else self._clock.now())

    @contextmanager
    def _noting_hang_up(self, poll: Polled) -> Iterator[None]:
        try:
            yield
        except asyncio.CancelledError:
            self._leases.note_hang_up(poll)
            raise

    def _servable(self, provider_id: int, model_id: int, wanted: JobFilter) -> JobFilter:
        """Narrow the filter to what the provider can serve. Some daemons exit on another SLA."""
        # The index may have been rolled back past its registration since the poll came.
        if (provider := self._index.catalog.providers.get(provider_id)) is None:
            return replace(wanted, designated=())
        quoted = tuple(sla for model, sla in provider.asks if model == model_id)
        # Without a key to release, a claim of an open order would only cost its owner the gas fee.
        designated = {0, provider_id} if self._has_escrow_key else {provider_id}
        if wanted.designated is not None:
            designated &= set(wanted.designated)
        return replace(wanted, designated=tuple(designated), slas=quoted or None)

    def _on_polled(self, polled: Polled, stamp: Stamp) -> None:
        self._leases.apply(polled, stamp)
        if polled.is_new:
            self._wakeups.send([(polled.model_id, polled.provider_id)])


def _due_after(row: JobRow) -> int:
    """Return the time after which a job needs its client, because it has ended or is overdue."""
    match row.state:
        case State.OPEN:
            return int(row.expires_at)
        case State.CLAIMED:
            return int(row.claimed_at + row.sla_secs)
    return 0
