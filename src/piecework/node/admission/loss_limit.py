"""Stops taking jobs whose gas fee is below their gas, once the day's loss is at its limit."""

import math
import time
from collections.abc import Sequence
from decimal import Decimal

from piecework.chain.tx.costs import WEI_PER_COIN, assumed_coin_price, cost_of_job
from piecework.node.admission.validated import ValidatedOp
from piecework.node.app import Node
from piecework.node.errors import ApiError, api_error
from piecework.node.relay import job_costs
from piecework.node.relay.job_costs import Costs
from piecework.protocol.ids import to_hex
from piecework.protocol.money import format_amount

DEFAULT_MAX_DAILY_LOSS = Decimal(250)
_ETHEREUM = 1


async def past_the_limit(node: Node, drafts: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
    """Returns the orders and claims to reject. A job whose fee covers its gas is never one."""
    posts = [draft for draft in drafts if draft.operation.kind == "post"]
    claims = {d: to_hex(d.operation.args[0]) for d in drafts if d.operation.kind == "claim"}
    if not (posts or claims):
        return {}
    costs = await _last_day(node)
    if (limit := _limit(node, costs)) is None or _loss(node, costs) < limit:
        return {}
    # A job keeps the fee that it was posted with. An unknown one is for the simulation to reject.
    posted = await node.database.read(job_costs.gas_fees, set(claims.values()))
    fees = dict.fromkeys(posts, node.catalog.fees.gas_fee)
    fees |= {draft: posted[job_id] for draft, job_id in claims.items() if job_id in posted}
    cost = _in_tokens(node, cost_of_job(await node.reserve.prices()))
    return {draft: _too_low(node, fee, cost) for draft, fee in fees.items() if fee < cost}


async def daily_loss(node: Node) -> int:
    """Returns the atomic units by which the last day's jobs cost more than their gas fees."""
    return _loss(node, await _last_day(node))


async def max_daily_loss(node: Node) -> int | None:
    """Returns the loss at which jobs stop, or None while there is no cost to work it out from."""
    return _limit(node, await _last_day(node))


async def _last_day(node: Node) -> Costs:
    return await node.database.read(job_costs.last_day, int(time.time()))


def _loss(node: Node, costs: Costs) -> int:
    return max(0, _in_tokens(node, costs.wei) - costs.gas_fees)


def _limit(node: Node, costs: Costs) -> int | None:
    """Returns the lower of the limit in tokens, and `max_unpaid_gas` at the day's mean price."""
    settings, limits = node.settings, []
    tokens = settings.max_daily_loss
    # Elsewhere the assumed price may be thousands of times too high, or the coin worth nothing.
    if tokens is None and (settings.coin_price or node.deployment.chain_id == _ETHEREUM):
        tokens = DEFAULT_MAX_DAILY_LOSS
    if tokens is not None:
        limits.append(int(tokens.scaleb(node.decimals)))
    if costs.wei:
        limits.append(-(-settings.max_unpaid_gas * _in_tokens(node, costs.wei) // costs.gas))
    return min(limits, default=None)


def _in_tokens(node: Node, wei: int) -> int:
    return -(-wei * _coin_price(node) // WEI_PER_COIN)


def _coin_price(node: Node) -> int:
    if node.settings.coin_price is None:
        return assumed_coin_price(node.deployment.chain_id, node.decimals)
    return math.ceil(node.settings.coin_price.scaleb(node.decimals))


def _too_low(node: Node, gas_fee: int, cost: int) -> ApiError:
    fee, gas, price = (format_amount(n, node.decimals) for n in (gas_fee, cost, _coin_price(node)))
    basis = "an assumed" if node.settings.coin_price is None else "a"
    message = (
        f"The gas fee of {fee} is below a job's gas, which costs {gas} at {basis} price of {price} "
        "for the native coin, and this node has reached its daily limit on such losses. Try later, "
        "or ask its operator to raise the gas fee or to correct PIECEWORK_COIN_PRICE."
    )
    return api_error(503, "relay_unavailable", message, "gas_fee_too_low", retry_after=30)
