"""Submitting, reading, awaiting and cancelling jobs, and the provider's poll."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from piecework.node.admission import orders
from piecework.node.app import Node
from piecework.node.auth.credentials import SessionOwner
from piecework.node.errors import invalid, no_session, not_found, not_registered
from piecework.node.http.callers import caller_of, place_in, reading_chain
from piecework.node.http.openapi import takes
from piecework.node.http.requests import KIB, OptionalSession, Paged, ReadyNode, json_object, parse
from piecework.node.http.responses import answer, listing
from piecework.node.market import job_queries, totals
from piecework.node.market.catalog_routes import OptionalId
from piecework.node.market.job_queries import JobFilter, JobRow, SearchTooWide
from piecework.node.market.long_polls import poll_for_offers, wait_for_jobs
from piecework.node.market.receipts import receipt_of
from piecework.node.market.views import job_view, status_view
from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import State
from piecework.protocol.money import AMOUNT_PATTERN, parse_amount
from piecework.protocol.wire import jobs as wire
from piecework.protocol.wire.base import MAX_JSON_INT, MAX_OPS_BODY, MAX_WAIT_SECS, Address, Hash
from piecework.protocol.wire.ops import Cancelled, CancelOp, Signed
from piecework.protocol.wire.orders import (
    Candidates,
    PaymentRequired,
    Posted,
    Probe,
    SignedOrder,
    Submission,
)
from piecework.runtime.http.server import while_connected

router = APIRouter(tags=["jobs"])

MAX_LEASES = 1000

JobId = Annotated[Hash, Path()]
OptionalRate = Annotated[str | None, Query(pattern=AMOUNT_PATTERN)]


@router.post(
    "/v1/jobs",
    status_code=201,
    response_model=Posted,
    responses={402: {"model": Candidates | PaymentRequired}},
    openapi_extra=takes(Probe, SignedOrder, Submission),
)
async def submit_job(node: ReadyNode, request: Request) -> Response:
    """Without rates, a probe. Without payment, a request for a quote. Otherwise a submission."""
    body = await json_object(request, MAX_OPS_BODY)
    sent = {name for name, value in body.items() if value is not None and value is not False}
    if not sent & {"rate_in", "rate_out", "container", "container_cid"}:
        return answer(node, await _probe(node, parse(Probe, body, node)), 402)
    if not sent & {"auth_sig", "prepaid"}:
        if sent & {"container", "container_cid"}:
            raise orders.container_without_payment()
        return answer(node, await node.order_validator.quote(parse(SignedOrder, body, node)), 402)
    async with place_in(node.limits.writes, request):
        posted = await node.writes.submit_one(parse(Submission, body, node))
    return answer(node, posted.body, posted.status)


async def _probe(node: Node, probe: Probe) -> Candidates:
    fees = node.catalog.fees
    return Candidates(
        candidates=node.book.candidates(node.catalog, probe),
        fee_bps=fees.fee_bps,
        gas_fee=fees.gas_fee,
        now=await node.clock.now(),
    )


@router.post("/v1/jobs/wait", response_model=wire.WaitAnswer, openapi_extra=takes(wire.WaitRequest))
async def wait_for_any(node: ReadyNode, request: Request) -> Response:
    """Answers as soon as one of the jobs has ended, is overdue or is unknown."""
    wanted = parse(wire.WaitRequest, await json_object(request), node)
    waiting = wait_for_jobs(node, wanted.job_ids, wanted.wait_secs, partial(caller_of, request))
    return answer(node, await while_connected(request, waiting))


@router.get("/v1/jobs/{job_id}", response_model=wire.JobStatus)
async def get_job_status(node: ReadyNode, job_id: JobId) -> Response:
    _, job = await _find(node, job_id)
    return answer(node, status_view(job, node.block))


@router.get("/v1/jobs/{job_id}/receipt", response_model=wire.Receipt)
async def get_receipt(node: ReadyNode, job_id: JobId, request: Request) -> Response:
    """The job's transactions, their gas, and who was paid what."""
    row, job = await _find(node, job_id)
    async with reading_chain(node, request, 3):
        return answer(node, await receipt_of(node, row, job))


@router.post("/v1/jobs/{job_id}/cancel", response_model=Cancelled, openapi_extra=takes(Signed))
async def cancel_job(node: ReadyNode, job_id: JobId, request: Request) -> Response:
    """Cancelling a job that has ended succeeds and changes nothing."""
    signed = parse(Signed, await json_object(request, 8 * KIB), node)
    async with place_in(node.limits.writes, request):
        cancelled = await node.writes.submit_one(CancelOp(job_id=job_id, **dict(signed)))
    return answer(node, cancelled.body, cancelled.status)


