"""Records each line's outcome, and reports progress."""

from collections.abc import Callable

from piecework.client.batch.input_index import IndexedLine, InputIndex
from piecework.client.batch.reports import BatchPlan, BatchSummary, LineProblem
from piecework.client.batch.state import BatchState, LinePayment, PendingCall
from piecework.client.results import CallResult, Result
from piecework.protocol.openai import WrongShape, build_response
from piecework.protocol.payloads import JsonObject
from piecework.protocol.wire.jobs import Job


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

    def complete_job(self, line: IndexedLine, job: Job, result: Result) -> None:
        paid = LinePayment(job.job_id, result.cost)
        self._complete(line, paid, result.body, job.posted_at, result.miscount, is_job=True)

    def complete_call(self, line: IndexedLine, call: PendingCall, result: CallResult) -> None:
        paid = LinePayment(call.request_id, result.cost)
        self._complete(line, paid, result.body, call.saved_at, None, is_job=False)

    def fail(self, line: IndexedLine, paid: LinePayment, problem: LineProblem) -> None:
        """Record a job or call that failed. Later runs skip the line unless told to retry."""
        self._state.fail(line.key, paid, problem)
        self._index.move(line, "failed")
        self._count(failed=1, cost=paid.cost)

    def skip(self, line: IndexedLine, problem: LineProblem) -> None:
        self._index.skip(line, problem)
        self._count(failed=1)

    def _complete(
        self,
        line: IndexedLine,
        paid: LinePayment,
        body: JsonObject,
        created: int,
        miscount: str | None,
        *,
        is_job: bool,
    ) -> None:
        request = self._index.request(line).call
        try:
            response = build_response(request, body, paid.id, created, is_job=is_job)
        except WrongShape as error:
            self.fail(line, paid, LineProblem("invalid_result", str(error)))
            return
        self._state.complete(line.key, paid, response, miscount)
        self._index.move(line, "completed")
        self._count(completed=1, cost=paid.cost)

    def _count(self, *, completed: int = 0, failed: int = 0, cost: int = 0) -> None:
        self._completed += completed
        self._failed += failed
        self.cost += cost
        ended = (self._completed, self._failed)
        self._report(BatchSummary(self._lines, *ended, self._lines - sum(ended), self.cost, []))
