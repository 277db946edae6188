"""The record of a keeper's unpaid work, its losses and each job's debt. No I/O.

Amounts are wei, and times are the chain's.
"""

from collections.abc import Sequence

from pydantic import BaseModel

from piecework.keeper.timers import AFTER_FAILURE, AFTER_LOSS

_HOUR = 3_600
_HOURS_KEPT = 24
_DEBTS_LAST = 24 * _HOUR


class DailyTotal(BaseModel):
    """A sum over the last day, kept by the hour."""

    hours: dict[int, int] = {}

    def at(self, now: int) -> int:
        oldest = now // _HOUR - _HOURS_KEPT
        return sum(amount for hour, amount in self.hours.items() if hour >= oldest)

    def left(self, now: int, daily: int) -> int:
        """Return what is left of the sum, if `daily` is taken off it evenly over each day."""
        left = 0
        for hour in range(now // _HOUR - _HOURS_KEPT, now // _HOUR + 1):
            left = max(0, left - -(-daily // _HOURS_KEPT)) + self.hours.get(hour, 0)
        return left

    def add(self, amount: int, now: int) -> None:
        hour = now // _HOUR
        self.hours = {past: each for past, each in self.hours.items() if past >= hour - _HOURS_KEPT}
        self.hours[hour] = self.hours.get(hour, 0) + amount


class Debt(BaseModel):
    """What a job has cost the keeper beyond what it has paid."""

    amount: int = 0
    losses: int = 0
    races: int = 0
    rests_until: int = 0


class Spending(BaseModel):
    chores: DailyTotal = DailyTotal()  # Unpaid work. These names are keys in state.json.
    losses: DailyTotal = DailyTotal()
    debts: dict[int, Debt] = {}
    runs_at_cost: dict[int, DailyTotal] = {}  # Each job's part of `chores`.

    def note_loss(
        self, job_ids: Sequence[int], amount: int, now: int, limit: int, *, raced: bool = False
    ) -> None:
        """Share a transaction's loss among the jobs that may have caused it.

        A job in debt is sent alone, so its next loss is known to be its own. It counts for a
        quarter of the limit at most, so that one job cannot grief all the others by using it up.

        `raced` is a revert that cost no more than the run would have. Anyone can cause one by
        moving a price first, but so can a job that fools simulation. So it is held against the
        job only once the job owes that quarter.
        """
        each, most = amount // len(job_ids), limit // 4
        counted = 0
        for job_id in job_ids:
            debt = self.debts.setdefault(job_id, Debt())
            counted += max(0, min(each, most - debt.amount))
            debt.amount += each
            if raced and debt.amount <= most:
                debt.races += 1
            else:
                debt.losses += 1
            delay = max(int(AFTER_FAILURE.delay(debt.races)), int(AFTER_LOSS.delay(debt.losses)))
            severe = len(job_ids) == 1 and amount > most
            debt.rests_until = now + (int(AFTER_LOSS.longest) if severe else delay)
        self.losses.add(min(counted, most), now)

    def is_past(self, limit: int, now: int, times: int = 1) -> bool:
        """Return whether losses are over `times` the limit. They wear off at one limit a day."""
        return not limit or self.losses.left(now, limit) > times * limit

    def forgive(self, now: int) -> bool:
        """Drop old debts: a job that pays its way only in a batch could never repay one alone."""
        old = [key for key, debt in self.debts.items() if now > debt.rests_until + _DEBTS_LAST]
        for job_id in old:
            del self.debts[job_id]
        return bool(old)

    def note_gain(self, job_id: int, amount: int) -> None:
        """Reduce a debt. Only full repayment clears it, or small gains could excuse big losses."""
        if (debt := self.debts.get(job_id)) is not None:
            debt.amount -= amount
            if debt.amount <= 0:
                del self.debts[job_id]
