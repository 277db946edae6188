"""What is left to do, and the most that it can cost. Nothing is signed here."""

import asyncio
from dataclasses import dataclass

from piecework.client.batch.buyer import Buyer, ended_unpaid, together
from piecework.client.batch.reports import MAX_REPORTED, BatchPlan, Problem
from piecework.client.batch.sheet import Line, Sheet
from piecework.client.batch.state import State
from piecework.client.errors import InsufficientFunds, NoProvider, SpendingLimit, UnknownModel
from piecework.client.market import Demand, Offer, find_model
from piecework.client.patience import Patience
from piecework.protocol.jobs import Order
from piecework.protocol.money import Fees, format_amount, price
from piecework.protocol.wire.jobs import Job

# A node that has just started knows no provider until each has polled it again.
FIRST_POLL_SECS = 3


@dataclass(frozen=True)
class Tariff:
    """The highest rates at which a model's lines are ordered, and the fees of the day."""

    rate_in: int
    rate_out: int
    fees: Fees

    def admits(self, order: Order) -> bool:
        return order.rate_in <= self.rate_in and order.rate_out <= self.rate_out

    def escrow(self, line: Line) -> int:
        cap = price(self.rate_in, line.units_in, self.rate_out, line.units_out)
        return self.fees.escrow_for(cap)


def tariff_of(offers: list[Offer], units: tuple[int, int], premium: int) -> Tariff:
    """The rates of the cheapest offer for a job of these units, plus `premium` per cent."""
    best = min(
        offers, key=lambda o: o.candidate.rate_in * units[0] + o.candidate.rate_out * units[1]
    )
    rates = (best.candidate.rate_in, best.candidate.rate_out)
    rate_in, rate_out = (rate * (100 + premium) // 100 for rate in rates)
    return Tariff(rate_in, rate_out, best.fees)


class Planner:
    def __init__(self, buyer: Buyer, state: State, sheet: Sheet) -> None:
        self._buyer = buyer
        self._state = state
        self._sheet = sheet
        self.tariffs: dict[str, Tariff] = {}
        self.under_way: list[tuple[Line, Job]] = []
        self.strays: dict[bytes, str] = {}
        """Jobs whose lines are no longer in the file."""
        self._to_sign = self._gas_fees = 0

    async def plan(self, premium: int) -> BatchPlan:
        sheet = self._sheet
        await together(self._take_up(*job) for job in self._state.unended().items())
        await self._price(premium)

        highest_cost = self._to_sign
        for line, job in self.under_way:
            # One that expires is ordered again, at today's price.
            tariff = self.tariffs.get(line.model)
            highest_cost += max(job.escrow, tariff.escrow(line) if tariff else 0)
        counts = {
            stage: sheet.count(stage)
            for stage in ("to_order", "under_way", "completed", "failed", "skipped")
        }
        return BatchPlan(
            lines=sum(counts.values()),
            **counts,
            left_out=sheet.left_out(),
            highest_cost=highest_cost,
            errors=sheet.skipped(MAX_REPORTED),
        )

    async def refuse_unless_affordable(self) -> None:
        buyer, needed = self._buyer, self._to_sign
        if needed == 0:
            return
        cost = f"The lines to order could cost {self._tokens(needed)}, and"
        if needed > buyer.budget.left:
            advice = "Give the lines a lower max_tokens, or raise"
            if 2 * self._gas_fees > needed:
                advice = (
                    f"Of that cost, {self._tokens(self._gas_fees)} is gas fees, one a line. Raise"
                )
            raise SpendingLimit(
                f"{cost} the spending limit leaves {self._tokens(buyer.budget.left)}. Nothing was "
                f"ordered. {advice} max_total_cost "
                "(--max-total-cost, PIECEWORK_MAX_TOTAL_COST)."
            )
        funds = await buyer.client.balances()
        if buyer.settings.prepaid:
            free = funds.prepaid - funds.prepaid_committed
            source, way_out = "prepaid balance of", "Add to it with `piecework balance deposit`"
        else:
            free = funds.wallet - funds.wallet_committed
            source, way_out = "wallet", "Send tokens to it"
        if needed > free:
            raise InsufficientFunds(
                f"{cost} the {source} {funds.address} has {self._tokens(max(0, free))} free. "
                f"Nothing was ordered. {way_out}, or split the file."
            )

    async def _take_up(self, key: bytes, job_id: str) -> None:
        """A draft that the node does not know is kept, and posted again as the same job."""
        job, line = await self._buyer.look_up(job_id), self._sheet.find(key)
        if job is None:
            return
        if ended_unpaid(job):
            self._state.set_aside(key)
        elif line is None:
            self.strays[key] = job_id
        else:
            self._sheet.move(line, "under_way")
            self.under_way.append((line, job))

    async def _price(self, premium: int) -> None:
        sheet, registered = self._sheet, await self._buyer.market.confirmed_models()
        patience = Patience(min(self._buyer.settings.patience, FIRST_POLL_SECS))
        for model in sheet.models():
            try:
                find_model(model, registered)
                units = sheet.mean_units(model)
                offers = await self._offers(model, units, patience)
            except (UnknownModel, NoProvider) as error:
                code = "no_provider" if isinstance(error, NoProvider) else "model_not_found"
                for line in sheet.each("to_order", model):
                    sheet.skip(line, Problem(code, str(error)))
            else:
                self.tariffs[model] = tariff = tariff_of(offers, units, premium)
                self._to_sign += sum(self._admit(x, tariff) for x in sheet.each("to_order", model))
            await asyncio.sleep(0)

    async def _offers(self, model: str, units: tuple[int, int], patience: Patience) -> list[Offer]:
        demand = Demand(model, self._buyer.settings.sla, 0)
        while not (offers := await self._buyer.market.survey(demand, units)):
            if not await patience.pause():
                raise NoProvider(
                    f"No provider is serving {model!r} at an SLA of {demand.sla} s just now. "
                    "Run the batch again when one is."
                )
        return offers

    def _admit(self, line: Line, tariff: Tariff) -> int:
        """The most that the line can cost, which is nothing if it is too dear to be ordered."""
        escrow, limit = tariff.escrow(line), self._buyer.budget.max_job_cost
        if draft := self._state.draft(line.key):
            escrow = max(escrow, tariff.fees.escrow_for(draft.order.cap))
        if escrow <= limit:
            self._gas_fees += tariff.fees.gas_fee
            return escrow
        message = (
            f"It could cost {self._tokens(escrow)}, and the limit for one job is "
            f"{self._tokens(limit)}. {self._buyer.budget.advice(escrow, tariff.fees)} max_job_cost "
            "(--max-job-cost, PIECEWORK_MAX_JOB_COST)."
        )
        self._sheet.skip(line, Problem("spending_limit", message))
        return 0

    def _tokens(self, atomic: int) -> str:
        return format_amount(atomic, self._buyer.link.info.decimals)
