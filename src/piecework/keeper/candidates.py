"""What the keeper might send, and which of it goes into which transaction. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from piecework.automation.lines import LENGTH_BYTES, MAX_BYTES, MAX_LINES, most_gas
from piecework.automation.state import AutomationState
from piecework.automation.verdicts import Action
from piecework.chain.abi.calls import Call
from piecework.chain.tx.costs import Prices, in_wei
from piecework.conditions import Definition

# The transaction's base and the batch's own loop.
_BATCH_GAS = 200_000
_GAS_PER_BYTE = 40
# A wallet that cannot cover this much can run nothing but the smallest of jobs.
LEAST_USEFUL_GAS = 1_000_000
# With no price for the coin, any reward is worth any gas.
_PRICELESS = 1 << 128


@dataclass(frozen=True, slots=True)
class Candidate:
    action: Action
    job: AutomationState
    definition: Definition | None
    """None where it plays no part, as in an eviction."""
    call: Call
    gas: int = 0
    """What it used in a simulation."""

    @property
    def size(self) -> int:
        return LENGTH_BYTES + len(self.call.data)

    @property
    def most_gas(self) -> int:
        """What the job is able to use, whatever a simulation shows."""
        return most_gas(self.job, self.definition)

    def reward_at(self, base_fee: int) -> int:
        if self.action is Action.RUN and self.definition is not None:
            return self.definition.reward_at(base_fee)
        return 0 if self.action is Action.SWEEP else self.job.eviction_reward


@dataclass(frozen=True, slots=True)
class Market:
    prices: Prices
    coin_price: int | None
    balance: int
    """The keeper's native coin."""

    def affordable_gas(self, size: int = 0) -> int:
        """A wallet must cover a limit with the sender's margin on it, at twice today's price.

        A tip at its cap goes with a higher fee cap than that.
        A rollup wants its charge for `size` bytes of data covered as well.
        """
        left = self.balance - 2 * self.prices.of_data(size)
        return max(0, left) // max(1, 3 * self.prices.per_gas, self.prices.fees.max_fee)

    def worth(self, reward: int) -> int:
        if self.coin_price is None:
            return _PRICELESS if reward else 0
        return in_wei(reward, self.coin_price)

    def margin(self, errand: Candidate) -> int:
        """What a line gains in a transaction that is sent anyway."""
        return self._worth_of(errand) - self.prices.of_line(errand.gas, errand.size)

    def profit(self, batch: Iterable[Candidate]) -> int:
        return sum(map(self.margin, batch)) - self.prices.overhead

    def cannot_lose(self, errand: Candidate) -> bool:
        """Whether it pays for all the gas that it may use, and has no way to use it and refuse."""
        job = errand.definition
        if job is None or job.retry or job.reads or job.resolver:
            return False
        return self._worth_of(errand) >= self.prices.of_line(errand.most_gas, errand.size)

    def _worth_of(self, errand: Candidate) -> int:
        return self.worth(errand.reward_at(self.prices.base_fee))


def gas_for(batch: Sequence[Candidate]) -> int:
    """Enough for the others even if one job burns all that it may.

    A line starts only if all that it may use is left, so that takes room for the two largest.
    """
    largest = sorted((errand.most_gas for errand in batch), reverse=True)[:2]
    return _BATCH_GAS + sum(each.gas + _GAS_PER_BYTE * each.size for each in batch) + sum(largest)


def pack(errands: Iterable[Candidate], ceiling: int) -> Iterator[list[Candidate]]:
    """Batches within the registry's limits and within `ceiling` gas. One line alone always fits."""
    batch: list[Candidate] = []
    for errand in errands:
        longer = [*batch, errand]
        if batch and (
            len(longer) > MAX_LINES
            or sum(each.size for each in longer) > MAX_BYTES
            or gas_for(longer) > ceiling
        ):
            yield batch
            longer = [errand]
        batch = longer
    if batch:
        yield batch
