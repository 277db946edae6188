"""Stores the blobs of admitted operations, and puts the operations in the outbox."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import Connection

from piecework.node.admission.validated import ValidatedOp
from piecework.node.blobs.blob_queries import NewBlob
from piecework.node.blobs.service import Blobs
from piecework.node.errors import ApiError
from piecework.node.relay import outbox_queries
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outbox_queries import Operation
from piecework.node.relay.pending import OutcomeFuture
from piecework.protocol.wire.base import MAX_SMALL_BLOB_BYTES

Rejections = dict[ValidatedOp, ApiError]
Admissions = dict[ValidatedOp, OutcomeFuture | ApiError]
_Exclude = Callable[[Connection], Container[Operation]]


@dataclass(eq=False)
class Enqueuer:
    _blobs: Blobs
    _outbox: Outbox

    @property
    def is_idle(self) -> bool:
        return not self._outbox.queued

    async def store_large(self, orders: Sequence[ValidatedOp]) -> Rejections:
        """Store large containers early, so that a slow store holds up no other request's turn."""
        return await self._store(
            _blobs_of({op: op.content for op in orders if _is_stored_early(op)})
        )

    async def enqueue(
        self, ops: Sequence[ValidatedOp], exclude: _Exclude | None = None
    ) -> Admissions:
        """Queue the operations in one write. No operation is durable before its blob."""
        blobs = _blobs_of({op: None if _is_stored_early(op) else op.content for op in ops})
        needs_no_file = all(blob.content is None or blob.is_small for blob in blobs.values())
        if needs_no_file and (queued := await self._queue(ops, list(blobs.values()), exclude)):
            return queued
        # Apart from the write, files can be written and other blobs evicted.
        rejected = await self._store(blobs)
        stored = [op for op in ops if op not in rejected]
        return {**rejected, **await self._queue(stored, [], exclude)}

    async def _queue(
        self, ops: Sequence[ValidatedOp], blobs: Sequence[NewBlob], exclude: _Exclude | None
    ) -> Admissions:
        """Store the blobs and queue the operations in one write. If a blob fails, queue none."""
        operations, has_blobs = [op.operation for op in ops], not blobs

        def before_insert(db: Connection) -> Container[Operation]:
            nonlocal has_blobs
            if not (has_blobs := self._blobs.store_within(db, blobs)):
                return set(operations)
            outbox_queries.note_fail_reasons(db, [op.fail_reason for op in ops if op.fail_reason])
            return exclude(db) if exclude else ()

        outcomes = await self._outbox.accept(operations, before_insert)
        if not has_blobs:
            return {}
        for op in ops:
            # On the pending operation, so that copies of a request count once.
            if op.after_mined and (pending := self._outbox.find(op.operation)):
                pending.on_mined = op.after_mined
        return dict(zip(ops, outcomes, strict=True))

    async def _store(self, blobs: Mapping[ValidatedOp, NewBlob]) -> Rejections:
        errors = await self._blobs.store_each(list(blobs.values()))
        return {op: error for op, error in zip(blobs, errors, strict=True) if error}


def _blobs_of(contents: Mapping[ValidatedOp, bytes | None]) -> dict[ValidatedOp, NewBlob]:
    blobs = {}
    for op, content in contents.items():
        if op.operation.kind == "postAndClaim":  # Its container came with its post.
            continue
        cid, payer = op.operation.blob, op.operation.payer
        if cid is not None and payer is None:
            blobs[op] = NewBlob(cid, content, op.stored_for, funded=bool(content), exempt=True)
        elif cid is not None and payer is not None:
            blobs[op] = NewBlob(cid, content, payer, funded=bool(op.operation.escrow))
    return blobs


def _is_stored_early(op: ValidatedOp) -> bool:
    return op.operation.kind == "post" and len(op.content or b"") > MAX_SMALL_BLOB_BYTES
