"""Decides whether the relayer can afford an operation, just before it is queued.

A job that is claimed pays a gas fee for its post, its claim and its ending, and `losses` bounds
what that leaves unpaid. All other gas is an advance, and wallets are free, so those have a budget.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http import HTTPStatus

from sqlalchemy import Connection

from piecework.chain.rpc.client import ChainError
from piecework.node.admission import loss_limit, sponsored_gas_queries
from piecework.node.admission.sponsored_gas_queries import Advance, Budget, Denial
from piecework.node.admission.validated import OpResponse, ValidatedOp, op_refused
from piecework.node.app import Node
from piecework.node.db.database import DatabaseUnavailable
from piecework.node.errors import ApiError, api_error, busy, chain_unreachable
from piecework.node.relay.calls import KINDS, Declined
from piecework.node.relay.gas_estimates import DEPOSIT_GAS, GAS, ORDER_GAS
from piecework.node.relay.outbox import id_of
from piecework.protocol.ids import to_hex

DENIAL_SECS = 1
# An exempt signature must last this long. One that lapsed before its block would revert at the
# relayer's cost, and leave its exemption to be used again.
EXEMPT_MARGIN_SECS = 300
_CHARGED = GAS | {"post": ORDER_GAS, "depositWithAuthorization": DEPOSIT_GAS}
_PAYER_HAS_CODE = Declined(
    "unknown", message="The owner has gained code since it ordered, and the token would run it."
)


def require_room(node: Node, wallet: str) -> None:
    """Orders that wait for room are sent again and again, and each check reads the chain."""
    if denial := node.limits.denials.get(_moment(node), {}).get(wallet):
        raise _denied(denial, _budget_of(node))


async def advance(node: Node, drafts: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
    """Draws the gas of these drafts, and returns those for which there is none."""
    # Copies of an operation are sent once, so the first stands for all.
    firsts: dict[str, ValidatedOp] = {}
    first_of = {draft: firsts.setdefault(id_of(draft.operation), draft) for draft in drafts}
    new = [draft for key, draft in firsts.items() if key not in node.relayer.tickets]
    refused = await _unaffordable(node, [d for d in new if KINDS[d.operation.kind].sheddable])
    refused |= await _draw(
        node, [d for d in new if d.charged_to and not d.advances and d not in refused]
    )
    return {draft: refused[first] for draft, first in first_of.items() if first in refused}


async def _unaffordable(node: Node, drafts: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
    if not drafts:
        return {}
    try:
        short, doubtful, losing = await asyncio.gather(
            _past_the_reserve(node, drafts),
            _doubtful_claims(node, drafts),
            loss_limit.past_the_limit(node, drafts),
        )
    except ChainError:
        return dict.fromkeys(drafts, chain_unreachable())
    return doubtful | losing | short


async def _draw(node: Node, drafts: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
    if not drafts:
        return {}
    wanted, budget, moment = list(map(_advance_for, drafts)), _budget_of(node), _moment(node)
    drawn = await node.database.write(sponsored_gas_queries.draw, wanted, budget, int(time.time()))
    refused, denials = {}, node.limits.denials.get(moment, {})
    for draft, answer in zip(drafts, drawn, strict=True):
        if isinstance(answer, Denial):
            is_withdrawal = draft.operation.kind == "withdrawWithSignature"
            refused[draft] = (
                _withdrawal_denied(answer) if is_withdrawal else _denied(answer, budget)
            )
            if payer := draft.operation.payer:
                denials[payer] = answer
        else:
            draft.advances.append(answer)
    node.limits.denials = {moment: denials}
    return refused


def _moment(node: Node) -> tuple[int, float]:
    """A denial holds until the next block, whose claims may make room, or until time has."""
    return node.block, time.monotonic() // DENIAL_SECS


async def conclude(node: Node, answers: Mapping[ValidatedOp, OpResponse | ApiError]) -> None:
    """A refused draft's advance comes back, also if it never came as far as the dispatcher."""
    ids = []
    for draft, answer in answers.items():
        if isinstance(answer, OpResponse) and draft.advances:
            # What the budget bounds needs no second limit, or paid work would be rationed.
            for calls, caller in draft.rpc_calls:
                node.limits.rpc_calls.give_back(calls, caller)
        elif isinstance(answer, ApiError) and answer.status != HTTPStatus.GATEWAY_TIMEOUT:
            ids += draft.advances
    if ids:
        with suppress(DatabaseUnavailable):  # then they count for a day
            await node.database.write(sponsored_gas_queries.give_back, ids)


