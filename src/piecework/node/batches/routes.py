"""Planning, creating, reading and cancelling batches."""

import hashlib
import time
import uuid
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response
from sqlalchemy import Connection

from piecework.node.app import Node
from piecework.node.batches import batch_queries
from piecework.node.batches.batch_queries import BatchRow
from piecework.node.batches.plan import plan_for
from piecework.node.batches.runner import NEW_BATCH
from piecework.node.batches.scanning import MAX_FAILED_READS, QUARANTINED
from piecework.node.blobs import blob_queries
from piecework.node.cluster.wakeups import Wake
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import api_error, busy, invalid, not_found
from piecework.node.http.callers import place_in
from piecework.node.http.openapi import takes
from piecework.node.http.requests import ReadyNode, Session, json_object, parse
from piecework.node.http.responses import answer
from piecework.protocol.wire import batches as wire

router = APIRouter(tags=["batches"])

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
_SET_ASIDE = wire.FileError(code="invalid_input_file", message=QUARANTINED)


@router.post(
    "/v1/batches",
    response_model=wire.Batch,
    responses={402: {"model": wire.Plan}},
    openapi_extra=takes(wire.PlanRequest, wire.NewBatch),
)
async def create_batch(
    session: Session,
    node: ReadyNode,
    request: Request,
    idempotency_key: Annotated[str | None, Header()] = None,
) -> Response:
    """Without `input_file_id`, a plan. With it, the node starts to post the file's orders."""
    body = await json_object(request)
    if body.get("input_file_id") is None:
        wanted = parse(wire.PlanRequest, body, node, _CODES)
        async with place_in(node.limits.searches, request):
            return answer(node, await plan_for(node, wanted), 402)

    asked = parse(wire.NewBatch, body, node, _CODES)
    batch_id = _id_for(session.address, idempotency_key)
    if idempotency_key and (
        earlier := await node.database.read(batch_queries.owned, session.address, batch_id)
    ):
        _require_same(earlier, asked)
        async with place_in(node.limits.searches, request):
            return answer(node, await _current(node, earlier))
    file = await node.database.read(_input_file, session.address, asked.input_file_id)
    # It will need room for its report.
    await node.blobs.require_room(session.address, file.cid)

    now, window = await node.clock.now(), wire.WINDOW_SECS[asked.completion_window]
    values = dict(asked) | {
        "id": batch_id,
        "owner": session.address,
        "input_cid": file.cid,
        "total": file.lines,
        "metadata": asked.metadata or {},
        "created_at": now,
        "expires_at": now + window,
    }
    keep_until, caller = int(time.time()) + 2 * window, await node.caller(session.address)
    most = MAX_UNFINISHED_IN_ALL * (2 if caller.has_paid else 1)

    def add(db: Connection) -> BatchRow | None:
        if idempotency_key and (twin := batch_queries.owned(db, session.address, batch_id)):
            return twin
        _input_file(db, session.address, file.id)  # It may have been collected since.
        if len(batch_queries.unfinished(db)) >= most:
            message = f"This node is at its limit of {most:,} unfinished batches. Try again later."
            raise busy(message, "node_batches_full", retry_after=30)
        return batch_queries.add(db, values, keep_until, MAX_UNFINISHED)

    batch = await node.database.write(add)
    if batch is None:
        message = f"This wallet has {MAX_UNFINISHED:,} unfinished batches. Wait for some."
        raise api_error(429, "rate_limit_exceeded", message, "too_many_batches")
    await _wake(node, NEW_BATCH)
    _require_same(batch, asked)
    return answer(node, _view(batch, 0, 0))


def _id_for(owner: str, key: str | None) -> str:
    """A second batch of one file would report as failed the lines that the first is paid for."""
    name = hashlib.sha256(f"{owner} {key}".encode()).hexdigest() if key else uuid.uuid4().hex
    return f"batch_{name[:32]}"


def _require_same(batch: BatchRow, asked: wire.NewBatch) -> None:
    if (batch.input_file_id, batch.endpoint) != (asked.input_file_id, asked.endpoint):
        raise invalid("That Idempotency-Key has made a batch of another file.", "key_reused")


@router.get("/v1/batches", response_model=wire.Batches)
async def list_batches(
    session: Session,
    node: ReadyNode,
    request: Request,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    after: str | None = None,
) -> Response:
    """This wallet's batches, newest first. `after` is the `last_id` of the page before."""
    before = None
    if after is not None:
        last = await node.database.read(batch_queries.owned, session.address, after)
        if last is None:
            raise invalid("This wallet has no batch with that id.", param="after")
        before = last.position
    rows = await node.database.read(batch_queries.page, session.address, before, limit + 1)
    async with place_in(node.limits.searches, request):
        shown = [await _current(node, row) for row in rows[:limit]]
    page = wire.Batches(
        data=shown,
        first_id=shown[0].id if shown else None,
        last_id=shown[-1].id if shown else None,
        has_more=len(rows) > limit,
        as_of_block=node.block,
    )
    return answer(node, page)


@router.get("/v1/batches/{batch_id}", response_model=wire.OneBatch)
async def get_batch(session: Session, node: ReadyNode, batch_id: str, request: Request) -> Response:
    batch = _found(await node.database.read(batch_queries.owned, session.address, batch_id))
    async with place_in(node.limits.searches, request):
        view = await _current(node, batch)
    return answer(node, wire.OneBatch(**dict(view), as_of_block=node.block))


@router.post("/v1/batches/{batch_id}/cancel", response_model=wire.Batch)
async def cancel_batch(
    session: Session, node: ReadyNode, batch_id: str, request: Request
) -> Response:
    """Stops the lines that are not yet posted. Only its owner's signature cancels a job."""
    now = await node.clock.now()
    async with place_in(node.limits.searches, request):
        batch = _found(
            await node.database.write(batch_queries.cancel, session.address, batch_id, now)
        )
        if batch.cancelling_at is None:
            raise invalid("The batch has finished.", "batch_not_cancellable")
        view = await _current(node, batch)
    await _wake(node, batch.id)
    return answer(node, view)


async def _wake(node: Node, topic: str) -> None:
    """The change is stored, so it must not be refused now. The runner also looks by itself."""
    with suppress(DatabaseUnavailable):
        await node.news.tell(Wake(topic))


def _found(batch: BatchRow | None) -> BatchRow:
    if batch is None:
        raise not_found("This wallet has no batch with that id.")
    return batch


async def _current(node: Node, batch: BatchRow) -> wire.Batch:
    return _view(
        *await node.database.search(batch_queries.progress, batch.id, await node.clock.now())
    )


def _view(batch: BatchRow, completed: int, failed: int) -> wire.Batch:
    endings = {f"{o}_at": batch.finished_at if batch.outcome == o else None for o in _OUTCOMES}
    fault = _SET_ASIDE if batch.failed_reads >= MAX_FAILED_READS else _UNREADABLE
    derived = {
        "status": _status_of(batch),
        "errors": wire.FileErrors(data=[fault]) if batch.outcome == "failed" else None,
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
