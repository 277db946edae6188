"""Records each line's outcome, and reports progress."""

from collections.abc import Callable, Container

from piecework.client.batch.input_index import IndexedLine, InputIndex, LineGroup
from piecework.client.batch.reports import (
    EXPIRED,
    FAILOVER_TOO_DEAR,
    NO_PROVIDER,
    BatchPlan,
    BatchSummary,
    LineProblem,
)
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
        self.unanswered: list[IndexedLine] = []
        """The lines that ended for their provider's fault, which another provider could take."""
        self._failed_costs: dict[bytes, int] = {}

    def complete_job(self, line: IndexedLine, job: Job, result: Result) -> None:
        paid = LinePayment(job.job_id, result.cost)
        self._complete(line, paid, result.body, job.posted_at, result.miscount, is_job=True)

    def complete_call(self, line: IndexedLine, call: PendingCall, result: CallResult) -> None:
        paid = LinePayment(call.request_id, result.cost)
        self._complete(line, paid, result.body, call.saved_at, None, is_job=False)

    def fail(
        self, line: IndexedLine, paid: LinePayment, problem: LineProblem, *, may_move: bool = False
    ) -> None:
        """Record a job or call that failed. Later runs skip the line unless told to retry."""
        in_all = self._with_failed_cost(line, paid)
        self._state.fail(line.key, in_all, problem)
        self._index.move(line, "failed")
        if may_move:
            self.unanswered.append(line)
            self._failed_costs[line.key] = in_all.cost
        self._count(failed=1, cost=paid.cost)

    def skip(self, line: IndexedLine, problem: LineProblem) -> None:
        self._index.skip(line, problem)
        if problem.code in (NO_PROVIDER.code, EXPIRED.code):
            self.unanswered.append(line)
        self._count(failed=1)

    def requeue(self, groups: Container[LineGroup]) -> list[IndexedLine]:
        """Have these groups' unanswered lines ordered again, and return them."""
        lines, self.unanswered = [x for x in self.unanswered if x.group in groups], []
        for line in lines:
            self._index.move(line._replace(orders=0), "to_order")
        self._failed -= len(lines)
        return lines

    def leave(self, lines: list[IndexedLine]) -> None:
        """End requeued lines after all, since another provider would cost too much."""
        for line in lines:
            if line.key in self._failed_costs:
                self._index.move(line, "failed")
            else:
                self._index.skip(line, FAILOVER_TOO_DEAR)
        self._failed += len(lines)

    def _with_failed_cost(self, line: IndexedLine, paid: LinePayment) -> LinePayment:
        earlier = self._failed_costs.pop(line.key, 0) or self._state.cost_so_far(line.key)
        return paid._replace(cost=paid.cost + earlier)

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
        self._state.complete(line.key, self._with_failed_cost(line, paid), response, miscount)
        self._index.move(line, "completed")
        self._count(completed=1, cost=paid.cost)

    def _count(self, *, completed: int = 0, failed: int = 0, cost: int = 0) -> None:
        self._completed += completed
        self._failed += failed
        self.cost += cost
        ended = (self._completed, self._failed)
        self._report(BatchSummary(self._lines, *ended, self._lines - sum(ended), self.cost, []))
