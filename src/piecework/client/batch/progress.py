"""Records each line's outcome, and reports progress."""

from collections.abc import Callable

from piecework.client.batch.input_index import IndexedLine, InputIndex
from piecework.client.batch.reports import BatchPlan, BatchSummary, LineProblem
from piecework.client.batch.state import BatchState
from piecework.client.results import Result
from piecework.protocol.openai import WrongShape, build_response


class BatchProgress:
    def __init__(
        self,
        plan: BatchPlan,
        state: BatchState,
        index: InputIndex,
        report: Callable[[BatchSummary], None],
    ) -> None:
        self._state = state
        self._index = index
        self._report = report
        self._lines = plan.lines
        self._completed = plan.completed
        self._failed = plan.failed + plan.skipped
        self.cost = 0
        self.under_way = 0

    def complete(self, line: IndexedLine, result: Result) -> None:
        call = self._index.request(line).call
        try:
            response = build_response(call, result.body, result.job_id, result.job.posted_at)
        except WrongShape as error:
            self.fail(line, LineProblem("invalid_result", str(error)), result.cost)
            return
        self._state.complete(line.key, response, result.miscount)
        self._index.move(line, "completed")
        self._count(completed=1, cost=result.cost)

    def fail(self, line: IndexedLine, problem: LineProblem, cost: int) -> None:
        """Record a failure that cost money. Later runs skip the line unless told to retry."""
        self._state.fail(line.key, problem)
        self._index.move(line, "failed")
        self._count(failed=1, cost=cost)

    def skip(self, line: IndexedLine, problem: LineProblem) -> None:
        self._index.skip(line, problem)
        self._count(failed=1)

    def _count(self, *, completed: int = 0, failed: int = 0, cost: int = 0) -> None:
        self._completed += completed
        self._failed += failed
        self.cost += cost
        ended = (self._completed, self._failed)
        self._report(BatchSummary(self._lines, *ended, self._lines - sum(ended), self.cost, []))
