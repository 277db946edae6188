"""The routes that submit and cancel a job."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request, Response

from piecework.node.market.leases import OfferLeases
from piecework.node.index_view import IndexView
from piecework.chain.rpc.clock import ChainClock
from piecework.node.auth.callers import Callers
from piecework.node.http.codec import Codec
from piecework.node.http.bodies import KIB
from fastapi import Depends
from piecework.node.admission import orders
from piecework.node.auth.credentials import SessionOwner
from piecework.node.errors import invalid, no_session, not_found, not_registered
from piecework.node.http.openapi import takes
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

from collections.abc import Awaitable, Callable
from piecework.node.admission.validated import OpResponse

def routes(submit: Callable[[Submission | CancelOp], Awaitable[OpResponse]], quote: Callable[[SignedOrder], Awaitable[PaymentRequired]], leases: OfferLeases, index: IndexView, clock: ChainClock, callers: Callers, codec: Codec) -> APIRouter:
    router = APIRouter(tags=["jobs"], dependencies=[Depends(index.ready)])

    @router.post(
        "/v1/jobs",
        status_code=201,
        response_model=Posted,
        responses={402: {"model": Candidates | PaymentRequired}},
        openapi_extra=takes(Probe, SignedOrder, Submission),
    )
    async def submit_job(request: Request) -> Response:
        """Submit an order. Without rates it is a probe, and without payment it gets a quote."""
        body = await callers.read_json(request, MAX_OPS_BODY)
        sent = {name for name, value in body.items() if value is not None and value is not False}
        if not sent & {"rate_in", "rate_out", "container", "container_cid"}:
            return codec.response(await candidates_for(codec.parse(Probe, body)), 402)
        if not sent & {"auth_sig", "prepaid"}:
            if sent & {"container", "container_cid"}:
                raise orders.container_without_payment()
            return codec.response(await quote(codec.parse(SignedOrder, body)), 402)
        async with callers.hold(callers.limits.writes, request):
            posted = await submit(codec.parse(Submission, body))
        return codec.response(posted.body, posted.status)


    async def candidates_for(probe: Probe) -> Candidates:
        fees = index.catalog.fees
        return Candidates(
            candidates=leases.candidates(index.catalog, probe),
            fee_bps=fees.fee_bps,
            gas_fee=fees.gas_fee,
            now=await clock.now(),
        )


    @router.post("/v1/jobs/{job_id}/cancel", response_model=Cancelled, openapi_extra=takes(Signed))
    async def cancel_job(job_id: Annotated[Hash, Path()], request: Request) -> Response:
        """Cancel a job. It is idempotent: a job that has ended stays as it is."""
        signed = codec.parse(Signed, await callers.read_json(request, 8 * KIB))
        async with callers.hold(callers.limits.writes, request):
            cancelled = await submit(CancelOp(job_id=job_id, **dict(signed)))
        return codec.response(cancelled.body, cancelled.status)



    return router


