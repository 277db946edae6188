"""Takes operations from the outbox to the chain, as few transactions as the queue allows.

Each kind of operation has a lane. A lane sends whatever has queued and never waits for a batch to
fill: batches form by themselves while the one before is being simulated and signed.
"""

import asyncio
import hashlib
import itertools
import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from piecework.chain.contracts import Call, Contracts, Event, error_name, simulate
from piecework.chain.follower import Follower
from piecework.chain.rpc import ChainUnreachable, Reverted, Rpc, RpcError
from piecework.chain.sender import Receipt, Rejected, Sender, TooMuchGas
from piecework.chain.transactions import estimate_gas
from piecework.node.relay.calls import (
    KINDS,
    Declined,
    Landed,
    Outcome,
    Unsent,
    call_for,
    skipped_lines,
)
from piecework.node.relay.gas import GasGuesses
from piecework.node.store import jobs, outbox
from piecework.node.store.database import Database
from piecework.node.store.outbox import Entry, Operation

log = logging.getLogger(__name__)

# Operations that come one by one are sent one by one, and any past this many miss their block.
_IN_FLIGHT_PER_LANE = 64
_ATTEMPTS = 3
_APPLIED = bytes(4)
_READ_AGAIN_PAUSES = (0, 0.5, 2)
_PHASES: dict[str, jobs.Phase] = {
    "Posted": "posted",
    "Claimed": "claimed",
    "Settled": "ended",
    "Ended": "ended",
}


@dataclass(eq=False)
class Ticket:
    """An accepted operation. Everybody who submitted the same one holds the same ticket."""

    entry: Entry
    outcome: asyncio.Future[Outcome] = field(default_factory=asyncio.Future)
    batch: str | None = None
    outages: int = 0
    reverts: int = 0
    tally: Callable[[], None] | None = None
    """Called once if the operation lands, however many hold the ticket."""


