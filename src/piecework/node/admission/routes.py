"""Relaying signed operations, one or many."""

from typing import Any, get_args

from fastapi import APIRouter, Request, Response

from piecework.node.admission.pipeline import relay, relay_one
from piecework.node.admission.validated import OpResponse
from piecework.node.app import Node
from piecework.node.errors import ApiError, invalid, no_session
from piecework.node.http.callers import place_in
from piecework.node.http.openapi import takes
from piecework.node.http.requests import (
    KIB,
    AnyNode,
    OptionalSession,
    ReadyNode,
    Session,
    json_object,
    parse,
)
from piecework.node.http.responses import answer, body_of, count_refusal, json_response
from piecework.node.market import job_queries
from piecework.node.market.views import state_of
from piecework.protocol.jobs import State
from piecework.protocol.wire import ops as wire
from piecework.protocol.wire.base import MAX_OPS_BODY

router = APIRouter(tags=["operations"])


def _by_name(union: Any) -> dict[str, type[wire.Op]]:
    return {shape.model_fields["op"].default: shape for shape in get_args(union)}


_PROVIDER_OPS, _ALL_OPS = _by_name(wire.ProviderOp), _by_name(wire.Op)


@router.post(
    "/evm/ops",
    status_code=201,
    response_model=wire.RelayedSettle | wire.Relayed,
    responses={409: {"model": wire.OpRefused}},
    openapi_extra=takes(*_PROVIDER_OPS.values()),
)
async def relay_op(node: AnyNode, session: Session, request: Request) -> Response:
    """Relay one of a provider's operations, and answer once it is on chain."""
    op = _parse_op(node, await json_object(request, MAX_OPS_BODY), _PROVIDER_OPS)
    async with place_in(node.limits.writes, request):
        relayed = await relay_one(node, op, session)
    return answer(node, relayed.body, relayed.status)


@router.post("/evm/ops/many", response_model=wire.ManyAnswers, openapi_extra=takes(wire.ManyOps))
async def relay_ops(node: AnyNode, session: OptionalSession, request: Request) -> Response:
    """Relay up to 1,000 operations of any kind. Each gets the answer that it would get alone."""
    parsed: list[wire.Op | ApiError] = []
    for body in parse(wire.ManyOps, await json_object(request, MAX_OPS_BODY), node).ops:
        try:
            parsed.append(_parse_op(node, body, _ALL_OPS))
        except ApiError as refused:
            parsed.append(refused)
    # For the whole request, so that a caller can log in again and repeat it.
    if session is None and any(isinstance(op, wire.ProviderOp) for op in parsed):
        raise no_session()

    readable = [op for op in parsed if not isinstance(op, ApiError)]
    async with place_in(node.limits.writes, request):
        relayed = iter(await relay(node, readable, session))
    outcomes = [op if isinstance(op, ApiError) else next(relayed) for op in parsed]
    return json_response({"answers": [_line_for(node, outcome) for outcome in outcomes]})


def _line_for(node: Node, outcome: OpResponse | ApiError) -> dict[str, Any]:
    line = {"status": outcome.status, "retryable": False, "body": body_of(node, outcome.body)}
    if isinstance(outcome, ApiError):
        count_refusal(node, outcome)
        if outcome.retryable:
            line |= {"retryable": True, "retry_after": outcome.retry_after}
    return line


@router.put("/evm/asks", response_model=wire.AsksPublished, openapi_extra=takes(wire.PublishAsks))
async def publish_asks(node: AnyNode, session: Session, request: Request) -> Response:
    """Publish prices. Pairs that are not listed stay as they were; two zero rates withdraw one."""
    snapshot = parse(wire.PublishAsks, await json_object(request, 32 * KIB), node)
    async with place_in(node.limits.writes, request):
        published = await relay_one(node, snapshot, session)
    return answer(node, published.body, published.status)


@router.post(
    "/evm/simulate/claim", response_model=wire.ClaimAdvice, openapi_extra=takes(wire.ClaimCheck)
)
async def simulate_claim(node: ReadyNode, request: Request) -> Response:
    """Advice from the index. It ignores the payment."""
    reason = await _claim_refusal(node, parse(wire.ClaimCheck, await json_object(request), node))
    advice = wire.ClaimAdvice(ok=reason is None, reason=reason)
    return json_response(advice.to_wire(node.decimals, exclude_none=True))


async def _claim_refusal(node: Node, check: wire.ClaimCheck) -> str | None:
    job = (await node.database.read(job_queries.by_id, [check.job_id])).get(check.job_id)
    provider = node.catalog.provider_of(check.address)
    if job is None:
        return "UnknownJob"
    if state_of(job, await node.clock.now())[0] is not State.OPEN:
        return "NotOpen"
    if provider is None:
        return "UnknownProvider"
    if not provider.listed:
        return "NotListed"
    if not provider.may_serve(job.model_id):
        return "ModelNotAllowed"
    if job.designated not in (0, provider.id):
        return "NotDesignated"
    active = await node.database.read(job_queries.active_jobs)
    return "AtCapacity" if active[provider.id] >= provider.capacity else None


def _parse_op(node: Node, body: dict[str, Any], shapes: dict[str, type[wire.Op]]) -> wire.Op:
    name = body.get("op")
    if not isinstance(name, str) or name not in shapes:
        raise invalid(f"op must be one of {', '.join(shapes)}.", param="op")
    return parse(shapes[name], body, node)
