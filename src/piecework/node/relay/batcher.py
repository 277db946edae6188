"""Takes operations from the outbox to the chain, as few transactions as the queue allows.

Each kind of operation has a lane. A lane sends whatever has queued and never waits for a batch to
fill: batches form by themselves while the one before is being simulated and signed.
"""

import asyncio
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from sqlalchemy import Connection

from piecework.chain.logs.follower import Follower
from piecework.chain.registries.contracts import Call, Contracts, Event
from piecework.chain.rpc.client import ChainError, ChainUnreachable, Reverted, RpcError
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.rpc.errors import may_pass
from piecework.chain.tx.sender import Rejected, TooMuchGas, TxReceipt
from piecework.node.admission import sponsored_gas_queries
from piecework.node.cluster.election import LeaderTerm
from piecework.node.market import job_queries
from piecework.node.relay import outbox_queries
from piecework.node.relay.calls import (
    KINDS,
    Declined,
    Landed,
    Outcome,
    Unsent,
    call_for,
    skipped_lines,
)
from piecework.node.relay.gas_estimates import DEAR_DEPOSIT, note_gas
from piecework.node.relay.job_meter import JobMeter, Spending
from piecework.node.relay.ordering import Ordering, subject_of
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outbox_queries import Unconfirmed
from piecework.node.relay.pending import Finished, PendingOp, Queued
from piecework.node.relay.sender_pool import LastWord, SenderPool
from piecework.node.relay.simulation import BatchSimulator
from piecework.protocol.jobs import State

log = logging.getLogger(__name__)

# Operations that come one by one are sent one by one, and any past this many miss their block.
_IN_FLIGHT_PER_LANE = 64
_ATTEMPTS = 3
_UNSEEN_CLAIM = (Declined("NotClaimed"), Declined("UnknownJob"))
_READ_AGAIN_PAUSES = (0, 0.5, 2)
_PHASES: dict[str, job_queries.Phase] = {
    "Posted": "posted",
    "Claimed": "claimed",
    "Settled": "ended",
    "Ended": "ended",
}


