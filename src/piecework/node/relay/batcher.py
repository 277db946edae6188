"""Takes operations from the outbox to the chain: batch, simulate, send, index, record the outcome.

Each kind of operation has a queue. The batcher sends whatever has queued, and never waits for a
batch to fill: batches form by themselves while the one before is being simulated and signed.
"""

import asyncio
import logging
import time
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlalchemy import Connection

from piecework.chain.abi.calls import Call
from piecework.chain.abi.events import Event
from piecework.chain.errors import ChainError, ChainUnreachable, Reverted, RpcError, is_transient
from piecework.chain.logs.follower import Follower
from piecework.chain.registries.contracts import Contracts
from piecework.chain.rpc.confirmations import Confirmations
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.sender import Rejected
from piecework.chain.tx.transactions import TooMuchGas
from piecework.node.cluster.election import LeaderTerm
from piecework.node.market import job_queries
from piecework.node.relay import job_costs, outbox_queries
from piecework.node.relay.calls import call_for, skipped_lines
from piecework.node.relay.gas_estimates import DEPOSIT_LIMITS, record_gas
from piecework.node.relay.held_endings import HELD, HeldEndings
from piecework.node.relay.job_costs import JobMeter, JobSpending
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.offered import OFFER_LAPSED, HeldPosts
from piecework.node.relay.ordering import Ordering, channels_of, subject_of
from piecework.node.relay.outbox import Finished, Outbox
from piecework.node.relay.outbox_queries import Operation, Unconfirmed
from piecework.node.relay.outcomes import OpDropped, OpMined, OpOutcome, OpReverted
from piecework.node.relay.pending import PendingOp, SendQueues, queue_order
from piecework.node.relay.reorg_watch import ReorgWatch
from piecework.node.relay.sender_pool import IsDecisive, SenderPool
from piecework.node.relay.simulation import BatchSimulator
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import GasBudget
from piecework.protocol.jobs import State
from piecework.runtime.retry import Backoff

log = logging.getLogger(__name__)

# Operations that come one by one are sent one by one, and any past this many miss their block.
_IN_FLIGHT_PER_KIND = 64
MAX_ATTEMPTS = 3
_OUTAGE_BACKOFF = Backoff(0.25, 5)
_UNSEEN_CLAIM = (OpReverted("NotClaimed"), OpReverted("UnknownJob"))
_READ_AGAIN_PAUSES = (0, 0.5, 2)
_PHASES: dict[str, job_queries.Phase] = {
    "Posted": "posted",
    "Claimed": "claimed",
    "Settled": "ended",
    "Ended": "ended",
}