def _budget_of(node: Node) -> Budget:
    return Budget(node.settings.max_unpaid_gas, node.settings.max_wallet_unpaid_gas)


def _advance_for(draft: ValidatedOp) -> Advance:
    kind = draft.operation.kind
    return Advance(
        draft.charged_to or "",
        _CHARGED[kind],
        job_id=draft.operation.job_id,
        operation=id_of(draft.operation),
        exemption=draft.exemption,
    )


def _denied(denial: Denial, budget: Budget) -> ApiError:
    if denial is Denial.WALLET:
        message = (
            f"This wallet has reached the limit of {budget.for_a_wallet:,} gas a day that no job "
            "has paid for. There is room again as its orders are claimed, or after a day."
        )
        return busy(message, "wallet_gas_budget")
    message = (
        f"This node has reached its limit of {budget.in_all:,} gas a day that no job has paid for, "
        "and this wallet has no credit left from settled jobs. Try later, or use another node."
    )
    return busy(message, "gas_budget", retry_after=5)


def _withdrawal_denied(denial: Denial) -> ApiError:
    """Not `busy`, for which the SDK would wait: the owner has two ways to go on at once."""
    message = (
        "The daily sponsored-gas limit is reached. The node still pays to withdraw the whole "
        f"balance, with a deadline at least {EXEMPT_MARGIN_SECS} s ahead: `piecework balance "
        "withdraw all`. For a part, pay the gas yourself with --direct."
    )
    code = "wallet_gas_budget" if denial is Denial.WALLET else "gas_budget"
    return api_error(429, "rate_limit_exceeded", message, code)


async def _past_the_reserve(
    node: Node, drafts: Sequence[ValidatedOp]
) -> dict[ValidatedOp, ApiError]:
    spending = [draft for draft in drafts if draft.operation.kind != "reclaim"]
    kinds = [draft.operation.kind for draft in spending]
    covered = await node.reserve.cover(kinds) if kinds else 0
    if not (short := spending[covered:]):
        return {}
    message = (
        "The relayer keeps the coin that it has left for settling claimed jobs. Top up "
        f"{' or '.join(node.relayer_addresses)}."
    )
    return dict.fromkeys(short, api_error(503, "relay_unavailable", message, "relayer_funds"))


async def _doubtful_claims(
    node: Node, drafts: Sequence[ValidatedOp]
) -> dict[ValidatedOp, ApiError]:
    """A claim asks the token for a wallet's payment, which its owner can make dear or fail."""
    claims = {d: to_hex(d.operation.args[0]) for d in drafts if d.operation.kind == "claim"}
    if not claims:
        return {}
    budget = _budget_of(node)

    def read(db: Connection) -> tuple[dict[str, str], set[str]]:
        payers = sponsored_gas_queries.wallet_payers(db, set(claims.values()))
        overspent = payers and sponsored_gas_queries.spent(db, int(time.time())) >= budget.in_all
        return payers, sponsored_gas_queries.without_credit(
            db, set(payers.values())
        ) if overspent else set()

    payers, unbacked = await node.database.read(read)
    owners = list(set(payers.values()) - unbacked)
    codes = await asyncio.gather(*(node.rpc.call("eth_getCode", o, "latest") for o in owners))
    objections = dict.fromkeys(unbacked, _denied(Denial.COMMON, budget)) | {
        owner: op_refused(_PAYER_HAS_CODE)
        for owner, code in zip(owners, codes, strict=True)
        if code != "0x"
    }
    return {
        d: objections[payers[job]] for d, job in claims.items() if payers.get(job) in objections
    }