class Batcher:
    """Lasts for one term of one leader."""

    def __init__(
        self,
        term: LeaderTerm,
        relayer: Outbox,
        keyring: SenderPool,
        previews: BatchSimulator,
        contracts: Contracts,
        follower: Follower,
        depth: Confirmations,
        receipt_timeout_secs: float,
    ) -> None:
        self._term = term
        self._relayer = relayer
        self._keyring = keyring
        self._previews = previews
        self._contracts = contracts
        self._follower = follower
        self._depth = depth
        self._receipt_timeout_secs = receipt_timeout_secs
        self._ordering = Ordering(needed=len(keyring.senders) > 1)
        self._meter = JobMeter()
        self._lanes: dict[str, asyncio.PriorityQueue[tuple[int, str]]] = {
            kind: asyncio.PriorityQueue() for kind in KINDS
        }
        self._tasks = asyncio.TaskGroup()

    def enqueue(self, tickets: Sequence[PendingOp]) -> None:
        for ticket in tickets:
            self._lanes[ticket.entry.operation.kind].put_nowait(_place(ticket))

    def tx_hash_of(self, ticket: PendingOp) -> str | None:
        return None if ticket.batch is None else self._keyring.tx_hash_of(ticket.batch)

    async def run(self) -> None:
        try:
            async with self._tasks:
                await self._take_up()
                for kind in KINDS:
                    self._tasks.create_task(self._run_lane(kind))
        finally:
            self._relayer.lanes = None

    async def _take_up(self) -> None:
        """Go on with the outbox as the last term left it."""
        signed = self._keyring.batches
        batch_of = await self._term.read(outbox_queries.assignments)
        unconfirmed = await self._term.read(outbox_queries.unconfirmed_batches)

        interrupted: dict[str, list[PendingOp]] = defaultdict(list)
        # In the order of the lanes, which is that of a transaction's lines.
        for ticket in sorted(self._relayer.tickets.values(), key=_place):
            batch = batch_of.get(ticket.entry.id)
            ticket.batch = batch if batch in signed else None
            ticket.is_acknowledged = True
            if ticket.batch is None:
                self.enqueue([ticket])
            else:
                interrupted[ticket.batch].append(ticket)
        self._relayer.lanes = self

        for tickets in interrupted.values():
            self._ordering.resume(tickets)
            self._tasks.create_task(self._deliver_in_order(tickets, lambda: None))
        for each in unconfirmed:
            self._tasks.create_task(self._confirm(each))
        for finished in signed - interrupted.keys() - {each.batch for each in unconfirmed}:
            await self._keyring.forget(finished)

    async def _run_lane(self, kind: str) -> None:
        lane, in_flight = self._lanes[kind], asyncio.Semaphore(_IN_FLIGHT_PER_LANE)
        while True:
            await in_flight.acquire()
            taken = [await lane.get()]
            while len(taken) < KINDS[kind].max_lines and not lane.empty():
                taken.append(lane.get_nowait())
            tickets = self._ordering.start([self._relayer.tickets[key] for _, key in taken])
            if not tickets:
                in_flight.release()
                continue

            signed = asyncio.Event()
            delivery = self._tasks.create_task(self._deliver_in_order(tickets, signed.set))
            delivery.add_done_callback(lambda _: in_flight.release())
            await signed.wait()

    async def _deliver_in_order(
        self, tickets: list[PendingOp], on_signed: Callable[[], None]
    ) -> None:
        await self._deliver(tickets, on_signed)
        self.enqueue(self._ordering.end(tickets))

    async def _deliver(self, tickets: list[PendingOp], on_signed: Callable[[], None]) -> None:
        """Ends with every ticket resolved or back in its lane."""
        try:
            call, gas = self._call(tickets), None
            if tickets[0].batch is None:
                await self._previews.prepare()
                # For a lone operation, the sender's gas estimate is the preview.
                if len(tickets) > 1 and not (
                    gas := await self._previews.guessed_gas(tickets, call)
                ):
                    if not (tickets := await self._without_declined(tickets, call)):
                        return
                    call = self._call(tickets)
                    gas = await self._previews.estimated_gas(tickets, call)
                elif tickets[0].entry.operation.kind == "depositWithAuthorization" and not (
                    gas := await self._previews.deposit_gas(tickets[0], call)
                ):
                    await self._finish({tickets[0]: DEAR_DEPOSIT})
                    return
                await self._assign(tickets)
            assert tickets[0].batch is not None
            receipt = await self._keyring.send(
                call, tickets[0].batch, on_signed, gas, self._last_word(tickets)
            )
        except (Reverted, TooMuchGas, Rejected) as error:
            await self._unassign(tickets)
            await self._isolate(tickets, error, on_signed)
        except (ChainUnreachable, RpcError) as error:
            await self._unassign(tickets)
            # An endpoint that refuses a batch again may be at a limit of its own on gas or size.
            if isinstance(error, RpcError) and len(tickets) > 1 and tickets[0].outages:
                await self._isolate(tickets, error, on_signed)
            else:
                await self._wait_out(tickets, error)
        else:
            if receipt is None:
                await self._unassign(tickets)
                self.enqueue(tickets)
            else:
                await self._conclude(tickets, receipt)
        finally:
            on_signed()

    def _last_word(self, tickets: list[PendingOp]) -> LastWord | None:
        """A stuck transaction may yet be mined, and apply a line that its copy could not.

        So a lone line's copy counts only if it applies. Several could be applied by halves, and
        are not copied.
        """
        kind = tickets[0].entry.operation.kind

        def applied(receipt: TxReceipt) -> bool:
            return receipt.success and not skipped_lines(kind, self._events_in(receipt))

        if KINDS[kind].ends_job:
            return lambda _: True
        return applied if len(tickets) == 1 else None

    async def _without_declined(self, tickets: list[PendingOp], call: Call) -> list[PendingOp]:
        """The relayer pays for no line that would be skipped."""
        declined = await self._previews.declined(tickets, call)
        await self._decline(declined)
        return [ticket for ticket in tickets if ticket not in declined]

    async def _decline(self, declined: Mapping[PendingOp, Declined]) -> None:
        """An endpoint that has yet to see a claim must not cost a provider its pay."""
        doubted = {
            ticket: str(subject_of(ticket.entry.operation))
            for ticket, why in declined.items()
            if why in _UNSEEN_CLAIM and not ticket.is_sheddable
        }
        rows = (
            await self._term.read(job_queries.progress_by_id, [*doubted.values()])
            if doubted
            else {}
        )
        early = [
            t for t, key in doubted.items() if key in rows and rows[key].state == State.CLAIMED
        ]
        if early:
            lag = ChainError("The endpoint and the index disagree on whether a job is claimed.")
            self._tasks.create_task(self._wait_out(early, lag))
        await self._finish({t: why for t, why in declined.items() if t not in early})

    async def _isolate(
        self, tickets: list[PendingOp], error: Exception, on_signed: Callable[[], None]
    ) -> None:
        """A call was refused whole. Halve it until the line at fault stands alone."""
        if len(tickets) > 1:
            middle = len(tickets) // 2
            async with asyncio.TaskGroup() as halves:
                for half in (tickets[:middle], tickets[middle:]):
                    signed = asyncio.Event()
                    halves.create_task(self._deliver(half, signed.set))
                    await signed.wait()
                # The lane must not wait for a block, or one bad line would hold up everybody.
                on_signed()
        elif isinstance(error, Reverted):
            await self._decline({tickets[0]: Declined.from_revert(error.data, error.message)})
        elif isinstance(error, Rejected) and not tickets[0].is_sheddable:
            # That is the endpoint's word. The contract has the last, when the signature is stale.
            await self._wait_out(tickets, error)
        else:
            await self._finish({tickets[0]: Unsent("transaction_rejected", str(error))})

    async def _conclude(self, tickets: list[PendingOp], receipt: TxReceipt) -> None:
        kind = tickets[0].entry.operation.kind
        facts = {"kind": kind, "lines": len(tickets), "tx_hash": receipt.tx_hash}
        facts |= {"gas": receipt.gas_used, "fate": "Mined" if receipt.success else "Reverted"}
        log.info("%(fate)s: %(lines)d x %(kind)s in %(tx_hash)s, for %(gas)d gas.", facts)
        operations = [ticket.entry.operation for ticket in tickets]
        if not receipt.success:
            await note_gas(self._term, operations, receipt, range(len(tickets)))
            # The state changed between the simulation and the block. Another one will say how.
            await self._unassign(tickets)
            for ticket in tickets:
                ticket.reverts += 1
            reverted = Declined("unknown", message="The transaction reverted.")
            await self._retry(tickets, {t: reverted for t in tickets if t.reverts >= _ATTEMPTS})
            return

        events = self._events_in(receipt)
        skipped = skipped_lines(kind, events)
        await note_gas(self._term, operations, receipt, skipped)
        spending = self._meter.measure(operations, receipt, skipped)
        landed = Landed(receipt.tx_hash, receipt.block)
        await self._until_indexed(receipt, events)
        outcomes: dict[PendingOp, Outcome] = {
            ticket: skipped.get(line, landed) for line, ticket in enumerate(tickets)
        }
        if await self._is_confirmed_once_mined():
            await self._finish(outcomes, spending=spending)
            await self._unassign(tickets)
            return

        assert tickets[0].batch is not None
        lines = [None if line in skipped else t.entry for line, t in enumerate(tickets)]
        unconfirmed = Unconfirmed(tickets[0].batch, lines)
        await self._finish(outcomes, unconfirmed, spending)
        self._tasks.create_task(self._confirm(unconfirmed))

    async def _is_confirmed_once_mined(self) -> bool:
        with suppress(ChainError):
            return await self._depth.confirmations() == 1
        return False

    async def _confirm(self, sent: Unconfirmed) -> None:
        """After a reorg a transaction may skip what it had applied. That is queued again."""
        lost = {line: entry for line, entry in enumerate(sent.lines) if entry is not None}
        receipt = await self._keyring.confirmed(sent.batch)
        if lost and receipt is not None and receipt.success:
            kind = next(iter(lost.values())).operation.kind
            skipped = skipped_lines(kind, self._events_in(receipt))
            lost = {line: entry for line, entry in lost.items() if line in skipped}
        if lost:
            log.warning("A reorg undid %d operations that were answered: trying again.", len(lost))

        def close(db: Connection) -> Queued | None:
            outbox_queries.remove_unconfirmed(db, sent.batch)
            return Queued("", outbox_queries.add(db, list(lost.values()))) if lost else None

        await self._term.announce(close)
        for entry in lost.values():
            if ticket := self._relayer.tickets.get(entry.id):
                ticket.is_acknowledged = True
        await self._keyring.forget(sent.batch)

    def _events_in(self, receipt: TxReceipt) -> list[Event]:
        return [event for raw in receipt.logs if (event := self._contracts.decode(raw))]

    async def _until_indexed(self, receipt: TxReceipt, events: Sequence[Event]) -> None:
        """An answer promises that every read shows the write, and only the index keeps its blob."""
        await self._follower.reach(receipt.block)
        phase = next((_PHASES[event.name] for event in events if event.name in _PHASES), None)
        if phase is None:
            return
        # An endpoint may leave logs out. After a reorg they are rightly missing, so this ends.
        for pause in _READ_AGAIN_PAUSES:
            indexed = await self._term.read(
                job_queries.jobs_in_transaction, phase, receipt.block, receipt.tx_hash
            )
            if indexed:
                return
            log.warning("The index lacks the logs of %s: reading again.", receipt.tx_hash)
            await asyncio.sleep(pause)
            self._follower.read_again(receipt.block)
            await self._follower.reach(receipt.block)

    async def _wait_out(self, tickets: list[PendingOp], outage: Exception) -> None:
        log.warning("Relaying is held up: %s", outage)
        await asyncio.sleep(min(5, 0.25 * 2 ** min(tickets[0].outages, 5)))
        for ticket in tickets:
            ticket.outages += 1
        shed = [ticket for ticket in tickets if self._may_shed(ticket, outage)]
        await self._retry(tickets, dict.fromkeys(shed, Unsent("chain_unreachable", str(outage))))

    def _may_shed(self, ticket: PendingOp, outage: Exception) -> bool:
        """A refusal is for a caller who is still waiting. To any other it would be a loss."""
        is_late = time.monotonic() > ticket.held_since + self._receipt_timeout_secs
        if (ticket.is_acknowledged or is_late) and may_pass(outage):
            return False
        return ticket.is_sheddable and ticket.outages >= _ATTEMPTS

    async def _retry(self, tickets: list[PendingOp], given_up: Mapping[PendingOp, Outcome]) -> None:
        self.enqueue([ticket for ticket in tickets if ticket not in given_up])
        await self._finish(given_up)

    async def _assign(self, tickets: list[PendingOp]) -> None:
        """Record the grouping before signing, so that a restart finds the same transaction."""
        batch = uuid.uuid4().hex
        await self._term.write(
            outbox_queries.assign, [ticket.entry.id for ticket in tickets], batch
        )
        for ticket in tickets:
            ticket.batch = batch

    async def _unassign(self, tickets: list[PendingOp]) -> None:
        if tickets[0].batch is not None:
            await self._keyring.forget(tickets[0].batch)
        for ticket in tickets:
            ticket.batch = None

    async def _finish(
        self,
        outcomes: Mapping[PendingOp, Outcome],
        unconfirmed: Unconfirmed | None = None,
        spending: Spending | None = None,
    ) -> None:
        """Out of the outbox first: no later term may send what a caller was told is refused."""

        def remove(db: Connection) -> Finished:
            landed = [t.entry.id for t, fate in outcomes.items() if isinstance(fate, Landed)]
            refused = [t.entry.id for t, fate in outcomes.items() if not isinstance(fate, Landed)]
            outbox_queries.remove(db, landed + refused)
            # Their requests may be long gone. Any gas that was wasted is charged by the receipt.
            sponsored_gas_queries.close(db, landed, refused)
            if spending is not None:
                spending.record(db)
            if unconfirmed is not None:
                outbox_queries.add_unconfirmed(db, unconfirmed)
            return Finished.of(outcomes)

        if outcomes:
            await self._term.announce(remove)
            # The rest of their batch may be long in being mined.
            self.enqueue(self._ordering.end(outcomes))

    def _call(self, tickets: Sequence[PendingOp]) -> Call:
        return call_for(self._contracts, [ticket.entry.operation for ticket in tickets])


def _place(ticket: PendingOp) -> tuple[int, str]:
    """Two processes may give out the same position at once."""
    return ticket.entry.position, ticket.entry.id