class Relayer:
    def __init__(
        self,
        database: Database,
        rpc: Rpc,
        contracts: Contracts,
        sender: Sender,
        follower: Follower,
    ) -> None:
        self._database = database
        self._rpc = rpc
        self._contracts = contracts
        self._sender = sender
        self._follower = follower
        self._gas = GasGuesses()
        self._tickets: dict[str, Ticket] = {}
        self._lanes: dict[str, asyncio.PriorityQueue[tuple[int, str]]] = {
            kind: asyncio.PriorityQueue() for kind in KINDS
        }
        self._positions = itertools.count()
        self._interrupted: dict[str, list[Ticket]] = defaultdict(list)

    @property
    def queued(self) -> int:
        return len(self._tickets)

    @property
    def paused(self) -> str | None:
        return self._sender.paused

    def tx_hash_of(self, ticket: Ticket) -> str | None:
        return None if ticket.batch is None else self._sender.tx_hash_of(ticket.batch)

    def holds(self, operation: Operation) -> bool:
        return _id_of(operation) in self._tickets

    async def objection_to(self, operation: Operation) -> Declined | None:
        """Why the chain would refuse the operation, if it were sent alone now."""
        try:
            await simulate(self._rpc, call_for(self._contracts, [operation]), self._sender.address)
        except Reverted as revert:
            return Declined.from_revert(revert.data, revert.message)
        return None

    async def load(self) -> None:
        """Take up the outbox as the last process left it."""
        signed = set(await self._sender.keys())
        for entry, batch in await self._database.read(outbox.load):
            ticket = self._tickets[entry.id] = Ticket(entry)
            self._positions = itertools.count(entry.position + 1)
            if batch is not None and batch in signed:
                ticket.batch = batch
                self._interrupted[batch].append(ticket)
            else:
                self._enqueue([ticket])
        for finished in signed - self._interrupted.keys():
            await self._sender.forget(finished)

    async def accept(self, operations: Sequence[Operation]) -> list[Ticket]:
        """Once this returns, the operations survive a crash."""
        tickets, new = [], []
        for operation in operations:
            entry_id = _id_of(operation)
            if entry_id not in self._tickets:
                new.append(Ticket(Entry(entry_id, next(self._positions), operation)))
                self._tickets[entry_id] = new[-1]
            tickets.append(self._tickets[entry_id])

        if new:
            try:
                await self._database.write(outbox.add, [ticket.entry for ticket in new])
            except Exception:
                failure = Unsent("outbox_unwritable", "The node cannot write to its database.")
                self._resolve(dict.fromkeys(new, failure))
                log.exception("The outbox cannot be written.")
            else:
                self._enqueue(new)
        return tickets

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for tickets in self._interrupted.values():
                tasks.create_task(self._deliver(tickets, lambda: None))
            self._interrupted.clear()
            for kind in KINDS:
                tasks.create_task(self._run_lane(kind, tasks))

    async def _run_lane(self, kind: str, tasks: asyncio.TaskGroup) -> None:
        lane, in_flight = self._lanes[kind], asyncio.Semaphore(_IN_FLIGHT_PER_LANE)
        while True:
            await in_flight.acquire()
            taken = [await lane.get()]
            while len(taken) < KINDS[kind].max_lines and not lane.empty():
                taken.append(lane.get_nowait())

            signed = asyncio.Event()
            tickets = [self._tickets[entry_id] for _, entry_id in taken]
            delivery = tasks.create_task(self._deliver(tickets, signed.set))
            delivery.add_done_callback(lambda _: in_flight.release())
            await signed.wait()

    async def _deliver(self, tickets: list[Ticket], on_signed: Callable[[], None]) -> None:
        """Ends with every ticket resolved or back in its lane."""
        try:
            call, gas = self._call(tickets), None
            if tickets[0].batch is None:
                # For a lone operation, the sender's gas estimate is the preview.
                if len(tickets) > 1 and not (gas := await self._guessed_gas(tickets, call)):
                    if not (tickets := await self._without_declined(tickets, call)):
                        return
                    call = self._call(tickets)
                    gas = await self._estimated_gas(tickets, call)
                await self._assign(tickets)
            receipt = await self._sender.send(
                call, tickets[0].batch, on_recorded=on_signed, enough_gas=gas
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
            await self._conclude(tickets, receipt)
        finally:
            on_signed()

    async def _guessed_gas(self, tickets: list[Ticket], call: Call) -> int | None:
        """The gas that such batches have needed, if every line of this one applies within it."""
        if gas := self._gas.guess(tickets[0].entry.operation.kind, len(tickets)):
            with suppress(Reverted, RpcError):
                if set(await self._preview(tickets, call, gas)) == {_APPLIED}:
                    return gas
        return None

    async def _estimated_gas(self, tickets: list[Ticket], call: Call) -> int:
        gas = await estimate_gas(self._rpc, call, self._sender.address)
        self._gas.learn(tickets[0].entry.operation.kind, len(tickets), gas)
        return gas

    async def _preview(
        self, tickets: list[Ticket], call: Call, gas: int | None = None
    ) -> Sequence[bytes]:
        """For each line, the selector of the error for which it would be skipped."""
        function = KINDS[tickets[0].entry.operation.kind].batch_function
        assert function is not None
        returned = await simulate(self._rpc, call, self._sender.address, gas)
        selectors: Sequence[bytes] = self._contracts.job_registry.decode_result(function, returned)
        return selectors

    async def _without_declined(self, tickets: list[Ticket], call: Call) -> list[Ticket]:
        """The relayer pays for no line that would be skipped."""
        selectors = await self._preview(tickets, call)
        declined = {
            ticket: await self._explain(ticket, selector)
            for ticket, selector in zip(tickets, selectors, strict=True)
            if selector != _APPLIED
        }
        await self._finish(declined)
        return [ticket for ticket in tickets if ticket not in declined]

    async def _explain(self, ticket: Ticket, selector: bytes) -> Declined:
        """A preview gives four bytes. For the token's own words, try the line alone."""
        alone = None if error_name(selector) else await self.objection_to(ticket.entry.operation)
        return alone or Declined.from_revert(selector)

    async def _isolate(
        self, tickets: list[Ticket], error: Exception, on_signed: Callable[[], None]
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
            await self._finish({tickets[0]: Declined.from_revert(error.data, error.message)})
        else:
            await self._finish({tickets[0]: Unsent("transaction_rejected", str(error))})

    async def _conclude(self, tickets: list[Ticket], receipt: Receipt) -> None:
        if not receipt.success:
            # The state changed between the simulation and the block. Another one will say how.
            await self._unassign(tickets)
            for ticket in tickets:
                ticket.reverts += 1
            reverted = Declined("unknown", message="The transaction reverted.")
            await self._retry(tickets, {t: reverted for t in tickets if t.reverts >= _ATTEMPTS})
            return

        events = [event for raw in receipt.logs if (event := self._contracts.decode(raw))]
        skipped = skipped_lines(tickets[0].entry.operation.kind, events)
        landed = Landed(receipt.tx_hash, receipt.block)
        await self._until_indexed(receipt, events)
        await self._finish({t: skipped.get(line, landed) for line, t in enumerate(tickets)})
        await self._unassign(tickets)

    async def _until_indexed(self, receipt: Receipt, events: Sequence[Event]) -> None:
        """An answer promises that every read shows the write, and only the index keeps its blob."""
        await self._follower.reach(receipt.block)
        phase = next((_PHASES[event.name] for event in events if event.name in _PHASES), None)
        if phase is None:
            return
        # An endpoint may leave logs out. After a reorg they are rightly missing, so this ends.
        for pause in _READ_AGAIN_PAUSES:
            indexed = await self._database.read(
                jobs.jobs_in_transaction, phase, receipt.block, receipt.tx_hash
            )
            if indexed:
                return
            log.warning("The index lacks the logs of %s: reading again.", receipt.tx_hash)
            await asyncio.sleep(pause)
            self._follower.read_again(receipt.block)
            await self._follower.reach(receipt.block)

    async def _wait_out(self, tickets: list[Ticket], outage: Exception) -> None:
        log.warning("Relaying is held up: %s", outage)
        await asyncio.sleep(min(5, 0.25 * 2 ** min(tickets[0].outages, 5)))
        for ticket in tickets:
            ticket.outages += 1
        sheddable = KINDS[tickets[0].entry.operation.kind].sheddable
        shed = [ticket for ticket in tickets if sheddable and ticket.outages >= _ATTEMPTS]
        await self._retry(tickets, dict.fromkeys(shed, Unsent("chain_unreachable", str(outage))))

    async def _retry(self, tickets: list[Ticket], given_up: Mapping[Ticket, Outcome]) -> None:
        self._enqueue([ticket for ticket in tickets if ticket not in given_up])
        await self._finish(given_up)

    async def _assign(self, tickets: list[Ticket]) -> None:
        """Record the grouping before signing, so that a restart finds the same transaction."""
        batch = uuid.uuid4().hex
        await self._database.write(outbox.assign, [ticket.entry.id for ticket in tickets], batch)
        for ticket in tickets:
            ticket.batch = batch

    async def _unassign(self, tickets: list[Ticket]) -> None:
        if tickets[0].batch is not None:
            await self._sender.forget(tickets[0].batch)
        for ticket in tickets:
            ticket.batch = None

    async def _finish(self, outcomes: Mapping[Ticket, Outcome]) -> None:
        """Out of the outbox first: a restart must not send what a caller was told is refused."""
        if outcomes:
            await self._database.write(outbox.remove, [ticket.entry.id for ticket in outcomes])
            self._resolve(outcomes)

    def _resolve(self, outcomes: Mapping[Ticket, Outcome]) -> None:
        for ticket, outcome in outcomes.items():
            del self._tickets[ticket.entry.id]
            if ticket.tally is not None and isinstance(outcome, Landed):
                ticket.tally()
            ticket.outcome.set_result(outcome)

    def _enqueue(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            entry = ticket.entry
            self._lanes[entry.operation.kind].put_nowait((entry.position, entry.id))

    def _call(self, tickets: Sequence[Ticket]) -> Call:
        return call_for(self._contracts, [ticket.entry.operation for ticket in tickets])


def _id_of(operation: Operation) -> str:
    return hashlib.sha256(repr((operation.kind, operation.args)).encode()).hexdigest()
