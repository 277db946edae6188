"""Keeps the relayer from paying for orders that could never be funded.

Nothing is pulled until a claim, so this is a check and not a guarantee: an owner can still empty
its wallet afterwards. The gas budget bounds that cost.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from sqlalchemy import Connection

from piecework.chain.deployment import DeploymentError
from piecework.chain.registries.contracts import simulate
from piecework.chain.rpc.client import ChainError, Reverted
from piecework.node.admission.validated import ValidatedOp
from piecework.node.app import Node
from piecework.node.errors import ApiError, api_error, invalid
from piecework.node.limits import LOOKUPS_AT_ONCE
from piecework.node.market import job_queries
from piecework.protocol.ids import from_hex
from piecework.protocol.money import format_amount


@dataclass(frozen=True)
class FundingSource:
    """One owner's wallet, or its prepaid balance."""

    owner: str
    prepaid: bool


FundingSources = Mapping[FundingSource, int | ApiError]


async def read_funding_sources(node: Node, drafts: Sequence[ValidatedOp]) -> FundingSources:
    """What each purse behind these drafts holds, or why it cannot pay at all."""
    # One request for many wallets must not fill the room by itself.
    turns = asyncio.Semaphore(LOOKUPS_AT_ONCE)

    async def read(purse: FundingSource, own: list[ValidatedOp]) -> int | ApiError:
        calls, who = 1 if purse.prepaid else 4, partial(node.caller, purse.owner)
        try:
            async with turns, node.limits.reading_chain(calls, who) as caller:
                own[0].rpc_calls.append((calls, caller))
                funds = await _read_purse(node, purse, own[-1])
        except ApiError as rationed:
            return rationed
        if isinstance(funds, ApiError):
            return funds
        cheapest = min(draft.operation.escrow or 0 for draft in own)
        return _shortfall(node, purse, funds, job_queries.Commitments(), cheapest) or funds

    groups = _by_purse(drafts)
    return dict(zip(groups, await asyncio.gather(*starmap(read, groups.items())), strict=True))


async def read_as_indexed(node: Node, drafts: Sequence[ValidatedOp]) -> FundingSources:
    """What these drafts' purses held in the index's last block, as far as that can be read.

    The latest state may have paid for a claim whose block is not out yet, as on an endpoint with
    pre-confirmations. No index can have that claim, so it still counts the order as open.
    """
    purses: dict[FundingSource, int] = {}
    with suppress(ApiError, ChainError, DeploymentError):
        for purse, own in _by_purse(drafts).items():
            holder = node.contracts.job_registry if purse.prepaid else node.contracts.usdc
            async with node.limits.reading_chain(1, partial(node.caller, purse.owner)) as caller:
                own[0].rpc_calls.append((1, caller))
                purses[purse] = await holder.read("balanceOf", purse.owner, block=node.block)
    return purses


def without_funds(
    drafts: Sequence[ValidatedOp], purses: FundingSources
) -> dict[ValidatedOp, ApiError]:
    return {
        draft: funds
        for purse, own in _by_purse(drafts).items()
        if isinstance(funds := purses[purse], ApiError)
        for draft in own
    }


def merged(readings: Iterable[FundingSources]) -> FundingSources:
    """The highest reading of each purse that can pay, so that a top-up counts at once."""
    purses: dict[FundingSource, int] = {}
    for reading in readings:
        for purse, funds in reading.items():
            if isinstance(funds, int):
                purses[purse] = max(funds, purses.get(purse, 0))
    return purses


