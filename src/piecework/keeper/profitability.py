"""Decides whether a run pays: its reward against its gas, at current prices. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from piecework.chain.tx.costs import Prices, in_wei
from piecework.keeper.candidates import CandidateCall

# A wallet that cannot cover this much can run nothing but the smallest of jobs.
LEAST_USEFUL_GAS = 1_000_000
# With no price for the native currency, any reward is worth any gas.
_PRICELESS = 1 << 128


@dataclass(frozen=True, slots=True)
class Pricing:
    prices: Prices
    coin_price: int | None
    balance: int
    """The keeper's balance, in wei."""
    at_cost: bool = False
    """Whether rewards play no part in what is sent, as for a team's own keeper."""

    def affordable_gas(self, size: int = 0) -> int:
        """Return the gas that the wallet covers, with the sender's margin, at twice the price.

        A tip at its cap goes with a higher fee cap than that.
        A rollup wants its charge for `size` bytes of data covered as well.
        """
        left = self.balance - 2 * self.prices.of_data(size)
        return max(0, left) // max(1, 3 * self.prices.per_gas, self.prices.fees.max_fee)

    def worth(self, reward: int) -> int:
        if self.coin_price is None:
            return _PRICELESS if reward else 0
        return in_wei(reward, self.coin_price)

    def credit(self, reward: int) -> int:
        """Return the wei that a reward takes off a call's cost."""
        return 0 if self.at_cost else self.worth(reward)

    def margin(self, candidate: CandidateCall) -> int:
        """Return what a call gains, in wei, in a transaction that is sent anyway."""
        return self._worth_of(candidate) - self.prices.of_line(candidate.gas, candidate.size)

    def profit(self, batch: Iterable[CandidateCall]) -> int:
        return sum(map(self.margin, batch)) - self.prices.overhead

    def pays(self, batch: Iterable[CandidateCall]) -> bool:
        return self.profit(batch) >= 0

    def cost_of(self, batch: Iterable[CandidateCall]) -> int:
        return sum(self.prices.of_line(each.gas, each.size) for each in batch)

    def cannot_lose(self, candidate: CandidateCall) -> bool:
        """Return whether a run pays for all the gas it may use, and cannot burn it and revert."""
        job = candidate.definition
        if job is None or job.retry or job.reads or job.resolver:
            return False
        return self._worth_of(candidate) >= self.prices.of_line(candidate.most_gas, candidate.size)

    def _worth_of(self, candidate: CandidateCall) -> int:
        return self.credit(candidate.reward_at(self.prices.base_fee))
