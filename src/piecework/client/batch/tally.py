"""Noting how each line ends, and telling the caller."""

from collections.abc import Callable
from typing import Any

from piecework.client.batch.reports import BatchPlan, BatchSummary, Problem
from piecework.client.batch.sheet import Line, Sheet
from piecework.client.batch.state import State
from piecework.client.results import Result


class Tally:
    def __init__(
        self, plan: BatchPlan, state: State, sheet: Sheet, report: Callable[[BatchSummary], None]
    ) -> None:
        self._state = state
        self._sheet = sheet
        self._report = report
        self._lines = plan.lines
        self._completed = plan.completed
        self._failed = plan.failed + plan.skipped
        self.cost = 0
        self.under_way = 0

    def complete(self, line: Line, answer: Any, result: Result) -> None:
        self._state.complete(line.key, answer, result.miscount)
        self._sheet.move(line, "completed")
        self._count(completed=1, cost=result.cost)

    def fail(self, line: Line, problem: Problem, cost: int) -> None:
        """Its job cost money, so later runs leave the line alone unless they are told to retry."""
        self._state.fail(line.key, problem)
        self._sheet.move(line, "failed")
        self._count(failed=1, cost=cost)

    def skip(self, line: Line, problem: Problem) -> None:
        self._sheet.skip(line, problem)
        self._count(failed=1)

    def _count(self, *, completed: int = 0, failed: int = 0, cost: int = 0) -> None:
        self._completed += completed
        self._failed += failed
        self.cost += cost
        ended = (self._completed, self._failed)
        self._report(BatchSummary(self._lines, *ended, self._lines - sum(ended), self.cost, []))
