"""Holds back transactions that could take the keeper's losses past their limit."""

from dataclasses import dataclass, field

from piecework.keeper.candidates import CandidateCall, gas_for
from piecework.keeper.loss_budget import LossBudget
from piecework.keeper.profitability import Pricing
from piecework.keeper.scheduler import Scheduler
from piecework.keeper.timers import AFTER_FAILURE

_AT_LOSS_LIMIT = "it could take the losses past its part of their limit (--loss-limit)"


@dataclass
class LossGuard:
    keeper: str
    budget: LossBudget
    scheduler: Scheduler
    at_stake: int = 0
    """What the transactions in flight could add to the losses."""
    _waiting: list[int] = field(default_factory=list)

    def allows(self, call: CandidateCall, pricing: Pricing, now: int) -> bool:
        """Defer a call that would not fit even alone, with nothing in flight."""
        if self._fits([call], pricing, now, 0):
            return True
        self.scheduler.defer(call, _AT_LOSS_LIMIT, AFTER_FAILURE, now)
        return False

    def trimmed(
        self, batch: list[CandidateCall], pricing: Pricing, now: int
    ) -> list[CandidateCall]:
        """Return the part of a batch that fits now. The rest is held until `release_waiting`."""
        kept = list(batch)
        while not self._fits(kept, pricing, now, self.at_stake):
            self._waiting.append(kept.pop().job.id)
        return kept

    def release_waiting(self) -> None:
        while self._waiting:
            self.scheduler.release(self._waiting.pop())

    def stake_of(self, batch: list[CandidateCall], pricing: Pricing) -> int:
        """Return what a batch would count for if it burned all its gas and earned nothing."""
        if pricing.at_cost or all(map(pricing.cannot_lose, batch)):
            return 0
        size = sum(each.size for each in batch)
        return self.budget.stake_of(pricing.prices.of_mined(gas_for(batch), size))

    def _fits(self, batch: list[CandidateCall], pricing: Pricing, now: int, taken: int) -> bool:
        stake = self.stake_of(batch, pricing)
        return not stake or all(
            taken + stake
            <= self.budget.room_for(each.job.id, now, ran_last=each.last_keeper == self.keeper)
            for each in batch
            if not pricing.cannot_lose(each)
        )
