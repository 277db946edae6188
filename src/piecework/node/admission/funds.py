"""Rejects orders for lack of funds, so that the relayer does not pay to post them.

Nothing is pulled until a claim, so this is a check and not a guarantee: an owner can still empty
its wallet afterwards. The limits on sponsored gas and on waste bound that cost.
"""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap

from sqlalchemy import Connection

from piecework.chain.errors import ChainError, DeploymentError, Reverted
from piecework.chain.registries.contracts import Contracts
from piecework.chain.registries.views import JobView
from piecework.chain.rpc.client import Rpc
from piecework.chain.rpc.simulation import simulate
from piecework.node.admission.validated import ValidatedOp
from piecework.node.auth.callers import Callers
from piecework.node.errors import ApiError, api_error, invalid
from piecework.node.index_view import IndexView
from piecework.node.limits import LOOKUPS_AT_ONCE
from piecework.node.market import job_queries
from piecework.node.settings import NodeSettings
from piecework.protocol.ids import from_hex
from piecework.protocol.money import format_amount


@dataclass(frozen=True)
class FundingSource:
    """One owner's wallet, or its prepaid balance."""

    owner: str
    prepaid: bool


FundingSources = Mapping[FundingSource, int | ApiError]


@dataclass(eq=False)
class FundsChecker:
    _rpc: Rpc
    _contracts: Contracts
    _index: IndexView
    _callers: Callers
    _settings: NodeSettings
    _decimals: int

    async def read(self, ops: Sequence[ValidatedOp], *, exactly: bool) -> FundingSources:
        """Return what each order's funding source holds, or why it cannot pay at all.

        Unless `exactly`, a wallet whose payment simulates counts as holding just that payment.
        """
        # One request for many wallets must not use up the limit on lookups by itself.
        few_at_once = asyncio.Semaphore(LOOKUPS_AT_ONCE)

        async def read_one(source: FundingSource, own: list[ValidatedOp]) -> int | ApiError:
            calls, who = 1 if source.prepaid else 4, partial(self._callers.of_wallet, source.owner)
            try:
                async with few_at_once, self._callers.limits.reading_chain(calls, who) as caller:
                    own[0].rpc_calls.append((calls, caller))
                    funds = await self._read_source(source, own[-1], exactly)
            except ApiError as limited:
                return limited
            if isinstance(funds, ApiError):
                return funds
            cheapest = min(op.operation.escrow or 0 for op in own)
            return self._shortfall(source, funds, job_queries.Commitments(), cheapest) or funds

        groups = _by_source(ops)
        return dict(
            zip(groups, await asyncio.gather(*starmap(read_one, groups.items())), strict=True)
        )

    async def read_wallet(self, order: ValidatedOp) -> FundingSources:
        """Return the balance that `read` may have left out, and has charged for."""
        (source,) = _by_source([order])
        who = partial(self._callers.of_wallet, source.owner)
        try:
            async with self._callers.limits.reading_chain(0, who):
                return {source: await self._contracts.usdc.read("balanceOf", source.owner)}
        except ApiError as limited:
            return {source: limited}

    async def read_as_indexed(self, ops: Sequence[ValidatedOp]) -> FundingSources:
        """Return what the funding sources held in the index's last block, as far as is readable.

        The latest state may have paid for a claim whose block is not out yet, as on an endpoint
        with pre-confirmations. No index can have that claim, so it still counts the order as open.
        """
        sources: dict[FundingSource, int] = {}
        with suppress(ApiError, ChainError, DeploymentError):
            for source, own in _by_source(ops).items():
                holder = self._contracts.job_registry if source.prepaid else self._contracts.usdc
                async with self._callers.limits.reading_chain(
                    1, partial(self._callers.of_wallet, source.owner)
                ) as caller:
                    own[0].rpc_calls.append((1, caller))
                    sources[source] = await holder.read(
                        "balanceOf", source.owner, block=self._index.block
                    )
        return sources

    def shortfalls(
        self, db: Connection, ops: Sequence[ValidatedOp], sources: FundingSources, now: int
    ) -> dict[ValidatedOp, ApiError]:
        """Return the orders that their funds do not cover, counting each owner's other orders."""
        rejected: dict[ValidatedOp, ApiError] = {}
        for source, own in _by_source(ops).items():
            funds = sources[source]
            if isinstance(funds, ApiError):
                rejected |= dict.fromkeys(own, funds)
                continue
            # A repeat of an order that is still queued must not be counted twice.
            job_ids = {op.operation.job_id or "" for op in own}
            committed = job_queries.commitments(db, source.owner, now, job_ids)
            counted = set()
            for op in own:
                escrow = op.operation.escrow or 0
                if (op.operation.job_id, escrow) in counted:
                    continue
                if shortfall := self._shortfall(source, funds, committed, escrow):
                    rejected[op] = shortfall
                else:
                    committed.add(escrow, source.prepaid)
                    counted.add((op.operation.job_id, escrow))
        return rejected

    def _shortfall(
        self, source: FundingSource, funds: int, committed: job_queries.Commitments, escrow: int
    ) -> ApiError | None:
        if committed.orders >= self._settings.max_open_orders:
            message = f"This wallet has {committed.orders} unclaimed orders. Wait, or cancel some."
            return api_error(429, "rate_limit_exceeded", message, "too_many_open_orders")
        promised = committed.prepaid if source.prepaid else committed.wallet
        if promised + escrow <= funds:
            return None
        held, needed, others = (format_amount(n, self._decimals) for n in (funds, escrow, promised))
        name, remedy = ("prepaid balance", "Deposit") if source.prepaid else ("wallet", "Send it")
        beside = f", beside {others} for its unclaimed orders" if promised else ""
        return invalid(
            f"The {name} of {source.owner} holds {held}, and this order needs {needed}{beside}. "
            f"{remedy} more tokens.",
            "insufficient_funds",
        )

    async def _read_source(
        self, source: FundingSource, sample: ValidatedOp, exactly: bool
    ) -> int | ApiError:
        if source.prepaid:
            prepaid: int = await self._contracts.job_registry.read("balanceOf", source.owner)
            return prepaid

        balance = partial(self._contracts.usdc.read, "balanceOf", source.owner)
        code, revert, *balances = await asyncio.gather(
            self._rpc.call("eth_getCode", source.owner, "latest"),
            self._payment_revert(sample),
            *([balance()] if exactly else []),
        )
        if code != "0x":
            return invalid(
                f"{source.owner} has code, so the token would not accept its plain signature. "
                "Pay from the prepaid balance.",
                "payer_has_code",
                "owner",
            )
        if not (exactly or revert):
            return sample.operation.escrow or 0
        funds = balances[0] if exactly else await balance()
        if revert and funds >= sample.operation.escrow and not await self._is_posted(sample):
            return invalid(f"The token would reject the payment. {revert}", "payment_refused")
        return int(funds)

    async def _payment_revert(self, op: ValidatedOp) -> str | None:
        """Return why the payment would revert in a claim. It shows any token's pause or freeze."""
        order, registry = op.operation, self._contracts.job_registry.address
        (*_, expires_at, _cid), owner, _order_sig, auth_sig = order.args
        r, s, v = auth_sig[:32], auth_sig[32:64], auth_sig[64]
        terms = (owner, registry, order.escrow, 0, expires_at + 1, from_hex(order.job_id or ""))
        try:
            payment = self._contracts.usdc.call("receiveWithAuthorization", *terms, v, r, s)
            await simulate(self._rpc, payment, registry)
        except Reverted as revert:
            return revert.message
        return None

    async def _is_posted(self, op: ValidatedOp) -> bool:
        """Whether a claim may have spent its payment. Then its revert says nothing of others."""
        job_id = from_hex(op.operation.job_id or "")
        return JobView(*await self._contracts.job_registry.read("getJob", job_id)).found


def without_funds(
    ops: Sequence[ValidatedOp], sources: FundingSources
) -> dict[ValidatedOp, ApiError]:
    return {
        op: funds
        for source, own in _by_source(ops).items()
        if isinstance(funds := sources[source], ApiError)
        for op in own
    }


def merged(readings: Iterable[FundingSources]) -> FundingSources:
    """Return the highest reading of each source that can pay, so that a top-up counts at once."""
    sources: dict[FundingSource, int] = {}
    for reading in readings:
        for source, funds in reading.items():
            if isinstance(funds, int):
                sources[source] = max(funds, sources.get(source, 0))
    return sources


def _by_source(ops: Sequence[ValidatedOp]) -> dict[FundingSource, list[ValidatedOp]]:
    groups: dict[FundingSource, list[ValidatedOp]] = {}
    for op in ops:
        if (payer := op.operation.payer) is not None:
            groups.setdefault(FundingSource(payer, bool(op.operation.prepaid)), []).append(op)
    return groups
