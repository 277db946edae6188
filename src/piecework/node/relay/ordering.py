"""Keeps operations on one job or one account in order, when several keys send them.

A simulation sees transactions that are not yet mined. One key's nonces keep those ahead of what
was simulated after them, but two keys' transactions may be mined either way round. Operations
on one channel always take turns, since each is judged by what the one before has left.
"""

from collections.abc import Hashable, Iterable, Sequence

from piecework.node.relay.kinds import KINDS
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.pending import PendingOp
from piecework.protocol.ids import to_hex


def subject_of(operation: Operation) -> Hashable:
    """Return the job or the account that the operation changes."""
    if operation.subject is None and KINDS[operation.kind].batch_function is not None:
        return operation.job_id or to_hex(operation.args[0])
    return operation.subject or operation.kind


def channels_of(operation: Operation) -> list[str]:
    """Return the ids of the channels that the operation changes."""
    return (operation.subject or "").split() if KINDS[operation.kind].channel_function else []


class Ordering:
    def __init__(self, *, needed: bool) -> None:
        self._needed = needed
        self._in_flight: dict[Hashable, set[PendingOp]] = {}
        self._waiting: dict[Hashable, list[PendingOp]] = {}

    def start(self, ops: Sequence[PendingOp]) -> list[PendingOp]:
        """Return those that may be sent now, as one batch. `end` returns the others later."""
        ready = []
        for op in ops:
            if busy := [subject for subject in self._subjects(op) if subject in self._in_flight]:
                self._waiting.setdefault(busy[0], []).append(op)
            else:
                ready.append(op)
        self.resume(ready)
        return ready

    def resume(self, ops: Iterable[PendingOp]) -> None:
        """Mark these as in flight, whatever else is."""
        for op in ops:
            for subject in self._subjects(op):
                self._in_flight.setdefault(subject, set()).add(op)

    def end(self, ops: Iterable[PendingOp]) -> list[PendingOp]:
        """Return those that waited only for these. An operation may be ended twice."""
        freed: list[PendingOp] = []
        for op in ops if self._in_flight else ():
            for subject in self._subjects(op):
                if (others := self._in_flight.get(subject)) == {op}:
                    del self._in_flight[subject]
                    freed += self._waiting.pop(subject, ())
                elif others:
                    others.discard(op)
        return freed

    def _subjects(self, op: PendingOp) -> Sequence[Hashable]:
        if KINDS[op.operation.kind].channel_function is not None:
            return channels_of(op.operation)
        return [subject_of(op.operation)] if self._needed else ()
