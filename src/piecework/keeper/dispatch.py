"""Simulates what looks possible, sends what is worth it, and learns from the receipts."""

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from piecework.automation import lines
from piecework.automation.verdicts import Action
from piecework.chain.errors import ChainError, ChainUnreachable
from piecework.chain.registries.contracts import Contracts
from piecework.chain.tx.journal import TxReceipt
from piecework.chain.tx.next_block import NextBlock
from piecework.keeper.book import Book
from piecework.keeper.candidates import Candidate, Market, gas_for, pack
from piecework.keeper.loss_budget import LossBudget, coin
from piecework.keeper.maintenance import Collector
from piecework.keeper.outbox import Outbox
from piecework.keeper.scheduler import Scheduler
from piecework.keeper.timers import AFTER_LOW_REWARD, AFTER_REFUSAL
from piecework.protocol.errors import PieceworkError
from piecework.runtime.tasks import all_of

log = logging.getLogger(__name__)

_TOO_DEAR = "its reward does not cover its gas"
_OVER_LIMIT = "that would pass the limit on unpaid work (--unpaid-limit)"
_WARY = "the limit on losses is reached (--loss-limit), and this job could add to them"
_DONE = {Action.RUN: "Ran", Action.STOP: "Stopped", Action.EVICT: "Evicted", Action.SWEEP: "Swept"}
_ENDS = ("done", "overtaken", "refused", "unsent")


