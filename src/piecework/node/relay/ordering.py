"""Keeps operations on one job or one account in order, when several keys send them.

A simulation sees transactions that are not yet mined. One key's nonces keep those ahead of what
was simulated after them, but two keys' transactions may be mined either way round.
"""

from collections.abc import Hashable, Iterable, Sequence

from piecework.node.relay.calls import KINDS
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.pending import PendingOp
from piecework.protocol.ids import to_hex


def subject_of(operation: Operation) -> Hashable:
    if KINDS[operation.kind].batch_function is not None:
        return operation.job_id or to_hex(operation.args[0])
    return operation.subject or operation.kind


class Ordering:
    def __init__(self, *, needed: bool) -> None:
        self._needed = needed
        self._under_way: dict[Hashable, set[PendingOp]] = {}
        self._waiting: dict[Hashable, list[PendingOp]] = {}

    def start(self, tickets: Sequence[PendingOp]) -> list[PendingOp]:
        """Those that may be sent now, as one batch. `end` gives the others back."""
        if not self._needed:
            return list(tickets)
        ready = []
        for ticket in tickets:
            if (subject := subject_of(ticket.entry.operation)) in self._under_way:
                self._waiting.setdefault(subject, []).append(ticket)
            else:
                ready.append(ticket)
        self.resume(ready)
        return ready

    def resume(self, tickets: Iterable[PendingOp]) -> None:
        """These are under way, whatever else is."""
        for ticket in tickets:
            self._under_way.setdefault(subject_of(ticket.entry.operation), set()).add(ticket)

    def end(self, tickets: Iterable[PendingOp]) -> list[PendingOp]:
        """Those that waited only for these. A ticket may be ended twice."""
        freed: list[PendingOp] = []
        for ticket in tickets if self._under_way else ():
            subject = subject_of(ticket.entry.operation)
            if (others := self._under_way.get(subject)) == {ticket}:
                del self._under_way[subject]
                freed += self._waiting.pop(subject, ())
            elif others:
                others.discard(ticket)
        return freed