def shortfalls(
    db: Connection,
    node: Node,
    drafts: Sequence[ValidatedOp],
    purses: Mapping[FundingSource, int | ApiError],
    now: int,
) -> dict[ValidatedOp, ApiError]:
    """The drafts that their purses do not cover, counting each owner's other orders."""
    refused: dict[ValidatedOp, ApiError] = {}
    for purse, own in _by_purse(drafts).items():
        funds = purses[purse]
        if isinstance(funds, ApiError):
            refused |= dict.fromkeys(own, funds)
            continue
        # A repeat of an order that is still queued must not be counted twice.
        job_ids = {draft.operation.job_id or "" for draft in own}
        committed = job_queries.commitments(db, purse.owner, now, job_ids)
        counted = set()
        for draft in own:
            escrow = draft.operation.escrow or 0
            if (draft.operation.job_id, escrow) in counted:
                continue
            if shortfall := _shortfall(node, purse, funds, committed, escrow):
                refused[draft] = shortfall
            else:
                committed.add(escrow, purse.prepaid)
                counted.add((draft.operation.job_id, escrow))
    return refused


def _shortfall(
    node: Node, purse: FundingSource, funds: int, committed: job_queries.Commitments, escrow: int
) -> ApiError | None:
    if committed.orders >= node.settings.max_open_orders:
        message = f"This wallet has {committed.orders} unclaimed orders. Wait, or cancel some."
        return api_error(429, "rate_limit_exceeded", message, "too_many_open_orders")
    promised = committed.prepaid if purse.prepaid else committed.wallet
    if promised + escrow <= funds:
        return None
    held, needed, others = (format_amount(n, node.decimals) for n in (funds, escrow, promised))
    source, way_out = ("prepaid balance", "Deposit") if purse.prepaid else ("wallet", "Send it")
    beside = f", beside {others} for its unclaimed orders" if promised else ""
    return invalid(
        f"The {source} of {purse.owner} holds {held}, and this order needs {needed}{beside}. "
        f"{way_out} more tokens.",
        "insufficient_funds",
    )


def _by_purse(drafts: Sequence[ValidatedOp]) -> dict[FundingSource, list[ValidatedOp]]:
    groups: dict[FundingSource, list[ValidatedOp]] = {}
    for draft in drafts:
        if (payer := draft.operation.payer) is not None:
            groups.setdefault(FundingSource(payer, bool(draft.operation.prepaid)), []).append(draft)
    return groups


async def _read_purse(node: Node, purse: FundingSource, sample: ValidatedOp) -> int | ApiError:
    if purse.prepaid:
        prepaid: int = await node.contracts.job_registry.read("balanceOf", purse.owner)
        return prepaid

    funds, code, objection = await asyncio.gather(
        node.contracts.usdc.read("balanceOf", purse.owner),
        node.rpc.call("eth_getCode", purse.owner, "latest"),
        _objection_to(node, sample),
    )
    if code != "0x":
        return invalid(
            f"{purse.owner} has code, so the token would not accept its plain signature. "
            "Pay from the prepaid balance.",
            "payer_has_code",
            "owner",
        )
    if objection and funds >= sample.operation.escrow and not await _is_spent(node, sample):
        return invalid(f"The token would refuse the payment. {objection}", "payment_refused")
    return int(funds)


async def _objection_to(node: Node, draft: ValidatedOp) -> str | None:
    """Try the payment as a claim would make it, which shows a pause or a freeze on any token."""
    order, registry = draft.operation, node.domains.job_registry
    (*_, expires_at, _cid), owner, _order_sig, auth_sig = order.args
    r, s, v = auth_sig[:32], auth_sig[32:64], auth_sig[64]
    terms = (owner, registry, order.escrow, 0, expires_at + 1, from_hex(order.job_id or ""))
    try:
        payment = node.contracts.usdc.call("receiveWithAuthorization", *terms, v, r, s)
        await simulate(node.rpc, payment, registry)
    except Reverted as revert:
        return revert.message
    return None


async def _is_spent(node: Node, draft: ValidatedOp) -> bool:
    """A repeat of a job that was claimed meanwhile says nothing about its owner's other orders."""
    nonce = from_hex(draft.operation.job_id or "")
    return bool(await node.contracts.usdc.read("authorizationState", draft.operation.payer, nonce))
