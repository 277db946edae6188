"""Simulates candidates, and sends those that pay or that the limit on unpaid work allows."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from piecework.automation import lines
from piecework.automation.log_review import USED
from piecework.automation.verdicts import Action
from piecework.chain.errors import ChainError, ChainUnreachable
from piecework.chain.registries.contracts import Contracts
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.next_block import NextBlock
from piecework.keeper.accounting import Accounting
from piecework.keeper.candidates import CandidateCall, gas_for, pack
from piecework.keeper.coin_price import UNKNOWN_PRICE
from piecework.keeper.in_flight import InFlightTxs
from piecework.keeper.log_proofs import TOO_LARGE, USE_PENDING, LogProver, Simulated
from piecework.keeper.loss_budget import LossBudget
from piecework.keeper.profitability import Pricing
from piecework.keeper.scheduler import Scheduler
from piecework.keeper.timers import AFTER_FAILURE, AFTER_LOW_REWARD
from piecework.protocol.errors import PieceworkError
from piecework.runtime.tasks import all_of

_UNPROFITABLE = "its reward does not cover its gas"
_OVER_LIMIT = "that would pass the limit on unpaid work (--unpaid-limit)"
_OVER_RUN_LIMIT = "its gas would cost over a quarter of the limit on unpaid work (--unpaid-limit)"
_OVER_SHARE = "it has had its share of the limit on unpaid work (--unpaid-limit)"
_NO_PRICE = "the price feed is unusable, so its reward cannot be compared with its gas"
_AT_LOSS_LIMIT = "the limit on losses is reached (--loss-limit), and this job could add to them"


@dataclass
class Dispatcher:
    contracts: Contracts
    scheduler: Scheduler
    in_flight: InFlightTxs
    budget: LossBudget
    accounting: Accounting
    prover: LogProver | None

    def __post_init__(self) -> None:
        self._registry = self.contracts.automation_registry

    async def dispatch(
        self,
        candidates: list[CandidateCall],
        block: NextBlock,
        get_pricing: Callable[[], Awaitable[Pricing]],
        now: int,
    ) -> None:
        """Send each candidate, or return it to the scheduler."""
        try:
            pricing = await get_pricing()
            possible = await self._simulate(candidates, block, pricing.prices.gas_ceiling, now)
        except PieceworkError:
            for each in candidates:
                self.scheduler.release(each.job.id)
            raise
        self.budget.forgive(now)
        possible = [each for each in possible if self._is_affordable(each, pricing, now)]
        runs = [e for e in possible if e.action is Action.RUN and self._should_run(e, pricing, now)]
        unpaid = [each for each in possible if each.action is not Action.RUN]
        if pricing.at_cost:
            self._send_unpaid(runs, pricing, now)
            runs = []
        # The best paid go first, and so share a transaction's overhead with one another.
        for batch in self._batches(sorted(runs, key=pricing.margin, reverse=True), pricing):
            if pricing.pays(batch):
                self._send(batch, pricing)
            else:
                for each in batch:
                    self.scheduler.defer(each, _UNPROFITABLE, AFTER_LOW_REWARD, now)
        self._send_unpaid(unpaid, pricing, now)

    def _send_unpaid(self, calls: list[CandidateCall], pricing: Pricing, now: int) -> None:
        for batch in self._batches(sorted(calls, key=pricing.margin)[::-1], pricing):
            while batch and not self.budget.reserve(-pricing.profit(batch), now):
                self.scheduler.defer(batch.pop(), _OVER_LIMIT, AFTER_FAILURE, now)
            if batch:
                self._send(batch, pricing)

    async def _simulate(
        self, candidates: list[CandidateCall], block: NextBlock, ceiling: int, now: int
    ) -> list[CandidateCall]:
        batches = list(pack((each for each in candidates if each.log is None), ceiling))
        previews = await all_of(
            lines.preview(
                block,
                self._registry,
                [each.call for each in batch],
                lines.simulation_gas(sum(each.most_gas for each in batch)),
            )
            for batch in batches
        )
        simulated: list[Simulated] = [
            (replace(each, gas=result.gas_used), result.obstacle)
            for batch, results in zip(batches, previews, strict=True)
            for each, result in zip(batch, results, strict=True)
        ]
        if self.prover:
            simulated += await self.prover.simulate([e for e in candidates if e.log], block)
        return [each for each, why in simulated if self._is_possible(each, why, block, now)]

    def _is_possible(
        self, call: CandidateCall, obstacle: str | None, block: NextBlock, now: int
    ) -> bool:
        if call.queue is not None and call.log and obstacle in (USED, TOO_LARGE):
            call.queue.skip(call.log, obstacle)
            self.scheduler.release(call.job.id)
        # Not left to the simulation, in which Hardhat's base fee is zero.
        elif call.action is Action.RUN and call.reward_at(block.base_fee) > call.job.budget:
            self.scheduler.defer(call, lines.BUDGET_TOO_LOW, AFTER_LOW_REWARD, now)
        elif obstacle in (lines.ALREADY_RAN, USE_PENDING) and (
            call.log or block.counts_parent_blocks
        ):
            self.scheduler.wait_for_block(call)
        elif obstacle is not None:
            self.scheduler.defer(call, obstacle, AFTER_FAILURE, now)
        else:
            return True
        return False

    def _is_affordable(self, call: CandidateCall, pricing: Pricing, now: int) -> bool:
        """Defer a call that the wallet cannot cover: it would hold up all those behind it."""
        if gas_for([call]) > pricing.affordable_gas(call.size):
            reason = f"{self.in_flight.address} has too little of the native currency for its gas"
            self.scheduler.defer(call, reason, AFTER_LOW_REWARD, now)
            return False
        return True

    def _should_run(self, call: CandidateCall, pricing: Pricing, now: int) -> bool:
        if pricing.at_cost:
            cost, is_alone = -pricing.profit([call]), self.scheduler.job_count == 1
            if cost > self.budget.most_for_a_run:
                self.scheduler.defer(call, _OVER_RUN_LIMIT, AFTER_LOW_REWARD, now)
            elif not is_alone and self.budget.has_had_its_share(call.job.id, cost, now):
                self.scheduler.defer(call, _OVER_SHARE, AFTER_FAILURE, now)
            else:
                return True
            return False
        if pricing.margin(call) < 0:
            reason = _NO_PRICE if pricing.coin_price == UNKNOWN_PRICE else _UNPROFITABLE
            self.scheduler.defer(call, reason, AFTER_LOW_REWARD, now)
            return False
        job = call.job
        proven = call.last_keeper == self.in_flight.address and not self.budget.is_owed_by(job.id)
        if self.budget.at_loss_limit(now, proven=proven) and not pricing.cannot_lose(call):
            self.scheduler.defer(call, _AT_LOSS_LIMIT, AFTER_FAILURE, now)
            return False
        return True

    def _batches(
        self, candidates: list[CandidateCall], pricing: Pricing
    ) -> list[list[CandidateCall]]:
        """Pack the calls. A job in debt goes alone and last, where it can harm no other."""
        clean = [e for e in candidates if not (e.log or self.budget.is_owed_by(e.job.id))]
        alone = [[e] for e in candidates if e.log or self.budget.is_owed_by(e.job.id)]
        affordable = pricing.affordable_gas(sum(each.size for each in clean))
        return [*pack(clean, min(pricing.prices.gas_ceiling, affordable)), *alone]

    def _send(self, batch: list[CandidateCall], pricing: Pricing) -> None:
        def settle(outcome: TxReceipt | ChainError, now: int) -> None:
            if isinstance(outcome, TxReceipt):
                self.accounting.settle(batch, outcome, pricing, now)
                for each in batch:
                    self.scheduler.release(each.job.id)
                return
            if pricing.at_cost or batch[0].action is not Action.RUN:
                self.budget.spend_unpaid(min(0, pricing.profit(batch)), now)
            if len(batch) > 1 and not isinstance(outcome, ChainUnreachable):
                # Each was possible by itself, so one of them spoils it for the others.
                self.budget.note_loss([each.job.id for each in batch], 0, now)
            reason = f"it could not be sent ({str(outcome).rstrip('.')})"
            for each in batch:
                self.scheduler.defer(each, reason, AFTER_FAILURE, now)
                self.accounting.outcomes[each.action, "unsent"] += 1

        calls = [each.call for each in batch]
        call = calls[0] if batch[0].log else lines.batch_call(self._registry, calls)
        # An estimate may run in the log's own block, where no proof of it passes.
        self.in_flight.send(call, gas_for(batch), settle, estimate=batch[0].log is None)
