"""The calls in hand: each attempt is matched to its errand, and no errand is left unwatched."""

import asyncio
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from piecework.client.results import Result
from piecework.gateway.errand import Errand, Purse
from piecework.gateway.problems import Stopping, problem_of
from piecework.gateway.records import Record
from piecework.gateway.retries import (
    DOUBLINGS,
    RETRY_WINDOW_SECS,
    Attempt,
    call_retried,
    grace_after,
)
from piecework.protocol.errors import PieceworkError
from piecework.protocol.openai import BadRequest, OpenAiRequest

LAST_CANCEL_SECS = 10


class Calls:
    def __init__(self, purse: Purse) -> None:
        self._purse = purse
        self._records = purse.records
        self._errands: dict[str, Errand] = {}
        self._minders: dict[str, asyncio.Task[None]] = {}
        self._stopping: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        for record in self._records.under_way():
            errand = self._errands[record.id] = Errand(purse, record)
            errand.update(seen_at=time.time())
            self._mind(errand, grace_after(DOUBLINGS))

    async def result(self, call: OpenAiRequest, attempt: Attempt) -> Result:
        """Cancel it when the caller hangs up."""
        if self._stopping.done():
            raise Stopping
        with self._attending(self._record_for(attempt), attempt) as errand:
            errand.update(retries=attempt.retries, seen_at=time.time(), answered=False, due_back=0)
            running = asyncio.create_task(errand.result(call))
            try:
                await asyncio.wait([running, self._stopping], return_when=asyncio.FIRST_COMPLETED)
                if not running.done():
                    raise Stopping
                now, error = time.time(), running.exception()
                invited = isinstance(error, PieceworkError) and problem_of(error).retry
                due_back = now + grace_after(attempt.retries) if invited else 0
                errand.update(seen_at=now, answered=True, due_back=due_back)
                return running.result()
            finally:
                running.cancel()

    def stop(self) -> None:
        """Send away the callers who are waiting, and those who come."""
        if not self._stopping.done():
            self._stopping.set_result(None)

    async def close(self) -> None:
        """Cancel the unclaimed orders, since the gateway may never come back for them."""
        minders, errands = list(self._minders.values()), list(self._errands.values())
        for minder in minders:
            minder.cancel()
        await asyncio.gather(*minders, return_exceptions=True)
        with suppress(TimeoutError):
            async with asyncio.timeout(LAST_CANCEL_SECS):
                await asyncio.gather(*(e.withdraw() for e in errands), return_exceptions=True)
        await asyncio.gather(*(errand.abort() for errand in errands))

    def _record_for(self, attempt: Attempt) -> Record:
        known = None
        if attempt.call_id is not None:
            known = self._records.get(attempt.call_id)
            if known is not None and known.fingerprint != attempt.fingerprint:
                problem = "This Idempotency-Key was used for another request. Give each its own."
                raise BadRequest(None, problem, "idempotency_key_reused")
        elif attempt.retries:
            recent = self._records.alike(attempt.fingerprint, time.time() - RETRY_WINDOW_SECS)
            in_hand = [errand.record for errand in self._errands.values()]
            alike = [r for r in (*recent, *in_hand) if r.fingerprint == attempt.fingerprint]
            attended = {call_id for call_id, errand in self._errands.items() if errand.callers}
            known = call_retried(attempt, alike, attended, time.time())
        call_id = attempt.call_id or uuid.uuid4().hex
        return known or Record(id=call_id, fingerprint=attempt.fingerprint)

    @contextmanager
    def _attending(self, record: Record, attempt: Attempt) -> Iterator[Errand]:
        errand = self._errands.setdefault(record.id, Errand(self._purse, record))
        if minder := self._minders.pop(record.id, None):
            minder.cancel()
        errand.callers += 1
        try:
            yield errand
        finally:
            errand.callers -= 1
            if not errand.callers:
                self._mind(errand, 0 if errand.record.answered else grace_after(attempt.retries))

    def _mind(self, errand: Errand, grace: float) -> None:
        call_id = errand.record.id

        async def mind() -> None:
            await asyncio.sleep(grace)
            await errand.see_out()
            del self._errands[call_id], self._minders[call_id]
            if not errand.record.answered:
                errand.update(seen_at=time.time())

        self._minders[call_id] = asyncio.create_task(mind())
