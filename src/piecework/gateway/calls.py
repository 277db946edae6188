"""Keeps a job's call in flight between its attempts, and cleans up once its callers have left."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from piecework.client.results import Result
from piecework.gateway.errors import Stopping, to_gateway_error
from piecework.gateway.records import CallRecord, CallRecords
from piecework.gateway.retries import DOUBLINGS, Attempt, grace_after
from piecework.protocol.errors import PieceworkError
from piecework.protocol.openai import OpenAiRequest
from piecework.runtime.tasks import cancel_all

LAST_CANCEL_SECS = 10


class InFlightCall(ABC):
    """One call over all its attempts. A subclass places its order."""

    def __init__(self, records: CallRecords, record: CallRecord) -> None:
        self._records = records
        self.record = record
        self.callers = 0

    def update(self, **changes: object) -> None:
        """Change the record, on disk first, so that a restart knows whatever was acted on."""
        record = self.record.model_copy(update=changes)
        self._records.save(record)
        self.record = record

    @abstractmethod
    async def result(self, call: OpenAiRequest) -> Result:
        """Return the result, paid for once. This is safe to cancel at any point."""

    @abstractmethod
    async def finish(self) -> None:
        """Cancel the work if possible, and record its cost. No caller is left."""

    @abstractmethod
    async def cancel(self) -> object:
        """Try once to cancel the work, at shutdown."""

    @abstractmethod
    async def abort(self) -> None:
        """Stop any background task."""


class Calls:
    def __init__(
        self, records: CallRecords, new_call: Callable[[CallRecord], InFlightCall]
    ) -> None:
        self._records = records
        self._new_call = new_call
        self._in_flight: dict[str, InFlightCall] = {}
        self._cleanups: dict[str, asyncio.Task[None]] = {}
        self._stopping: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        for record in self._records.under_way():
            pending = self._in_flight[record.id] = new_call(record)
            pending.update(seen_at=time.time())
            self._schedule_cleanup(pending, grace_after(DOUBLINGS))

    @property
    def in_flight(self) -> Mapping[str, InFlightCall]:
        return self._in_flight

    async def result(self, call: OpenAiRequest, attempt: Attempt, record: CallRecord) -> Result:
        """Return the result of the call that `attempt` belongs to. Cancel it on a disconnect."""
        with self._attached(record, attempt) as pending:
            pending.update(retries=attempt.retries, seen_at=time.time(), answered=False, due_back=0)
            running = asyncio.create_task(pending.result(call))
            try:
                await asyncio.wait([running, self._stopping], return_when=asyncio.FIRST_COMPLETED)
                if not running.done():
                    raise Stopping
                now, error = time.time(), running.exception()
                told = to_gateway_error(error) if isinstance(error, PieceworkError) else None
                due_back = now + grace_after(attempt.retries) if told and told.retry else 0
                answered = told is None or told.code != "outcome_unknown"
                pending.update(seen_at=now, answered=answered, due_back=due_back)
                return running.result()
            finally:
                running.cancel()

    def stop(self) -> None:
        """Fail the callers who are waiting."""
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def close(self) -> None:
        """Cancel the unclaimed orders, since the gateway may never come back for them."""
        cleanups, calls = list(self._cleanups.values()), list(self._in_flight.values())
        await cancel_all(cleanups)
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CANCEL_SECS):
                await asyncio.gather(*(e.cancel() for e in calls), return_exceptions=True)
        await asyncio.gather(*(pending.abort() for pending in calls))

    @contextmanager
    def _attached(self, record: CallRecord, attempt: Attempt) -> Iterator[InFlightCall]:
        pending = self._in_flight.setdefault(record.id, self._new_call(record))
        if cleanup := self._cleanups.pop(record.id, None):
            cleanup.cancel()
        pending.callers += 1
        try:
            yield pending
        finally:
            pending.callers -= 1
            if not pending.callers:
                grace = 0 if pending.record.answered else grace_after(attempt.retries)
                self._schedule_cleanup(pending, grace)

    def _schedule_cleanup(self, pending: InFlightCall, grace: float) -> None:
        call_id = pending.record.id

        async def clean_up() -> None:
            await asyncio.sleep(grace)
            await pending.finish()
            del self._in_flight[call_id], self._cleanups[call_id]
            if not pending.record.answered:
                pending.update(seen_at=time.time())

        self._cleanups[call_id] = asyncio.create_task(clean_up())