@dataclass(eq=False)
class Batcher:
    """Sends the outbox's operations, for one term of one leader."""

    _term: LeaderTerm
    _outbox: Outbox
    _senders: SenderPool
    _simulator: BatchSimulator
    _contracts: Contracts
    _follower: Follower
    _confirmations: Confirmations
    _receipt_timeout_secs: float
    _unpaid: Callable[[Operation], Awaitable[OpReverted | None]]
    """Says why nothing has paid for a channel's operation, once those before it are indexed."""
    _treasury: Callable[[], str]
    _budget: GasBudget

    def __post_init__(self) -> None:
        self._ordering = Ordering(needed=len(self._senders.senders) > 1)
        self._meter = JobMeter()
        self._queues = SendQueues()
        self._held = HeldPosts(
            self._term,
            self._outbox,
            self._queues,
            self._budget,
            self._receipt_timeout_secs,
            self._may_refuse,
            self._finish,
        )
        self._watch = ReorgWatch(self._term, self._outbox, self._senders, self._events_in)
        self._endings = HeldEndings(self._term, self._outbox, self._watch.queue_again)
        self._tasks = asyncio.TaskGroup()

    async def run(self) -> None:
        batch_of = await self._term.read(outbox_queries.assignments)
        unconfirmed = await self._term.read(outbox_queries.unconfirmed_batches)
        with self._outbox.feeding(self._queues):
            async with self._tasks:
                await self._resume(batch_of, unconfirmed)
                del unconfirmed  # Or every batch in it would stay in memory for the whole term.
                self._tasks.create_task(self._held.run())
                self._tasks.create_task(self._endings.run())
                for kind in KINDS:
                    self._tasks.create_task(self._run_queue(kind))

    async def _resume(self, batch_of: Mapping[str, str], unconfirmed: list[Unconfirmed]) -> None:
        """Go on with the outbox as the last term left it."""
        signed = self._senders.batches
        interrupted: dict[str, list[PendingOp]] = defaultdict(list)
        # In the order of the queues, which is that of a transaction's lines.
        for op in sorted(self._outbox.pending.values(), key=queue_order):
            batch = batch_of.get(op.entry.id)
            op.batch = batch if batch in signed else None
            op.is_acknowledged, op.is_released = True, op.batch is not None
            if op.batch is None:
                self._queues.put([op])
            else:
                interrupted[op.batch].append(op)

        for ops in interrupted.values():
            self._ordering.resume(ops)
            self._tasks.create_task(self._deliver_in_order(ops, lambda: None))
        for each in unconfirmed:
            if each.batch.startswith(HELD):
                self._endings.hold(each)
            else:
                if entry := each.lines[0]:  # A channel's operation is alone in its batch.
                    self._senders.note_channels(each.batch, channels_of(entry.operation))
                self._tasks.create_task(self._watch.until_final(each))
        for finished in signed - interrupted.keys() - {each.batch for each in unconfirmed}:
            await self._senders.forget(finished, is_finished=True)

    async def _run_queue(self, kind: str) -> None:
        in_flight = asyncio.Semaphore(_IN_FLIGHT_PER_KIND)
        while True:
            await in_flight.acquire()
            taken = [self._outbox.pending[key] for key in await self._queues.take(kind)]
            if refused := self._endings.refusals(taken):
                await self._finish(refused)
                taken = [op for op in taken if op not in refused]
            if kind == "postAndClaim":
                taken = await self._without_late(taken)
            if not (ops := self._ordering.start(taken)):
                in_flight.release()
                continue

            signed = asyncio.Event()
            delivery = self._tasks.create_task(self._deliver_in_order(ops, signed.set))
            delivery.add_done_callback(lambda _: in_flight.release())
            await signed.wait()

    async def _without_late(self, claims: list[PendingOp]) -> list[PendingOp]:
        """Finish the early claims whose orders no longer wait for them, and return the rest."""
        timely = [op for op in claims if self._contracts.post_and_claim and self._held.post_of(op)]
        await self._finish({op: OFFER_LAPSED for op in claims if op not in timely})
        return timely

    async def _deliver_in_order(self, ops: list[PendingOp], on_signed: Callable[[], None]) -> None:
        await self._deliver(ops, on_signed)
        self._queues.put(self._ordering.end(ops))

    async def _deliver(self, ops: list[PendingOp], on_signed: Callable[[], None]) -> None:
        """Send one batch. In the end, each operation is finished or back in its queue."""
        try:
            call, gas = self._call(ops), None
            if ops[0].batch is None:
                if unpaid := await self._unpaid(ops[0].operation):
                    await self._finish({ops[0]: unpaid})
                    return
                await self._simulator.prepare()
                # A lone operation is simulated by the sender's gas estimate.
                if len(ops) > 1 and not (gas := await self._simulator.cached_gas(ops, call)):
                    if not (ops := await self._without_reverting(ops, call)):
                        return
                    call = self._call(ops)
                    gas = await self._simulator.estimated_gas(ops, call)
                elif ops[0].operation.kind in DEPOSIT_LIMITS:
                    limit, too_costly = DEPOSIT_LIMITS[ops[0].operation.kind]
                    if not (gas := await self._simulator.deposit_gas(ops[0], call, limit)):
                        await self._finish({ops[0]: too_costly})
                        return
            batch, entry_ids = ops[0].batch or uuid.uuid4().hex, [op.entry.id for op in ops]
            for op in ops:
                op.batch = batch
            receipt = await self._senders.send(
                call,
                batch,
                entry_ids,
                on_signed,
                gas,
                self._judge(ops),
                channels_of(ops[0].operation),
            )
        except (Reverted, TooMuchGas, Rejected) as error:
            await self._unassign(ops)
            await self._bisect(ops, error, on_signed)
        except (ChainUnreachable, RpcError) as error:
            await self._unassign(ops)
            # An endpoint that rejects a batch again may be at a limit of its own on gas or size.
            can_isolate = len(ops) > 1 or not ops[0].is_droppable
            if isinstance(error, RpcError) and ops[0].outages and can_isolate:
                await self._bisect(ops, error, on_signed)
            else:
                await self._back_off(ops, error)
        else:
            if receipt is None:
                await self._unassign(ops)
                self._queues.put(ops)
            else:
                await self._conclude(ops, receipt)
        finally:
            on_signed()

    def _judge(self, ops: list[PendingOp]) -> IsDecisive | None:
        """Return the test of a copy's receipt, or None if no other key may send a copy.

        A stuck transaction may yet be mined, and apply a line that its copy could not. So a lone
        line's copy counts only if it applies. Several could be applied by halves.
        """
        kind = ops[0].operation.kind

        def applied(receipt: TxReceipt) -> bool:
            return receipt.success and not skipped_lines(kind, self._events_in(receipt))

        if KINDS[kind].ends_job:
            return lambda _: True
        return applied if len(ops) == 1 else None

    async def _without_reverting(self, ops: list[PendingOp], call: Call) -> list[PendingOp]:
        """Finish the lines that would be skipped, at no cost in gas, and return the rest."""
        reverted = await self._simulator.reverting(ops, call)
        await self._finish_reverted(reverted)
        return [op for op in ops if op not in reverted]

    async def _finish_reverted(self, reverted: Mapping[PendingOp, OpReverted]) -> None:
        """Finish these, but retry a provider's ending whose claim the endpoint has yet to see."""
        doubted = {
            op: str(subject_of(op.operation))
            for op, why in reverted.items()
            if why in _UNSEEN_CLAIM and not op.is_droppable
        }
        rows = {}
        if doubted:
            rows = await self._term.read(job_queries.progress_by_id, [*doubted.values()])
        claimed = {job_id for job_id, row in rows.items() if row.state == State.CLAIMED}
        early = [op for op, job_id in doubted.items() if job_id in claimed]
        if early:
            lag = ChainError("The endpoint and the index disagree on whether a job is claimed.")
            self._tasks.create_task(self._back_off(early, lag))
        await self._finish({op: why for op, why in reverted.items() if op not in early})

    async def _bisect(
        self, ops: list[PendingOp], error: Exception, on_signed: Callable[[], None]
    ) -> None:
        """Halve a batch that failed as a whole, until the line at fault stands alone."""
        if len(ops) > 1:
            middle = len(ops) // 2
            async with asyncio.TaskGroup() as halves:
                for half in (ops[:middle], ops[middle:]):
                    signed = asyncio.Event()
                    halves.create_task(self._deliver(half, signed.set))
                    await signed.wait()
                # The queue must not wait for a block, or one bad line would hold up everybody.
                on_signed()
        elif isinstance(error, Reverted):
            await self._finish_reverted({ops[0]: OpReverted.from_revert(error.data, error.message)})
        elif isinstance(error, Rejected | RpcError) and not ops[0].is_droppable:
            # Only the endpoint rejects it, perhaps for good, so its queue goes on meanwhile.
            self._tasks.create_task(self._back_off(ops, error))
        else:
            await self._finish({ops[0]: OpDropped("transaction_rejected", str(error))})

    async def _conclude(self, ops: list[PendingOp], receipt: TxReceipt) -> None:
        """Charge a mined transaction's gas, wait for the index, and finish its operations."""
        kind = ops[0].operation.kind
        facts = {"kind": kind, "lines": len(ops), "tx_hash": receipt.tx_hash}
        facts |= {"gas": receipt.gas_used, "fate": "Mined" if receipt.success else "Reverted"}
        log.info("%(fate)s: %(lines)d x %(kind)s in %(tx_hash)s, for %(gas)d gas.", facts)
        operations = [op.operation for op in ops]
        if not receipt.success:
            await record_gas(self._term, operations, receipt, range(len(ops)))
            # The state changed between the simulation and the block. Another one will say how.
            await self._unassign(ops)
            for op in ops:
                op.reverts += 1
            reverted = OpReverted("unknown", message="The transaction reverted.")
            await self._retry(ops, {op: reverted for op in ops if op.reverts >= MAX_ATTEMPTS})
            return

        events = self._events_in(receipt)
        skipped = skipped_lines(kind, events)
        await record_gas(self._term, operations, receipt, skipped)
        if KINDS[kind].channel_function is None:
            spending = self._meter.measure(operations, receipt, skipped)
        else:
            spending = job_costs.of_channels(receipt, events, self._treasury())
        mined = OpMined(receipt.tx_hash, receipt.block)
        await self._until_indexed(receipt, events)
        outcomes: dict[PendingOp, OpOutcome] = {
            op: skipped.get(line, mined) for line, op in enumerate(ops)
        }
        lines = [None if line in skipped else op.entry for line, op in enumerate(ops)]
        if kind == "postAndClaim":
            unposted = skipped_lines("post", events)
            for line, op in enumerate(ops):
                if line not in unposted and (post := self._held.post_of(op)):
                    outcomes[post] = mined
                    lines[line] = lines[line] or post.entry
        assert ops[0].batch is not None
        if await self._is_final_once_mined():
            await self._finish(outcomes, spending=spending)
            await self._senders.forget(ops[0].batch, is_finished=True)
            return

        unconfirmed = Unconfirmed(ops[0].batch, lines)
        await self._finish(outcomes, unconfirmed, spending, events)
        self._tasks.create_task(self._watch.until_final(unconfirmed))

    async def _is_final_once_mined(self) -> bool:
        with suppress(ChainError):
            return await self._confirmations.is_development()
        return False

    def _events_in(self, receipt: TxReceipt) -> list[Event]:
        return [event for raw in receipt.logs if (event := self._contracts.decode(raw))]

    async def _until_indexed(self, receipt: TxReceipt, events: Sequence[Event]) -> None:
        """Wait until the index has the transaction.

        A response promises that every read shows the write, and only the index keeps its blob.
        """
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

    async def _back_off(self, ops: list[PendingOp], outage: Exception) -> None:
        log.warning("Relaying is held up: %s", outage)
        await asyncio.sleep(_OUTAGE_BACKOFF.delay(ops[0].outages + 1))
        for op in ops:
            op.outages += 1
        dropped = [op for op in ops if self._may_drop(op, outage)]
        await self._retry(ops, dict.fromkeys(dropped, OpDropped("chain_unreachable", str(outage))))

    def _may_drop(self, op: PendingOp, outage: Exception) -> bool:
        if not self._may_refuse(op) and is_transient(outage):
            return False
        return op.is_droppable and op.outages >= MAX_ATTEMPTS

    def _may_refuse(self, op: PendingOp) -> bool:
        """Return whether the operation's HTTP caller can still receive an error."""
        is_late = time.monotonic() > op.held_since + self._receipt_timeout_secs
        return not (op.is_acknowledged or is_late)

    async def _retry(self, ops: list[PendingOp], given_up: Mapping[PendingOp, OpOutcome]) -> None:
        self._queues.put([op for op in ops if op not in given_up])
        await self._finish(given_up)

    async def _unassign(self, ops: list[PendingOp]) -> None:
        if ops[0].batch is not None:
            await self._senders.forget(ops[0].batch, is_finished=False)
        for op in ops:
            op.batch = None

    async def _finish(
        self,
        outcomes: Mapping[PendingOp, OpOutcome],
        unconfirmed: Unconfirmed | None = None,
        spending: JobSpending | None = None,
        events: Sequence[Event] = (),
    ) -> None:
        """Remove operations and publish their outcomes in one commit, so none is sent later."""
        endings = await self._endings.select(outcomes, events)

        def remove(db: Connection) -> Finished:
            mined = [op.entry.id for op, end in outcomes.items() if isinstance(end, OpMined)]
            failed = [op.entry.id for op, end in outcomes.items() if not isinstance(end, OpMined)]
            outbox_queries.remove(db, mined + failed)
            # Their requests may be long gone. Any gas that was wasted is charged by the receipt.
            paid = [op.entry.id for op in outcomes if KINDS[op.operation.kind].pays_gas_fee]
            sponsored_gas_queries.close(
                db, [key for key in mined if key not in paid], failed + paid
            )
            if spending is not None:
                job_costs.add(db, spending.costs, spending.claimed, int(time.time()))
            for row in filter(None, (unconfirmed, endings)):
                outbox_queries.add_unconfirmed(db, row)
            return Finished.of(outcomes)

        if endings is not None:
            self._endings.hold(endings)
        if outcomes:
            await self._term.write_and_publish(remove)
            # The rest of their batch may be long in being mined.
            self._queues.put(self._ordering.end(outcomes))

    def _call(self, ops: Sequence[PendingOp]) -> Call:
        return call_for(self._contracts, [op.operation for op in ops])
