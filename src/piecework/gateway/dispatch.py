"""Finds the call that a request belongs to, and has it paid over a channel or with a job."""

import logging
import secrets
import time
from dataclasses import replace

from piecework.client.errors import CallFailed, ProviderUnreachable
from piecework.client.payment import PaymentMethod
from piecework.gateway.calls import Calls
from piecework.gateway.channel_calls import ChannelCalls
from piecework.gateway.channel_records import ChannelCallRecord
from piecework.gateway.records import RETRY_WINDOW_SECS, BaseCallRecord, CallRecord
from piecework.gateway.replies import EVENTS, HttpReply, billing_fields
from piecework.gateway.retries import Attempt, call_abandoned, call_retried, grace_after
from piecework.gateway.spending_limit import RollingLimit
from piecework.protocol.openai import BadRequest, OpenAiRequest, build_response, replay_as_stream
from piecework.protocol.payloads import compact_json

log = logging.getLogger("piecework.gateway")


class RequestDispatcher:
    """A call that may have been charged keeps its way of payment, whatever the setting is now."""

    def __init__(
        self,
        payment: PaymentMethod,
        limit: RollingLimit,
        jobs: Calls,
        channels: ChannelCalls,
    ) -> None:
        self._payment = payment
        self._job_records = limit.records
        self._channel_records = limit.channel_records
        self._jobs = jobs
        self._channels = channels

    async def answer(self, call: OpenAiRequest, attempt: Attempt, reply: HttpReply) -> None:
        record = await self._record_for(call, attempt)
        try:
            await self._answer(call, attempt, record, reply)
        except ProviderUnreachable:
            if record.ordered:
                raise
            # Nothing was sent. Another provider may be reached, or else take a job.
            record = await self._record_for(call, replace(attempt, call_id=record.id))
            await self._answer(call, attempt, record, reply)
        except CallFailed as failure:
            is_free = self._payment == "auto" and not (record.ordered or reply.has_started)
            if not (is_free and await self._channels.job_may_follow(failure, call)):
                raise
            record = await self._record_for(call, replace(attempt, call_id=record.id), "job")
            await self._answer(call, attempt, record, reply)

    async def _answer(
        self, call: OpenAiRequest, attempt: Attempt, record: BaseCallRecord, reply: HttpReply
    ) -> None:
        if isinstance(record, ChannelCallRecord):
            await self._channels.answer(call, attempt, record, reply)
            return
        assert isinstance(record, CallRecord)
        # A job's stream sends nothing before its result, so that an error still has its status.
        result = await self._jobs.result(call, attempt, record)
        if result.miscount:
            log.warning("%s", result.miscount)
        job = result.job
        assert job is not None
        reply.call_id = job.job_id
        cost = result.cost + self._channels.take_failed_fees()
        fields = billing_fields(
            job.provider_id, cost, job.completion_tok, job.job_id, result.miscount
        )
        finished = (call, result.body, job.job_id, job.posted_at)
        if call.stream:
            await reply.send(replay_as_stream(*finished, fields), EVENTS)
        else:
            await reply.send(compact_json(build_response(*finished) | fields))

    async def _record_for(
        self, call: OpenAiRequest, attempt: Attempt, payment: PaymentMethod | None = None
    ) -> BaseCallRecord:
        """Return the record of the attempt's call. Use it before the next await."""
        known = self._known(attempt)
        payment = payment or self._payment
        over_channel = payment == "channel"
        if payment == "auto" and not (known and self._has_begun(known)):
            over_channel = await self._channels.offered(call)
            # Another attempt may have begun the call meanwhile.
            known = self._known(attempt)
        if known and self._has_begun(known):
            if not attempt.retries and attempt.call_id is None:
                self._expect_retry_of(known)
            return known
        call_id = known.id if known else attempt.call_id or secrets.token_hex(16)
        kind = ChannelCallRecord if over_channel else CallRecord
        return kind(id=call_id, fingerprint=attempt.fingerprint)

    def _expect_retry_of(self, taken: BaseCallRecord) -> None:
        """Set a new call aside for the caller who left, so that two never share a response."""
        spare = ChannelCallRecord(id=secrets.token_hex(16), fingerprint=taken.fingerprint)
        spare.retries, spare.due_back = taken.retries, time.time() + grace_after(taken.retries)
        self._channel_records.save(spare)

    def _has_begun(self, record: BaseCallRecord) -> bool:
        calls = self._jobs if isinstance(record, CallRecord) else self._channels
        return record.ordered or record.id in calls.in_flight

    def _known(self, attempt: Attempt) -> BaseCallRecord | None:
        if attempt.call_id is not None:
            return self._named(attempt.call_id, attempt.fingerprint)
        now, fingerprint = time.time(), attempt.fingerprint
        if not attempt.retries:
            return self._abandoned(fingerprint, now)
        active = [
            each for calls in (self._jobs, self._channels) for each in calls.in_flight.values()
        ]
        records = [
            *self._job_records.alike(fingerprint, now - RETRY_WINDOW_SECS),
            *self._channel_records.alike(fingerprint),
            *(each.record for each in active if each.record.fingerprint == fingerprint),
        ]
        alike = {record.id: record for record in sorted(records, key=self._precedence)}
        attended = {each.record.id for each in active if each.callers}
        return call_retried(attempt, alike.values(), attended, now)

    def _abandoned(self, fingerprint: str, now: float) -> BaseCallRecord | None:
        jobs, channels = self._jobs.in_flight, self._channels.in_flight
        unanswered = [
            *self._job_records.unanswered.alike(fingerprint, now),
            *self._channel_records.unanswered.alike(fingerprint, now),
        ]
        attended = {
            record.id
            for record in unanswered
            if (active := channels.get(record.id) or jobs.get(record.id)) and active.callers
        }
        return call_abandoned(unanswered, attended, now)

    def _named(self, call_id: str, fingerprint: str) -> BaseCallRecord | None:
        active = self._channels.in_flight.get(call_id)
        over_channel = active.record if active else self._channel_records.get(call_id)
        records = [each for each in (self._job_records.get(call_id), over_channel) if each]
        if any(record.fingerprint != fingerprint for record in records):
            message = "This Idempotency-Key was used for another request. Give each its own."
            raise BadRequest(None, message, "idempotency_key_reused")
        return max(records, key=self._precedence, default=None)

    def _precedence(self, record: BaseCallRecord) -> tuple[bool, float]:
        """Rank the records of one call, which has two if its attempts tried both ways to pay."""
        return self._has_begun(record), record.seen_at
