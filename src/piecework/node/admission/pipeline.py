"""The one path that every write takes: check, store, queue, wait, answer.

The operations of a request enter the outbox together, so they share transactions.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from sqlalchemy import Connection

from piecework.chain.rpc.client import ChainUnreachable, RpcError
from piecework.node.admission import client_ops, funds, orders, provider_ops, sponsored_gas
from piecework.node.admission.validated import OpResponse, ValidatedOp, ValidationContext
from piecework.node.app import Node
from piecework.node.auth.credentials import SessionOwner
from piecework.node.blobs.blob_queries import NewBlob
from piecework.node.cluster.election import LeaderTerm
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import ApiError, api_error, chain_unreachable, database_unavailable
from piecework.node.market import job_queries
from piecework.node.relay import outbox_queries
from piecework.node.relay.calls import KINDS, Declined, Landed
from piecework.node.relay.outbox import Overtaken
from piecework.node.relay.pending import PendingOp
from piecework.protocol.wire import ops
from piecework.protocol.wire.base import MAX_OPS, MAX_SMALL_BLOB_BYTES
from piecework.protocol.wire.orders import Submission

Request = ops.Op | ops.PublishAsks

_STILL_QUEUED = "Not mined yet. The node keeps trying: read the job, and do not send it again."
_IN_DOUBT = (
    "The node lost its database and does not know what became of this. Read the job, and if "
    "nothing has happened, repeat this request as it is: it takes effect only once."
)

_DRAFTERS: dict[
    type, Callable[[Node, Any, ValidationContext], Awaitable[ValidatedOp | OpResponse]]
] = {
    Submission: orders.draft_post,
    ops.CancelOp: client_ops.draft_cancel,
    ops.ReclaimOp: client_ops.draft_reclaim,
    ops.DepositOp: client_ops.draft_deposit,
    ops.WithdrawOp: client_ops.draft_withdrawal,
    ops.ClaimOp: provider_ops.draft_claim,
    ops.SettleOp: provider_ops.draft_settle,
    ops.FailOp: provider_ops.draft_fail,
    ops.SetIdentityOp: provider_ops.draft_identity,
    ops.RequestCapacityOp: provider_ops.draft_capacity,
    ops.PublishAsks: provider_ops.draft_asks,
}


@dataclass(eq=False)
class _Orders:
    """One request's, while they wait to be admitted."""

    posts: list[ValidatedOp]
    purses: funds.FundingSources
    is_caught_up: bool = False
    short: Sequence[ValidatedOp] = ()
    """Those that its turn found fault with."""
    answers: dict[ValidatedOp, PendingOp | ApiError] | None = None


async def relay_one(
    node: Node, request: Request, session: SessionOwner | None = None
) -> OpResponse:
    (answer,) = await relay(node, [request], session)
    if isinstance(answer, ApiError):
        raise answer
    return answer


async def relay(
    node: Node,
    requests: Sequence[Request],
    session: SessionOwner | None,
    term: LeaderTerm | None = None,
) -> list[OpResponse | ApiError]:
    # A claim is judged by its simulation alone.
    job_ids = {
        r.job_id for r in requests if hasattr(r, "job_id") and not isinstance(r, ops.ClaimOp)
    }
    known = await node.database.read(job_queries.progress_by_id, job_ids) if job_ids else {}
    context, closed = ValidationContext(session, known), _why_closed(node)
    checked = await asyncio.gather(*(_check(node, each, context, closed) for each in requests))
    if term is not None:
        checked = [replace(c, term=term) if isinstance(c, ValidatedOp) else c for c in checked]

    admitted = await _admit(node, [draft for draft in checked if isinstance(draft, ValidatedOp)])
    if outcomes := {
        ticket.outcome for ticket in admitted.values() if isinstance(ticket, PendingOp)
    }:
        await asyncio.wait(outcomes, timeout=node.settings.receipt_timeout_secs)
    answers = {draft: _answer(node, draft, ticket) for draft, ticket in admitted.items()}
    await sponsored_gas.conclude(node, answers)
    return [answers[c] if isinstance(c, ValidatedOp) else c for c in checked]


async def _check(
    node: Node, request: Request, context: ValidationContext, closed: ApiError | None
) -> ValidatedOp | OpResponse | ApiError:
    # A settle or a hand-back is taken whatever state the node is in, and retried inside it.
    if closed and not isinstance(request, ops.SettleOp | ops.FailOp):
        return closed
    try:
        draft = await _DRAFTERS[type(request)](node, request, context)
        if isinstance(draft, ValidatedOp):
            await _take_toll(node, draft, context)
        return draft
    except ApiError as refused:
        return refused
    except (ChainUnreachable, RpcError):
        return chain_unreachable()


