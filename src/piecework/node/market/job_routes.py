"""The routes that read and await jobs, and the provider's poll for offers."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Path, Query, Request, Response

from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.clock import ChainClock
from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.auth.sessions import Sessions
from piecework.node.db.database import Database
from piecework.node.errors import invalid, no_session, not_found, not_registered
from piecework.node.http.codec import Codec
from piecework.node.http.openapi import takes
from piecework.node.http.paging import Paged
from piecework.node.index_view import IndexView
from piecework.node.market import job_queries, totals
from piecework.node.market.catalog_routes import OptionalId
from piecework.node.market.job_queries import JobFilter, JobRow, SearchTooWide
from piecework.node.market.long_polls import LongPolls
from piecework.node.market.receipts import receipt_of
from piecework.node.market.views import job_view, status_view
from piecework.protocol.errors import InvalidInput
from piecework.protocol.jobs import State
from piecework.protocol.money import AMOUNT_PATTERN, parse_amount
from piecework.protocol.wire import jobs as wire
from piecework.protocol.wire.base import MAX_JSON_INT, MAX_WAIT_SECS, Address, Hash
from piecework.runtime.http.server import while_connected

MAX_LEASES = 1000

JobId = Annotated[Hash, Path()]
OptionalRate = Annotated[str | None, Query(pattern=AMOUNT_PATTERN)]


def routes(
    database: Database,
    index: IndexView,
    clock: ChainClock,
    rpc: Rpc,
    polls: LongPolls,
    sessions: Sessions,
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    router = APIRouter(tags=["jobs"], dependencies=[Depends(index.ready)])

    @router.post(
        "/v1/jobs/wait", response_model=wire.WaitAnswer, openapi_extra=takes(wire.WaitRequest)
    )
    async def wait_for_any(request: Request) -> Response:
        """Respond as soon as one of the jobs has ended, is overdue or is unknown."""
        wanted = codec.parse(wire.WaitRequest, await callers.read_json(request))
        hold = partial(callers.hold, callers.limits.waits, request)
        waiting = polls.wait_for_jobs(wanted.job_ids, wanted.wait_secs, hold)
        return codec.response(await while_connected(request, waiting))

    @router.get("/v1/jobs/{job_id}", response_model=wire.JobStatus)
    async def get_job_status(job_id: JobId) -> Response:
        _, job = await find(job_id)
        return codec.response(status_view(job, index.block))

    @router.get("/v1/jobs/{job_id}/receipt", response_model=wire.Receipt)
    async def get_receipt(job_id: JobId, request: Request) -> Response:
        """Return the job's transactions, their gas, and who was paid what."""
        row, job = await find(job_id)
        async with callers.reading_chain(request, 3):
            return codec.response(await receipt_of(database, rpc, index, row, job))

    @router.get("/evm/jobs", response_model=wire.Jobs | wire.Offers)
    async def list_jobs(
        request: Request,
        session: Annotated[SessionOwner | None, Depends(sessions.optional)],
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
        unposted: bool = False,
        only_new: bool = False,
    ) -> Response:
        """List jobs by filter. With `free` and a provider session, poll for offers."""
        matching = JobFilter(
            state=None if state is None else State[state.upper()],
            model_id=model,
            provider_id=provider,
            owner=owner,
            designated=None if designated is None else (designated,),
            min_rate_in=parse_rate("min_rate_in", min_rate_in),
            min_rate_out=parse_rate("min_rate_out", min_rate_out),
            posted_before=posted_before,
            posted_after=posted_after,
        )
        if free is not None:
            provider_id = polling_provider(session)
            if state != "Open":
                raise invalid("A poll needs state=Open.", param="state")
            if model is None or model not in index.catalog.models:
                raise invalid("A poll needs the id of a known model.", param="model")
            polling = polls.poll_for_offers(
                provider_id,
                model,
                matching,
                free=min(free, MAX_LEASES),
                wait_secs=wait_secs,
                after_lease=after_lease,
                takes_unposted=unposted,
                only_new=only_new,
            )
            offers = await while_connected(request, polling)
            # Without this, a reader that pages until a page is short would never stop.
            shown = offers.jobs[page.offset :][: page.limit]
            return codec.listing(offers.model_copy(update={"jobs": shown}), "jobs", page)

        now = await clock.now()
        try:
            async with callers.hold(callers.limits.searches, request):
                rows = await database.search(
                    job_queries.page,
                    matching,
                    now,
                    newest_first=order == "newest",
                    limit=page.size,
                    offset=page.offset,
                )
        except SearchTooWide as error:
            raise invalid(str(error), "search_too_wide") from None
        views = [job_view(row, index.catalog, now) for row in rows]
        return codec.listing(wire.Jobs(jobs=views, now=now, as_of_block=index.block), "jobs", page)

    @router.get("/evm/jobs/summary", response_model=wire.Summary)
    async def summarise_jobs(owner: Annotated[Address, Query()]) -> Response:
        """Return an owner's totals. `escrowed` adds up the escrow of all its jobs."""
        rows = await database.read(totals.of_owner, owner)
        models = [wire.ModelTotals.model_validate(row._asdict()) for row in rows]
        summary = wire.Summary(
            jobs=sum(model.jobs for model in models),
            completed=sum(model.completed for model in models),
            escrowed=sum(model.escrowed for model in models),
            by_model=models,
            as_of_block=index.block,
        )
        return codec.response(summary)

    @router.get("/evm/jobs/{job_id}", response_model=wire.OneJob)
    async def get_job(job_id: JobId) -> Response:
        _, job = await find(job_id)
        return codec.response(wire.OneJob(**dict(job), as_of_block=index.block))

    async def find(job_id: str) -> tuple[JobRow, wire.Job]:
        row = (await database.read(job_queries.by_id, [job_id])).get(job_id)
        if row is None:
            raise not_found(f"There is no job {job_id} on this chain.")
        return row, job_view(row, index.catalog, await clock.now())

    def polling_provider(session: SessionOwner | None) -> int:
        if session is None:
            raise no_session()
        provider = index.catalog.provider_of(session.address)
        if provider is None or not session.is_provider:
            raise not_registered(session.address)
        return provider.id

    def parse_rate(name: str, text: str | None) -> int | None:
        try:
            return None if text is None else parse_amount(text, codec.decimals)
        except InvalidInput as error:
            raise invalid(str(error), param=name) from None

    return router
