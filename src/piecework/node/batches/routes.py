"""The routes that plan, create, read and cancel batches."""

import hashlib
import time
import uuid
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from sqlalchemy import Connection

from piecework.chain.rpc.clock import ChainClock
from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.auth.sessions import Sessions
from piecework.node.batches import batch_queries
from piecework.node.batches.batch_queries import BatchRow
from piecework.node.batches.plan import plan_for
from piecework.node.batches.runner import NEW_BATCH
from piecework.node.batches.scanning import MAX_FAILED_READS, QUARANTINED
from piecework.node.blobs import blob_queries
from piecework.node.blobs.service import Blobs
from piecework.node.cluster.bus import EventBus
from piecework.node.cluster.wakeups import Wake
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.errors import api_error, busy, invalid, not_found
from piecework.node.http.codec import Codec
from piecework.node.http.openapi import takes
from piecework.node.index_view import IndexView
from piecework.node.market import job_queries
from piecework.node.market.leases import OfferLeases
from piecework.protocol.wire import batches as wire

MAX_UNFINISHED = 1000
# Wallets that have paid for a job are served up to twice this.
MAX_UNFINISHED_IN_ALL = 2000
_CODES = {
    "endpoint": "invalid_endpoint",
    "completion_window": "invalid_completion_window",
    "input_file_id": "invalid_input_file",
}
_OUTCOMES = ("completed", "failed", "expired", "cancelled")
_UNREADABLE = wire.FileError(
    code="invalid_input_file", message="The node can no longer read the file. Upload it again."
)
_QUARANTINED = wire.FileError(code="invalid_input_file", message=QUARANTINED)


