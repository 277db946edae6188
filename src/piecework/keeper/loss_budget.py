"""Enforces the daily limits on unpaid work and on losses. Every change is saved."""

from piecework.keeper.spending import DailyTotal
from piecework.keeper.state import KeeperFolder

# A job with a good record can turn hostile, but a few strangers must not shut out all such jobs.
_LIMITS_IF_PROVEN = 10


class LossBudget:
    def __init__(self, folder: KeeperFolder, unpaid_limit: int, loss_limit: int) -> None:
        self._save = folder.save
        self._spending = folder.spending
        self._unpaid_limit = unpaid_limit
        self._loss_limit = loss_limit

    def reserve(self, wei: int, now: int) -> bool:
        """Count unpaid work before it is sent. Return False if that would pass the limit."""
        if wei <= 0:
            return True
        if self._spending.chores.at(now) + wei > self._unpaid_limit:
            return False
        self.spend_unpaid(wei, now)
        return True

    @property
    def most_for_a_run(self) -> int:
        """The wei that one run at cost may take, so that a spike in fees leaves some for later."""
        return self._unpaid_limit // 4

    def has_had_its_share(self, job_id: int, wei: int, now: int) -> bool:
        """Return whether a job would have spent more at cost than it leaves for the others."""
        own = self._spending.runs_at_cost.get(job_id, DailyTotal()).at(now)
        return own > 0 and own + wei > self._unpaid_limit - self._spending.chores.at(now) - wei

    def note_runs_at_cost(self, costs: dict[int, int], now: int) -> None:
        for job_id, wei in costs.items():
            self._spending.runs_at_cost.setdefault(job_id, DailyTotal()).add(wei, now)
        self._save()

    def spend_unpaid(self, wei: int, now: int) -> None:
        """Count unpaid work. A negative amount returns what was reserved and not used."""
        if wei:
            self._spending.chores.add(wei, now)
            self._save()

    def at_loss_limit(self, now: int, *, proven: bool) -> bool:
        """`proven` asks for a job that has no debt, and that this keeper ran last."""
        return self._spending.is_past(self._loss_limit, now, _LIMITS_IF_PROVEN if proven else 1)

    def used(self, now: int) -> dict[str, int]:
        return {"unpaid": self._spending.chores.at(now), "loss": self._spending.losses.at(now)}

    def is_owed_by(self, job_id: int) -> bool:
        return job_id in self._spending.debts

    def backoff_until(self, job_id: int) -> int:
        debt = self._spending.debts.get(job_id)
        return 0 if debt is None else debt.rests_until

    def note_loss(self, job_ids: list[int], wei: int, now: int, *, raced: bool = False) -> None:
        self._spending.note_loss(job_ids, wei, now, self._loss_limit, raced=raced)
        self._save()

    def note_gain(self, job_id: int, wei: int) -> None:
        if self.is_owed_by(job_id):
            self._spending.note_gain(job_id, wei)
            self._save()

    def forgive(self, now: int) -> None:
        if self._spending.forgive(now):
            self._save()

    def forget(self, job_id: int) -> None:
        records = (self._spending.debts, self._spending.runs_at_cost)
        if [each for each in records if each.pop(job_id, None) is not None]:
            self._save()