class Dispatcher:
    def __init__(
        self,
        contracts: Contracts,
        book: Book,
        watch: Scheduler,
        outbox: Outbox,
        purse: LossBudget,
        collector: Collector,
    ) -> None:
        self._contracts = contracts
        self._registry = contracts.automation_registry
        self._book = book
        self._watch = watch
        self._outbox = outbox
        self._purse = purse
        self._collector = collector
        self.outcomes = Counter({(action, end): 0 for action in Action for end in _ENDS})
        self.earned = 0

    async def dispatch(
        self,
        errands: list[Candidate],
        block: NextBlock,
        survey: Callable[[], Awaitable[Market]],
        now: int,
    ) -> None:
        """Each errand is either sent, or given back to the watch."""
        try:
            market = await survey()
            possible = await self._simulate(errands, block, market.prices.gas_ceiling, now)
        except PieceworkError:
            for errand in errands:
                self._watch.release(errand.job.id)
            raise
        self._purse.forgive(now)
        possible = [errand for errand in possible if self._is_affordable(errand, market, now)]
        runs = [e for e in possible if e.action is Action.RUN and self._is_worth_it(e, market, now)]
        # The best paid go first, and so share a transaction's overhead with one another.
        for batch in self._batches(sorted(runs, key=market.margin, reverse=True), market):
            if market.profit(batch) >= 0:
                self._send(batch, market, now)
            else:
                for errand in batch:
                    self._watch.put_off(errand, _TOO_DEAR, AFTER_LOW_REWARD, now)

        chores = sorted((e for e in possible if e.action is not Action.RUN), key=market.margin)
        for batch in self._batches(chores[::-1], market):
            while batch and not self._purse.reserve(-market.profit(batch), now):
                self._watch.put_off(batch.pop(), _OVER_LIMIT, AFTER_REFUSAL, now)
            if batch:
                self._send(batch, market, now)

    async def _simulate(
        self, errands: list[Candidate], block: NextBlock, ceiling: int, now: int
    ) -> list[Candidate]:
        batches = list(pack(errands, ceiling))
        previews = await all_of(
            lines.preview(
                block,
                self._registry,
                [errand.call for errand in batch],
                lines.simulation_gas(sum(errand.most_gas for errand in batch)),
            )
            for batch in batches
        )
        possible = []
        for batch, answers in zip(batches, previews, strict=True):
            for errand, answer in zip(batch, answers, strict=True):
                # Not left to the simulation, in which Hardhat's base fee is zero.
                if (
                    errand.action is Action.RUN
                    and errand.reward_at(block.base_fee) > errand.job.budget
                ):
                    self._watch.put_off(errand, lines.BUDGET_TOO_LOW, AFTER_LOW_REWARD, now)
                elif answer.obstacle is None:
                    possible.append(replace(errand, gas=answer.gas_used))
                elif answer.obstacle == lines.ALREADY_RAN and block.counts_parent_blocks:
                    self._watch.wait_for_block(errand)
                else:
                    self._watch.put_off(errand, answer.obstacle, AFTER_REFUSAL, now)
        return possible

    def _is_affordable(self, errand: Candidate, market: Market, now: int) -> bool:
        """A transaction that the wallet cannot cover would hold up all those behind it."""
        if gas_for([errand]) > market.affordable_gas(errand.size):
            reason = f"{self._outbox.address} has too little of the native coin for its gas"
            self._watch.put_off(errand, reason, AFTER_LOW_REWARD, now)
            return False
        return True

    def _is_worth_it(self, errand: Candidate, market: Market, now: int) -> bool:
        if market.margin(errand) < 0:
            self._watch.put_off(errand, _TOO_DEAR, AFTER_LOW_REWARD, now)
            return False
        job = errand.job
        proven = job.last_keeper == self._outbox.address and not self._purse.is_owed_by(job.id)
        if self._purse.is_wary(now) and not (proven or market.cannot_lose(errand)):
            self._watch.put_off(errand, _WARY, AFTER_REFUSAL, now)
            return False
        return True

    def _batches(self, errands: list[Candidate], market: Market) -> list[list[Candidate]]:
        """A job that has cost us money goes alone and last, where it can harm no other."""
        clean = [e for e in errands if not self._purse.is_owed_by(e.job.id)]
        alone = [[e] for e in errands if self._purse.is_owed_by(e.job.id)]
        affordable = market.affordable_gas(sum(errand.size for errand in clean))
        return [*pack(clean, min(market.prices.gas_ceiling, affordable)), *alone]

    def _send(self, batch: list[Candidate], market: Market, now: int) -> None:
        def settle(outcome: TxReceipt | ChainError, now: int) -> None:
            if isinstance(outcome, TxReceipt):
                self._settle(batch, outcome, market, now)
                return
            if batch[0].action is not Action.RUN:
                self._purse.spend_on_chores(min(0, market.profit(batch)), now)
            if len(batch) > 1 and not isinstance(outcome, ChainUnreachable):
                # Each was possible by itself, so one of them spoils it for the others.
                self._purse.note_loss([errand.job.id for errand in batch], 0, now)
            reason = f"it could not be sent ({str(outcome).rstrip('.')})"
            for errand in batch:
                self._watch.put_off(errand, reason, AFTER_REFUSAL, now)
                self.outcomes[errand.action, "unsent"] += 1

        call = lines.batch_call(self._registry, [errand.call for errand in batch])
        self._outbox.send(call, gas_for(batch), settle)

    def _settle(self, batch: list[Candidate], receipt: TxReceipt, market: Market, now: int) -> None:
        events = list(filter(None, map(self._contracts.decode, receipt.logs)))
        ours = [event for event in events if event.address == self._registry.address]
        skipped = {event.args["index"] for event in ours if event.name == "LineSkipped"}
        earned = sum(e.args["reward"] for e in ours if e.name in ("Ran", "EvictionRewarded"))
        missed = [e for i, e in enumerate(batch) if i in skipped or not receipt.success]
        cost = market.prices.of_mined(receipt.gas_used, sum(errand.size for errand in batch))
        loss = cost - market.worth(earned)
        if earned:
            self.earned += earned
            self._collector.note_earnings()

        if batch[0].action is not Action.RUN:
            self._purse.spend_on_chores(max(0, loss) - max(0, -market.profit(batch)), now)
        # A lost race costs less than the runs would have. Anything more is some job's doing.
        foreseen = market.prices.overhead + sum(market.prices.of_line(e.gas, e.size) for e in batch)
        overran = cost > foreseen * 5 // 4
        suspects = [errand for errand in missed if overran or not self._was_overtaken(errand)]
        if not suspects and overran and loss > 0:
            suspects = batch
        if suspects:
            lost = max(loss, cost - foreseen + _cost_of(missed, market), 0)
            self._purse.note_loss(
                [errand.job.id for errand in suspects], lost, now, raced=not overran
            )
            fields = {"coin": coin(lost), "tx_hash": receipt.tx_hash}
            log.warning("Lost %(coin)s of the coin in %(tx_hash)s.", fields)
        elif len(batch) == 1 and not missed:
            self._purse.note_gain(batch[0].job.id, max(0, -loss))

        for errand in batch:
            self._watch.release(errand.job.id)
            why_missed = "refused" if errand in suspects else "overtaken"
            self._report(errand, why_missed if errand in missed else "done", receipt.tx_hash)

    def _report(self, errand: Candidate, end: str, tx_hash: str) -> None:
        self.outcomes[errand.action, end] += 1
        messages = {
            "done": f"{_DONE[errand.action]} automation %(automation_id)d in %(tx_hash)s.",
            "overtaken": "Automation %(automation_id)d was dealt with by somebody else first.",
            "refused": "Automation %(automation_id)d passed simulation and was refused on chain.",
        }
        fields = {"automation_id": errand.job.id, "tx_hash": tx_hash, "outcome": end}
        log.info(messages[end], fields)

    def _was_overtaken(self, errand: Candidate) -> bool:
        return self._book.automations.get(errand.job.id) != errand.job


def _cost_of(errands: Sequence[Candidate], market: Market) -> int:
    return sum(market.prices.of_line(errand.gas, errand.size) for errand in errands)