@router.get("/evm/jobs", response_model=wire.Jobs | wire.Offers)
async def list_jobs(
    node: ReadyNode,
    request: Request,
    session: OptionalSession,
    page: Paged,
    state: Literal["Open", "Claimed", "Settled", "Cancelled"] | None = None,
    model: OptionalId = None,
    provider: OptionalId = None,
    designated: OptionalId = None,
    owner: Annotated[Address | None, Query()] = None,
    min_rate_in: OptionalRate = None,
    min_rate_out: OptionalRate = None,
    posted_before: Annotated[int | None, Query(ge=0, le=MAX_JSON_INT)] = None,
    posted_after: Annotated[int | None, Query(ge=0, le=MAX_JSON_INT)] = None,
    order: Literal["oldest", "newest"] = "oldest",
    free: Annotated[int | None, Query(ge=0, lt=2**32)] = None,
    wait_secs: Annotated[float, Query(ge=0, le=MAX_WAIT_SECS)] = 0,
    after_lease: Annotated[int, Query(ge=0, le=MAX_JSON_INT)] = 0,
) -> Response:
    """Jobs by filter. With `free` and a provider session, the provider's poll."""
    matching = JobFilter(
        state=None if state is None else State[state.upper()],
        model_id=model,
        provider_id=provider,
        owner=owner,
        designated=None if designated is None else (designated,),
        min_rate_in=_rate(node, "min_rate_in", min_rate_in),
        min_rate_out=_rate(node, "min_rate_out", min_rate_out),
        posted_before=posted_before,
        posted_after=posted_after,
    )
    if free is not None:
        provider_id = _polling_provider(node, session)
        if state != "Open":
            raise invalid("A poll needs state=Open.", param="state")
        if model is None or model not in node.catalog.models:
            raise invalid("A poll needs the id of a known model.", param="model")
        polling = poll_for_offers(
            node,
            provider_id,
            model,
            matching,
            free=min(free, MAX_LEASES),
            wait_secs=wait_secs,
            after_lease=after_lease,
        )
        offers = await while_connected(request, polling)
        # Without this, a reader that pages until a page is short would never stop.
        shown = offers.jobs[page.offset :][: page.limit]
        return listing(node, offers.model_copy(update={"jobs": shown}), "jobs", page)

    now = await node.clock.now()
    try:
        async with place_in(node.limits.searches, request):
            rows = await node.database.search(
                job_queries.page,
                matching,
                now,
                newest_first=order == "newest",
                limit=page.size,
                offset=page.offset,
            )
    except SearchTooWide as error:
        raise invalid(str(error), "search_too_wide") from None
    views = [job_view(row, node.catalog, now) for row in rows]
    return listing(node, wire.Jobs(jobs=views, now=now, as_of_block=node.block), "jobs", page)


@router.get("/evm/jobs/summary", response_model=wire.Summary)
async def summarise_jobs(node: ReadyNode, owner: Annotated[Address, Query()]) -> Response:
    """`escrowed` adds up the escrow of all the owner's jobs."""
    rows = await node.database.read(totals.of_owner, owner)
    models = [wire.ModelTotals.model_validate(row._asdict()) for row in rows]
    summary = wire.Summary(
        jobs=sum(model.jobs for model in models),
        completed=sum(model.completed for model in models),
        escrowed=sum(model.escrowed for model in models),
        by_model=models,
        as_of_block=node.block,
    )
    return answer(node, summary)


@router.get("/evm/jobs/{job_id}", response_model=wire.OneJob)
async def get_job(node: ReadyNode, job_id: JobId) -> Response:
    _, job = await _find(node, job_id)
    return answer(node, wire.OneJob(**dict(job), as_of_block=node.block))


async def _find(node: Node, job_id: str) -> tuple[JobRow, wire.Job]:
    row = (await node.database.read(job_queries.by_id, [job_id])).get(job_id)
    if row is None:
        raise not_found(f"There is no job {job_id} on this chain.")
    return row, job_view(row, node.catalog, await node.clock.now())


def _polling_provider(node: Node, session: SessionOwner | None) -> int:
    if session is None:
        raise no_session()
    provider = node.catalog.provider_of(session.address)
    if provider is None or not session.is_provider:
        raise not_registered(session.address)
    return provider.id


def _rate(node: Node, name: str, text: str | None) -> int | None:
    try:
        return None if text is None else parse_amount(text, node.decimals)
    except InvalidInput as error:
        raise invalid(str(error), param=name) from None
