"""Simulates candidates, sends those that pay, and books gains and losses from the receipts."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from piecework.automation import lines
from piecework.automation.verdicts import Action
from piecework.chain.errors import ChainError, ChainUnreachable
from piecework.chain.registries.contracts import Contracts
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.next_block import NextBlock
from piecework.keeper.candidates import CandidateCall, gas_for, pack
from piecework.keeper.in_flight import InFlightTxs
from piecework.keeper.live_jobs import LiveJobs
from piecework.keeper.loss_budget import LossBudget
from piecework.keeper.maintenance import Collector
from piecework.keeper.profitability import Pricing
from piecework.keeper.scheduler import Scheduler
from piecework.keeper.timers import AFTER_FAILURE, AFTER_LOW_REWARD
from piecework.protocol.errors import PieceworkError
from piecework.protocol.money import format_amount
from piecework.runtime.tasks import all_of

log = logging.getLogger(__name__)

_UNPROFITABLE = "its reward does not cover its gas"
_OVER_LIMIT = "that would pass the limit on unpaid work (--unpaid-limit)"
_AT_LOSS_LIMIT = "the limit on losses is reached (--loss-limit), and this job could add to them"
_DONE = {Action.RUN: "Ran", Action.STOP: "Stopped", Action.EVICT: "Evicted", Action.SWEEP: "Swept"}
_OUTCOMES = ("done", "overtaken", "refused", "unsent")


@dataclass
class Dispatcher:
    contracts: Contracts
    jobs: LiveJobs
    scheduler: Scheduler
    in_flight: InFlightTxs
    budget: LossBudget
    collector: Collector

    def __post_init__(self) -> None:
        self._registry = self.contracts.automation_registry
        self.outcomes = Counter({(action, end): 0 for action in Action for end in _OUTCOMES})
        self.earned = 0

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
        # The best paid go first, and so share a transaction's overhead with one another.
        for batch in self._batches(sorted(runs, key=pricing.margin, reverse=True), pricing):
            if pricing.pays(batch):
                self._send(batch, pricing, now)
            else:
                for each in batch:
                    self.scheduler.defer(each, _UNPROFITABLE, AFTER_LOW_REWARD, now)

        unpaid = sorted((e for e in possible if e.action is not Action.RUN), key=pricing.margin)
        for batch in self._batches(unpaid[::-1], pricing):
            while batch and not self.budget.reserve(-pricing.profit(batch), now):
                self.scheduler.defer(batch.pop(), _OVER_LIMIT, AFTER_FAILURE, now)
            if batch:
                self._send(batch, pricing, now)

    async def _simulate(
        self, candidates: list[CandidateCall], block: NextBlock, ceiling: int, now: int
    ) -> list[CandidateCall]:
        batches = list(pack(candidates, ceiling))
        previews = await all_of(
            lines.preview(
                block,
                self._registry,
                [each.call for each in batch],
                lines.simulation_gas(sum(each.most_gas for each in batch)),
            )
            for batch in batches
        )
        possible = []
        for batch, results in zip(batches, previews, strict=True):
            for each, result in zip(batch, results, strict=True):
                # Not left to the simulation, in which Hardhat's base fee is zero.
                if each.action is Action.RUN and each.reward_at(block.base_fee) > each.job.budget:
                    self.scheduler.defer(each, lines.BUDGET_TOO_LOW, AFTER_LOW_REWARD, now)
                elif result.obstacle is None:
                    possible.append(replace(each, gas=result.gas_used))
                elif result.obstacle == lines.ALREADY_RAN and block.counts_parent_blocks:
                    self.scheduler.wait_for_block(each)
                else:
                    self.scheduler.defer(each, result.obstacle, AFTER_FAILURE, now)
        return possible

    def _is_affordable(self, call: CandidateCall, pricing: Pricing, now: int) -> bool:
        """Defer a call that the wallet cannot cover: it would hold up all those behind it."""
        if gas_for([call]) > pricing.affordable_gas(call.size):
            reason = f"{self.in_flight.address} has too little of the native currency for its gas"
            self.scheduler.defer(call, reason, AFTER_LOW_REWARD, now)
            return False
        return True

    def _should_run(self, call: CandidateCall, pricing: Pricing, now: int) -> bool:
        if pricing.margin(call) < 0:
            self.scheduler.defer(call, _UNPROFITABLE, AFTER_LOW_REWARD, now)
            return False
        job = call.job
        proven = job.last_keeper == self.in_flight.address and not self.budget.is_owed_by(job.id)
        if self.budget.at_loss_limit(now) and not (proven or pricing.cannot_lose(call)):
            self.scheduler.defer(call, _AT_LOSS_LIMIT, AFTER_FAILURE, now)
            return False
        return True

    def _batches(
        self, candidates: list[CandidateCall], pricing: Pricing
    ) -> list[list[CandidateCall]]:
        """Pack the calls. A job in debt goes alone and last, where it can harm no other."""
        clean = [e for e in candidates if not self.budget.is_owed_by(e.job.id)]
        alone = [[e] for e in candidates if self.budget.is_owed_by(e.job.id)]
        affordable = pricing.affordable_gas(sum(each.size for each in clean))
        return [*pack(clean, min(pricing.prices.gas_ceiling, affordable)), *alone]

    def _send(self, batch: list[CandidateCall], pricing: Pricing, now: int) -> None:
        def settle(outcome: TxReceipt | ChainError, now: int) -> None:
            if isinstance(outcome, TxReceipt):
                self._settle(batch, outcome, pricing, now)
                return
            if batch[0].action is not Action.RUN:
                self.budget.spend_unpaid(min(0, pricing.profit(batch)), now)
            if len(batch) > 1 and not isinstance(outcome, ChainUnreachable):
                # Each was possible by itself, so one of them spoils it for the others.
                self.budget.note_loss([each.job.id for each in batch], 0, now)
            reason = f"it could not be sent ({str(outcome).rstrip('.')})"
            for each in batch:
                self.scheduler.defer(each, reason, AFTER_FAILURE, now)
                self.outcomes[each.action, "unsent"] += 1

        call = lines.batch_call(self._registry, [each.call for each in batch])
        self.in_flight.send(call, gas_for(batch), settle)

    def _settle(
        self, batch: list[CandidateCall], receipt: TxReceipt, pricing: Pricing, now: int
    ) -> None:
        events = list(filter(None, map(self.contracts.decode, receipt.logs)))
        ours = [event for event in events if event.address == self._registry.address]
        skipped = {event.args["index"] for event in ours if event.name == "LineSkipped"}
        earned = sum(e.args["reward"] for e in ours if e.name in ("Ran", "EvictionRewarded"))
        missed = [e for i, e in enumerate(batch) if i in skipped or not receipt.success]
        cost = pricing.prices.of_mined(receipt.gas_used, sum(each.size for each in batch))
        loss = cost - pricing.worth(earned)
        if earned:
            self.earned += earned
            self.collector.note_earnings()

        if batch[0].action is not Action.RUN:
            self.budget.spend_unpaid(max(0, loss) - max(0, -pricing.profit(batch)), now)
        # A lost race costs less than the runs would have. Anything more is some job's doing.
        expected = pricing.prices.overhead + pricing.cost_of(batch)
        overran = cost > expected * 5 // 4
        suspects = [each for each in missed if overran or not self._was_overtaken(each)]
        if not suspects and overran and loss > 0:
            suspects = batch
        if suspects:
            lost = max(loss, cost - expected + pricing.cost_of(missed), 0)
            self.budget.note_loss([each.job.id for each in suspects], lost, now, raced=not overran)
            fields = {"coin": format_amount(lost, 18), "tx_hash": receipt.tx_hash}
            log.warning("Lost %(coin)s of the native currency in %(tx_hash)s.", fields)
        elif len(batch) == 1 and not missed:
            self.budget.note_gain(batch[0].job.id, max(0, -loss))

        for each in batch:
            self.scheduler.release(each.job.id)
            why_missed = "refused" if each in suspects else "overtaken"
            self._report(each, why_missed if each in missed else "done", receipt.tx_hash)

    def _report(self, call: CandidateCall, outcome: str, tx_hash: str) -> None:
        self.outcomes[call.action, outcome] += 1
        messages = {
            "done": f"{_DONE[call.action]} automation %(automation_id)d in %(tx_hash)s.",
            "overtaken": "Automation %(automation_id)d was dealt with by somebody else first.",
            "refused": "Automation %(automation_id)d passed simulation and reverted on chain.",
        }
        fields = {"automation_id": call.job.id, "tx_hash": tx_hash, "outcome": outcome}
        log.info(messages[outcome], fields)

    def _was_overtaken(self, call: CandidateCall) -> bool:
        return self.jobs.automations.get(call.job.id) != call.job