async def _take_toll(node: Node, draft: ValidatedOp, context: ValidationContext) -> None:
    """Anyone can copy a signature from the chain, so a repeat must cost its signer nothing."""
    if draft.toll is None or node.relayer.holds(draft.operation):
        return
    async with context.reading_chain(node) as caller:
        draft.rpc_calls.append((1, caller))
        declined = await node.relayer.objection_to(draft.operation)
    if declined:
        raise draft.on_declined(declined)
    draft.toll()


def _why_closed(node: Node) -> ApiError | None:
    try:
        node.require_ready()
    except ApiError as not_ready:
        return not_ready
    if paused := node.relayer.paused:
        message = f"The node cannot send transactions. {paused}"
        return api_error(503, "relay_unavailable", message, "relayer_funds")
    if node.relayer.queued >= node.settings.max_queued_ops:
        message = "The node's queue is full. Try again shortly."
        return api_error(503, "relay_unavailable", message, "relay_queue_full")
    return None


async def _admit(node: Node, drafts: list[ValidatedOp]) -> dict[ValidatedOp, PendingOp | ApiError]:
    posts = [draft for draft in drafts if draft.operation.kind == "post"]
    endings = [draft for draft in drafts if not KINDS[draft.operation.kind].sheddable]
    first_or_last = {*endings, *posts}
    others = [draft for draft in drafts if draft not in first_or_last]
    # A settle neither waits for the checks on the claims that came with it, nor fails with them.
    steps = ((_admit_affordable, endings), (_admit_affordable, others), (_admit_posts, posts))
    admitted: dict[ValidatedOp, PendingOp | ApiError] = {}
    for admit, group in steps:
        try:
            admitted |= await admit(node, group) if group else {}
        except (ChainUnreachable, RpcError):
            admitted |= dict.fromkeys(group, chain_unreachable())
        except DatabaseUnavailable:
            admitted |= dict.fromkeys(group, database_unavailable())
    return admitted


async def _admit_affordable(
    node: Node, drafts: list[ValidatedOp]
) -> dict[ValidatedOp, PendingOp | ApiError]:
    refused = await sponsored_gas.advance(node, drafts)
    return {**refused, **await _store_and_queue(node, [d for d in drafts if d not in refused])}


async def _admit_posts(
    node: Node, posts: list[ValidatedOp]
) -> dict[ValidatedOp, PendingOp | ApiError]:
    purses = await funds.read_funding_sources(node, posts)
    # Wallets are free, so those that cannot pay at all must not hold up the others.
    refused = funds.without_funds(posts, purses)
    early = {p: p.content for p in posts if p not in refused and _is_stored_early(p)}
    refused |= await _store(node, early)
    left = [post for post in posts if post not in refused]
    return {**refused, **(await _admit_funded(node, left, purses) if left else {})}


async def _admit_funded(
    node: Node, posts: list[ValidatedOp], purses: funds.FundingSources
) -> dict[ValidatedOp, PendingOp | ApiError]:
    if (answers := await _take_turn(node, first := _Orders(posts, purses))) is None:
        # A claim that the index has yet to see would be counted both as spent and as open.
        await node.follower.catch_up()
        purses = funds.merged([purses, await funds.read_as_indexed(node, first.short)])
        answers = await _take_turn(node, _Orders(posts, purses, is_caught_up=True))
    assert answers is not None
    return answers


async def _take_turn(node: Node, orders: _Orders) -> dict[ValidatedOp, PendingOp | ApiError] | None:
    """Two requests must not both spend the same funds, so one at a time has the turn. It admits
    the orders of those behind it too: one by one, each would be sent in a transaction of its own.
    """
    waiting: dict[_Orders, None] = node.orders_waiting
    waiting[orders] = None
    try:
        async with node.admitting_orders:
            while orders in waiting:
                sizes = accumulate(len(each.posts) for each in waiting)
                group = [o for o, size in zip(waiting, sizes, strict=True) if size <= MAX_OPS]
                # A batch's run is cancelled when its term ends, perhaps with a commit in doubt.
                group = [orders] if orders.posts[0].term else group
                with suppress(Overtaken):
                    await _admit_together(node, group)
                    for each in group:
                        waiting.pop(each, None)
    finally:
        waiting.pop(orders, None)
    return orders.answers


