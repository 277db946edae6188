"""Decides whether the relayer can afford an operation, just before it is queued.

A claimed job and a channel's deposit pay a gas fee. The loss limit bounds what that leaves unpaid,
and the waste limit those that fail in their block. All other gas is sponsored, within a budget that
bounds a Sybil attack. That budget alone never refuses what pays a gas fee.
"""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus

from sqlalchemy import Connection

from piecework.chain.errors import ChainError
from piecework.chain.rpc.client import Rpc
from piecework.node.admission.loss_limit import LossLimit
from piecework.node.admission.validated import OpResponse, ValidatedOp, op_reverted
from piecework.node.admission.waste_limit import WasteLimit
from piecework.node.db.database import Database, DatabaseUnavailable
from piecework.node.errors import ApiError, api_error, busy, chain_unreachable
from piecework.node.index_view import IndexView
from piecework.node.limits import Limits
from piecework.node.relay.gas_estimates import SPONSORED_GAS
from piecework.node.relay.kinds import KINDS
from piecework.node.relay.outbox import Outbox
from piecework.node.relay.outcomes import OpReverted
from piecework.node.relay.reserve import Reserve
from piecework.node.settings import NodeSettings
from piecework.node.sponsorship import sponsored_gas_queries
from piecework.node.sponsorship.sponsored_gas_queries import Denial, GasBudget, GasCharge
from piecework.protocol.ids import to_hex

DENIAL_SECS = 1
# An exempt signature must last this long. One that lapsed before its block would revert at the
# relayer's cost, and leave its exemption to be used again.
EXEMPT_MARGIN_SECS = 300
_PAYER_HAS_CODE = OpReverted(
    "unknown", message="The owner has gained code since it ordered, and the token would run it."
)


