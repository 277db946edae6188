"""The routes that relay signed operations, one or many."""

from typing import Annotated, Any, get_args

from fastapi import APIRouter, Depends, Request, Response

from piecework.chain.rpc.clock import ChainClock
from piecework.node.admission.pipeline import WritePipeline
from piecework.node.admission.validated import OpResponse
from piecework.node.auth.callers import Callers
from piecework.node.auth.credentials import SessionOwner
from piecework.node.auth.sessions import Sessions
from piecework.node.db.database import Database
from piecework.node.errors import ApiError, invalid, no_session
from piecework.node.http.bodies import KIB
from piecework.node.http.codec import Codec, json_response
from piecework.node.http.openapi import takes
from piecework.node.index_view import IndexView
from piecework.node.market import job_queries
from piecework.node.market.views import state_of
from piecework.protocol.jobs import State
from piecework.protocol.wire import ops as wire
from piecework.protocol.wire.base import MAX_OPS_BODY
from piecework.protocol.wire.channels import ChannelOp


def _by_name(union: Any) -> dict[str, type[wire.Op]]:
    return {shape.model_fields["op"].default: shape for shape in get_args(union)}


_SINGLE_OPS, _ALL_OPS = _by_name(wire.ProviderOp | ChannelOp), _by_name(wire.Op)


def routes(
    writes: WritePipeline,
    database: Database,
    index: IndexView,
    clock: ChainClock,
    sessions: Sessions,
    callers: Callers,
    codec: Codec,
) -> APIRouter:
    router = APIRouter(tags=["operations"])
    required, optional = Depends(sessions.required), Depends(sessions.optional)

    @router.post(
        "/evm/ops",
        status_code=201,
        response_model=wire.RelayedSettle | wire.Relayed,
        responses={409: {"model": wire.OpRefused}},
        openapi_extra=takes(*_SINGLE_OPS.values()),
    )
    async def relay_op(session: Annotated[SessionOwner, required], request: Request) -> Response:
        """Relay a provider's operation or one on a channel, and respond once it is on chain."""
        op = parse_op(await callers.read_json(request, MAX_OPS_BODY), _SINGLE_OPS)
        return await submit_one(op, session, request)

    @router.post(
        "/evm/ops/many", response_model=wire.ManyAnswers, openapi_extra=takes(wire.ManyOps)
    )
    async def relay_ops(
        session: Annotated[SessionOwner | None, optional], request: Request
    ) -> Response:
        """Relay up to 1,000 operations of any kind. Each gets the response it would get alone."""
        parsed: list[wire.Op | ApiError] = []
        for body in codec.parse(wire.ManyOps, await callers.read_json(request, MAX_OPS_BODY)).ops:
            try:
                parsed.append(parse_op(body, _ALL_OPS))
            except ApiError as error:
                parsed.append(error)
        # For the whole request, so that a caller can log in again and repeat it.
        if session is None and any(isinstance(op, wire.ProviderOp) for op in parsed):
            raise no_session()

        readable = [op for op in parsed if not isinstance(op, ApiError)]
        async with callers.hold(callers.limits.writes, request):
            relayed = iter(await writes.submit(readable, session))
        responses = [op if isinstance(op, ApiError) else next(relayed) for op in parsed]
        return json_response({"answers": [line_for(response) for response in responses]})

    @router.put(
        "/evm/asks", response_model=wire.AsksPublished, openapi_extra=takes(wire.PublishAsks)
    )
    async def publish_asks(
        session: Annotated[SessionOwner, required], request: Request
    ) -> Response:
        """Publish prices. Pairs that are not listed are unchanged; two zero rates withdraw one."""
        snapshot = codec.parse(wire.PublishAsks, await callers.read_json(request, 32 * KIB))
        return await submit_one(snapshot, session, request)

    @router.post(
        "/evm/simulate/claim",
        dependencies=[Depends(index.ready)],
        response_model=wire.ClaimAdvice,
        openapi_extra=takes(wire.ClaimCheck),
    )
    async def simulate_claim(request: Request) -> Response:
        """Say whether a claim would revert, going by the index. It ignores the payment."""
        reason = await claim_revert(codec.parse(wire.ClaimCheck, await callers.read_json(request)))
        advice = wire.ClaimAdvice(ok=reason is None, reason=reason)
        return json_response(advice.to_wire(codec.decimals, exclude_none=True))

    def parse_op(body: dict[str, Any], shapes: dict[str, type[wire.Op]]) -> wire.Op:
        name = body.get("op")
        if not isinstance(name, str) or name not in shapes:
            raise invalid(f"op must be one of {', '.join(shapes)}.", param="op")
        return codec.parse(shapes[name], body)

    async def submit_one(
        op: wire.Op | wire.PublishAsks, session: SessionOwner, request: Request
    ) -> Response:
        async with callers.hold(callers.limits.writes, request):
            relayed = await writes.submit_one(op, session)
        return codec.response(relayed.body, relayed.status)

    def line_for(response: OpResponse | ApiError) -> dict[str, Any]:
        line = {"status": response.status, "retryable": False, "body": codec.body(response.body)}
        if isinstance(response, ApiError):
            callers.limits.count_rejection(response)
            if response.retryable:
                line |= {"retryable": True, "retry_after": response.retry_after}
        return line

    async def claim_revert(check: wire.ClaimCheck) -> str | None:
        job = (await database.read(job_queries.by_id, [check.job_id])).get(check.job_id)
        provider = index.catalog.provider_of(check.address)
        if job is None:
            return "UnknownJob"
        if state_of(job, await clock.now())[0] is not State.OPEN:
            return "NotOpen"
        if provider is None:
            return "UnknownProvider"
        if not provider.listed:
            return "NotListed"
        if not provider.may_serve(job.model_id):
            return "ModelNotAllowed"
        if job.designated not in (0, provider.id):
            return "NotDesignated"
        active = await database.read(job_queries.active_jobs)
        return "AtCapacity" if active[provider.id] >= provider.capacity else None

    return router