def routes(
    database: Database,
    index: IndexView,
    clock: ChainClock,
    blobs: Blobs,
    leases: OfferLeases,
    bus: EventBus,
    sessions: Sessions,
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    logged_in = Depends(sessions.required)
    router = APIRouter(tags=["batches"], dependencies=[logged_in, Depends(index.ready)])

    @router.post(
        "/v1/batches",
        response_model=wire.Batch,
        responses={402: {"model": wire.Plan}},
        openapi_extra=takes(wire.PlanRequest, wire.NewBatch),
    )
    async def create_batch(
        session: Annotated[SessionOwner, logged_in],
        request: Request,
        idempotency_key: Annotated[str | None, Header()] = None,
    ) -> Response:
        """Start to post a file's orders. Without `input_file_id`, return a plan instead."""
        body = await callers.read_json(request)
        if body.get("input_file_id") is None:
            wanted = codec.parse(wire.PlanRequest, body, _CODES)
            async with callers.hold(callers.limits.searches, request):
                workloads = await database.search(job_queries.workloads, await clock.now())
                return codec.response(plan_for(wanted, index.catalog, leases, workloads), 402)

        asked = codec.parse(wire.NewBatch, body, _CODES)
        batch_id = _id_for(session.address, idempotency_key)

        def repeated(db: Connection) -> BatchRow | None:
            # A second batch of the same orders would report the lines that are paid for as errors.
            if idempotency_key:
                return batch_queries.owned(db, session.address, batch_id)
            return batch_queries.running_as(db, session.address, asked)

        if earlier := await database.read(repeated):
            _require_same(earlier, asked)
            async with callers.hold(callers.limits.searches, request):
                return codec.response(await with_progress(earlier))
        file = await database.read(_input_file, session.address, asked.input_file_id)
        # It will need storage for its report.
        await blobs.require_space(session.address, file.cid)

        now, window = await clock.now(), wire.WINDOW_SECS[asked.completion_window]
        values = dict(asked) | {
            "id": batch_id,
            "owner": session.address,
            "input_cid": file.cid,
            "total": file.lines,
            "metadata": asked.metadata or {},
            "created_at": now,
            "expires_at": now + window,
        }
        keep_until, caller = int(time.time()) + 2 * window, await callers.of_wallet(session.address)
        most = MAX_UNFINISHED_IN_ALL * (2 if caller.has_paid else 1)

        def add(db: Connection) -> BatchRow | None:
            if same := repeated(db):
                return same
            _input_file(db, session.address, file.id)  # It may have been collected since.
            if len(batch_queries.unfinished(db)) >= most:
                message = f"This node is at its limit of {most:,} unfinished batches."
                raise busy(f"{message} Try again later.", "node_batches_full", retry_after=30)
            return batch_queries.add(db, values, keep_until, MAX_UNFINISHED)

        batch = await database.write(add)
        if batch is None:
            message = (
                f"This wallet has {MAX_UNFINISHED:,} unfinished batches. Wait for some to end."
            )
            raise api_error(429, "rate_limit_exceeded", message, "too_many_batches")
        await wake(NEW_BATCH)
        _require_same(batch, asked)
        return codec.response(_view(batch, 0, 0))

    @router.get("/v1/batches", response_model=wire.Batches)
    async def list_batches(
        session: Annotated[SessionOwner, logged_in],
        request: Request,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        after: str | None = None,
    ) -> Response:
        """List this wallet's batches, newest first. `after` is the previous `last_id`."""
        before = None
        if after is not None:
            last = await database.read(batch_queries.owned, session.address, after)
            if last is None:
                raise invalid("This wallet has no batch with that id.", param="after")
            before = last.position
        rows = await database.read(batch_queries.page, session.address, before, limit + 1)
        async with callers.hold(callers.limits.searches, request):
            shown = [await with_progress(row) for row in rows[:limit]]
        page = wire.Batches(
            data=shown,
            first_id=shown[0].id if shown else None,
            last_id=shown[-1].id if shown else None,
            has_more=len(rows) > limit,
            as_of_block=index.block,
        )
        return codec.response(page)

    @router.get("/v1/batches/{batch_id}", response_model=wire.OneBatch)
    async def get_batch(
        session: Annotated[SessionOwner, logged_in], batch_id: str, request: Request
    ) -> Response:
        batch = _found(await database.read(batch_queries.owned, session.address, batch_id))
        async with callers.hold(callers.limits.searches, request):
            view = await with_progress(batch)
        return codec.response(wire.OneBatch(**dict(view), as_of_block=index.block))

    @router.post("/v1/batches/{batch_id}/cancel", response_model=wire.Batch)
    async def cancel_batch(
        session: Annotated[SessionOwner, logged_in], batch_id: str, request: Request
    ) -> Response:
        """Drop the lines that are not yet posted. Only its owner's signature cancels a job."""
        now = await clock.now()
        async with callers.hold(callers.limits.searches, request):
            batch = _found(
                await database.write(batch_queries.cancel, session.address, batch_id, now)
            )
            if batch.cancelling_at is None:
                raise invalid("The batch has finished.", "batch_not_cancellable")
            view = await with_progress(batch)
        await wake(batch.id)
        return codec.response(view)

    async def wake(topic: str) -> None:
        """Wake the runner if possible. The change is stored, and the runner also polls."""
        with suppress(DatabaseUnavailable):
            await bus.publish(Wake(topic))

    async def with_progress(batch: BatchRow) -> wire.Batch:
        return _view(*await database.search(batch_queries.progress, batch.id, await clock.now()))

    return router


def _id_for(owner: str, key: str | None) -> str:
    """Return a batch's id. An idempotency key fixes it, so that a retry makes no second batch."""
    name = hashlib.sha256(f"{owner} {key}".encode()).hexdigest() if key else uuid.uuid4().hex
    return f"batch_{name[:32]}"


def _require_same(batch: BatchRow, asked: wire.NewBatch) -> None:
    if (batch.input_file_id, batch.endpoint) != (asked.input_file_id, asked.endpoint):
        raise invalid("That Idempotency-Key was used for a batch of another file.", "key_reused")


def _found(batch: BatchRow | None) -> BatchRow:
    if batch is None:
        raise not_found("This wallet has no batch with that id.")
    return batch


def _view(batch: BatchRow, completed: int, failed: int) -> wire.Batch:
    endings = {f"{o}_at": batch.finished_at if batch.outcome == o else None for o in _OUTCOMES}
    error = _QUARANTINED if batch.failed_reads >= MAX_FAILED_READS else _UNREADABLE
    derived = {
        "status": _status_of(batch),
        "errors": wire.FileErrors(data=[error]) if batch.outcome == "failed" else None,
        "request_counts": wire.RequestCounts(total=batch.total, completed=completed, failed=failed),
        "vorq": wire.BatchDetails(sla=batch.completion_window),
    }
    return wire.Batch.model_validate(batch._asdict() | endings | derived)


def _status_of(batch: BatchRow) -> str:
    if batch.outcome is not None:
        return str(batch.outcome)
    stages = ("cancelling", "finalizing", "in_progress")
    return next((s for s in stages if getattr(batch, f"{s}_at") is not None), "validating")


def _input_file(db: Connection, owner: str, file_id: str) -> blob_queries.Upload:
    found = blob_queries.upload_by_id(db, owner, file_id)
    if found is None or found[0].purpose != "batch":
        message = (
            "This wallet has no file of purpose batch with that id. An unused one lasts 300 s."
        )
        raise invalid(message, "invalid_input_file", "input_file_id")
    return found[0]