async def _admit_together(node: Node, group: list[_Orders]) -> None:
    """Leaves without answers a request that falls short by an index that may be behind."""
    purses, now = funds.merged(each.purses for each in group), await node.clock.now()
    posts = [post for each in group for post in each.posts]
    refused = await node.database.read(_objections, node, posts, purses, now)
    for each in group:
        each.short = [post for post in each.posts if post in refused]
    decided = [each for each in group if each.is_caught_up or not each.short]

    funded = [post for each in decided for post in each.posts if post not in refused]
    refused |= await sponsored_gas.advance(node, funded)
    queued = await _queue_funded(node, [p for p in funded if p not in refused], purses, now)
    for each in decided:
        each.answers = {post: refused.get(post) or queued[post] for post in each.posts}


async def _queue_funded(
    node: Node, posts: list[ValidatedOp], purses: funds.FundingSources, now: int
) -> dict[ValidatedOp, PendingOp | ApiError]:
    """Another process may be admitting orders on the same funds, and our lock is ours alone."""

    def still_funded(db: Connection) -> bool:
        return not _objections(db, node, posts, purses, now)

    return await _store_and_queue(node, posts, still_funded if node.news.shared else None)


def _objections(
    db: Connection, node: Node, posts: list[ValidatedOp], purses: funds.FundingSources, now: int
) -> dict[ValidatedOp, ApiError]:
    """A later leader may have reported a batch's line as never posted, so an earlier must not."""
    ended = {term for term in {post.term for post in posts} if term and not term.stands(db)}
    late = {post: database_unavailable() for post in posts if post.term in ended}
    return late | funds.shortfalls(db, node, [p for p in posts if p not in late], purses, now)


async def _store_and_queue(
    node: Node, drafts: list[ValidatedOp], only_if: Callable[[Connection], bool] | None = None
) -> dict[ValidatedOp, PendingOp | ApiError]:
    """A blob is durable before the operation that names it can be sent."""
    contents = {d: None if _is_stored_early(d) else d.content for d in drafts}
    refused: dict[ValidatedOp, PendingOp | ApiError] = {**await _store(node, contents)}

    stored = [draft for draft in drafts if draft not in refused]
    if reasons := [draft.fail_reason for draft in stored if draft.fail_reason]:
        await node.database.write(outbox_queries.note_fail_reasons, reasons)
    tickets = await node.relayer.accept([draft.operation for draft in stored], only_if)
    queued = dict(zip(stored, tickets, strict=True))
    for draft, ticket in queued.items():
        ticket.tally = draft.tally
    return refused | queued


def _is_stored_early(draft: ValidatedOp) -> bool:
    """Orders are admitted in turns, so a slow store must not be waited for then."""
    return draft.operation.kind == "post" and len(draft.content or b"") > MAX_SMALL_BLOB_BYTES


async def _store(
    node: Node, contents: dict[ValidatedOp, bytes | None]
) -> dict[ValidatedOp, ApiError]:
    offers = {}
    for draft, content in contents.items():
        cid, payer = draft.operation.blob, draft.operation.payer
        if cid is not None and payer is None:
            offers[draft] = NewBlob(
                cid, content, draft.stored_for, funded=bool(content), exempt=True
            )
        elif cid is not None and payer is not None:
            offers[draft] = NewBlob(cid, content, payer, funded=bool(draft.operation.escrow))
    answers = zip(offers, await node.blobs.store_each(list(offers.values())), strict=True)
    return {draft: refused for draft, refused in answers if refused}


def _answer(node: Node, draft: ValidatedOp, ticket: PendingOp | ApiError) -> OpResponse | ApiError:
    if isinstance(ticket, ApiError):
        return ticket
    outcome = ticket.outcome.result() if ticket.outcome.done() else None
    if outcome is None:
        message = _STILL_QUEUED if node.relayer.holds(draft.operation) else _IN_DOUBT
        return api_error(504, "receipt_timeout", message, node.relayer.tx_hash_of(ticket))

    if isinstance(outcome, Landed):
        return draft.on_landed(outcome)
    if isinstance(outcome, Declined):
        return draft.on_declined(outcome)
    if outcome.code == "chain_unreachable":
        return chain_unreachable()
    return api_error(503, "relay_unavailable", outcome.message, outcome.code)