@dataclass(eq=False)
class GasSponsor:
    _database: Database
    _rpc: Rpc
    _index: IndexView
    _outbox: Outbox
    _reserve: Reserve
    _loss_limit: LossLimit
    _waste: WasteLimit
    _limits: Limits
    _settings: NodeSettings
    _relayers: Sequence[str]
    _denials: dict[tuple[int, float], dict[str, Denial]] = field(default_factory=dict)
    """The wallets whose orders the budget has rejected, under the latest `_moment` alone."""

    def last_denial(self, wallet: str) -> ApiError | None:
        """Return a 429 if the wallet was just denied, so that its retries cost no RPC calls."""
        denial = self._denials.get(self._moment(), {}).get(wallet)
        return _denied(denial, self.budget) if denial else None

    async def charge(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        """Charge these operations' gas to the budgets, and return those to reject."""
        # Copies of an operation are sent once, so the first stands for all.
        firsts: dict[str, ValidatedOp] = {}
        first_of = {op: firsts.setdefault(op.operation.id, op) for op in ops}
        new = [op for op in firsts.values() if not self._outbox.find(op.operation)]
        rejected = await self._unaffordable(
            [op for op in new if KINDS[op.operation.kind].droppable]
        )
        denied = await self._draw(
            [op for op in new if op.charged_to and not op.gas_charges and op not in rejected]
        )
        for op in await self._paying_deposits([op for op in denied if op.will_pay]):
            del denied[op]
        rejected |= denied
        return {op: rejected[first] for op, first in first_of.items() if first in rejected}

    async def _unaffordable(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        if not ops:
            return {}
        try:
            short, risky, losing = await asyncio.gather(
                self._past_the_reserve(ops),
                self._risky_claims(ops),
                self._loss_limit.rejections(ops),
            )
        except ChainError:
            return dict.fromkeys(ops, chain_unreachable())
        return risky | losing | short

    async def _draw(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        if not ops:
            return {}
        wanted, budget, moment = list(map(self._charge_for, ops)), self.budget, self._moment()
        drawn = await self._database.write(
            sponsored_gas_queries.draw, wanted, budget, int(time.time())
        )
        rejected, denials = {}, self._denials.get(moment, {})
        for op, result in zip(ops, drawn, strict=True):
            if isinstance(result, Denial):
                is_withdrawal = op.operation.kind == "withdrawWithSignature"
                rejected[op] = (
                    _withdrawal_denied(result) if is_withdrawal else _denied(result, budget)
                )
                if payer := op.operation.payer:
                    denials[payer] = result
            else:
                op.gas_charges.append(result)
        self._denials = {moment: denials}
        return rejected

    def _charge_for(self, op: ValidatedOp) -> GasCharge:
        wallet, operation, exemption = op.charged_to or "", op.operation, op.exemption
        if operation.kind == "depositWithAuthorization" and self._index.catalog.provider_of(wallet):
            exemption = sponsored_gas_queries.cash_out(wallet)
        gas = SPONSORED_GAS[operation.kind]
        return GasCharge(wallet, gas, operation.job_id, operation=operation.id, exemption=exemption)

    async def _paying_deposits(self, ops: Sequence[ValidatedOp]) -> list[ValidatedOp]:
        """Return the channel deposits that need no budget. A payer's code could fail for free."""
        if not ops:
            return []
        try:
            with_code = await self._with_code({op.charged_to or "" for op in ops})
        except ChainError:
            return []
        return await self._draw_as_waste(
            {op: self._charge_for(op) for op in ops if op.charged_to not in with_code}
        )

    async def _draw_as_waste(self, wanted: Mapping[ValidatedOp, GasCharge]) -> list[ValidatedOp]:
        """Return the operations that the waste limit admits."""
        ids = await self._waste.draw(list(wanted.values())) if wanted else []
        admitted = {op: row_id for op, row_id in zip(wanted, ids, strict=True) if row_id}
        for op, row_id in admitted.items():
            op.gas_charges.append(row_id)
        return list(admitted)

    async def _with_code(self, wallets: Collection[str]) -> set[str]:
        codes = await asyncio.gather(*(self._rpc.call("eth_getCode", w, "latest") for w in wallets))
        return {wallet for wallet, code in zip(wallets, codes, strict=True) if code != "0x"}

    def denial_named(self, code: str) -> ApiError | None:
        """Return the 429 for an offered order that the leader dropped for lack of budget."""
        return next((_denied(each, self.budget) for each in Denial if each.value == code), None)

    def _moment(self) -> tuple[int, float]:
        """Return a denial's cache key. A block's claims may free some budget, and so may time."""
        return self._index.block, time.monotonic() // DENIAL_SECS

    async def refund(self, responses: Mapping[ValidatedOp, OpResponse | ApiError]) -> None:
        """Refund the gas of rejected operations, queued or not, and the RPC calls of mined ones."""
        ids = []
        for op, result in responses.items():
            cash_out = sponsored_gas_queries.cash_out(op.charged_to or "")
            if isinstance(result, OpResponse) and (op.gas_charges or op.is_offered):
                # The budget or a fee bounds it, and a second limit would throttle paid work.
                for calls, caller in op.rpc_calls:
                    self._limits.rpc_calls.refund(calls, caller)
                if await self._pays_for_cash_out(op):
                    ids.append(cash_out)
            elif isinstance(result, ApiError) and result.status != HTTPStatus.GATEWAY_TIMEOUT:
                # Only the leader knows whether a failed deposit has forfeited its exemption.
                ids += [row_id for row_id in op.gas_charges if row_id != cash_out]
        if ids:
            with suppress(DatabaseUnavailable):  # then they count for a day
                await self._database.write(sponsored_gas_queries.give_back, ids)

    async def _pays_for_cash_out(self, op: ValidatedOp) -> bool:
        """Whether it is a gas fee that covers its gas. No limit counts a cash-out's loss."""
        if op.operation.kind != "withdrawWithSignature":
            return False
        catalog, (_, to, amount, *_) = self._index.catalog, op.operation.args
        if to == catalog.treasury and amount >= catalog.fees.gas_fee:
            with suppress(ChainError):
                return await self._loss_limit.covers_a_job(amount)
        return False

    @property
    def budget(self) -> GasBudget:
        return GasBudget(self._settings.max_unpaid_gas, self._settings.max_wallet_unpaid_gas)

    async def _past_the_reserve(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        spending = [op for op in ops if op.operation.kind != "reclaim"]
        kinds = [op.operation.kind for op in spending]
        covered = await self._reserve.cover(kinds) if kinds else 0
        if not (short := spending[covered:]):
            return {}
        message = (
            "The relayer reserves its remaining balance for settling claimed jobs. Top up "
            f"{' or '.join(self._relayers)}."
        )
        return dict.fromkeys(short, api_error(503, "relay_unavailable", message, "relayer_funds"))

    async def _risky_claims(self, ops: Sequence[ValidatedOp]) -> dict[ValidatedOp, ApiError]:
        """Return the claims to reject: a wallet can grief one by making its payment costly."""
        claims = {op: to_hex(op.operation.args[0]) for op in ops if op.operation.kind == "claim"}
        if not claims:
            return {}
        budget = self.budget

        def read(db: Connection) -> tuple[dict[str, str], dict[str, str]]:
            job_ids = set(claims.values())
            is_used_up = sponsored_gas_queries.spent(db, int(time.time())) >= budget.in_all
            owners = sponsored_gas_queries.job_owners(db, job_ids) if is_used_up else {}
            return sponsored_gas_queries.wallet_payers(db, job_ids), owners

        # Failed claims are charged to the budget afterwards, for as long as it has room.
        payers, past_budget = await self._database.read(read)
        with_code = await self._with_code(set(payers.values()))
        rejected = {
            op: op_reverted(_PAYER_HAS_CODE)
            for op, job in claims.items()
            if payers.get(job) in with_code
        }
        wanted = {
            op: GasCharge(past_budget[job], SPONSORED_GAS["claim"], job, operation=op.operation.id)
            for op, job in claims.items()
            if job in past_budget and op not in rejected
        }
        denied = wanted.keys() - await self._draw_as_waste(wanted)
        return rejected | dict.fromkeys(denied, _denied(Denial.COMMON, budget))


def _denied(denial: Denial, budget: GasBudget) -> ApiError:
    if denial is Denial.WALLET:
        message = (
            f"Daily sponsored-gas limit ({budget.for_a_wallet:,} gas) reached for this wallet. "
            "It frees up as orders are claimed, or after 24 h."
        )
        return busy(message, denial.value)
    message = (
        f"Daily sponsored-gas limit ({budget.in_all:,} gas) reached for this node, and this "
        "wallet has no credit left from settled jobs. Try later, or use another node."
    )
    return busy(message, denial.value, retry_after=5)


def _withdrawal_denied(denial: Denial) -> ApiError:
    """Return a 429 that the SDK does not wait on: the owner has two ways to go on at once."""
    message = (
        "The daily sponsored-gas limit is reached. The node still pays to withdraw the whole "
        f"balance, with a deadline at least {EXEMPT_MARGIN_SECS} s ahead: `piecework balance "
        "withdraw all`. For a part, pay the gas yourself with --direct."
    )
    return api_error(429, "rate_limit_exceeded", message, denial.value)
