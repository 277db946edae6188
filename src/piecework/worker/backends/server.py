"""Any OpenAI-compatible server as a backend, for chat or for embeddings."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import closing

from piecework.protocol.bounded_json import RESULT_LIMITS, BadJson, parse_json
from piecework.protocol.model_cards import ModelCard, mismatch_of
from piecework.protocol.openai.billing import UNSEEN_UNITS, units_shown_by, units_shown_by_chunk
from piecework.protocol.openai.deltas import has_content
from piecework.protocol.openai.shapes import ChunkShaper, standard_completion
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.runtime.coalesce import Coalescer
from piecework.runtime.retry import Backoff
from piecework.worker.backends import server_errors
from piecework.worker.backends.base import (
    NO_STREAMS,
    Backend,
    Refusal,
    Reply,
    Request,
    StreamChunk,
    chunk_of,
)
from piecework.worker.backends.dialects import dialect_of
from piecework.worker.backends.health import BackendHealth
from piecework.worker.backends.server_requests import (
    chat_request,
    embedding_requests,
    joined_embeddings,
)
from piecework.worker.backends.trial import ServerTrial, is_result, summary_of
from piecework.worker.backends.upstream import Outcome, Upstream

log = logging.getLogger("piecework.worker")

DEFAULT_RETRIES = 3
DEFAULT_START_TIMEOUT = 600.0
FIRST_RETRY_SECS = 1.0
LAST_RETRY_SECS = 30.0
# What a job waits out. A longer Retry-After pauses the model's claims, and the job is handed back.
DEFAULT_MAX_WAIT = 60.0
# After this many in a row, the fault may not be the clients'. Some servers say 400 of a lost model.
MAX_REJECTIONS = 3
# A call that ends after this long without a response may not merely have been cancelled.
STUCK_SECS = 10

# A server need not list its models, so any other status shows that it is there.
_DOWN = frozenset({0, 502, 503, 504})


class ServerBackend(Backend):
    """`card` is the operator's word. `open` fills in the rest from the server."""

    def __init__(
        self,
        url: str,
        model: str,
        card: ModelCard,
        api_key: str = "",
        *,
        retries: int = DEFAULT_RETRIES,
        max_wait: float = DEFAULT_MAX_WAIT,
        start_timeout: float = DEFAULT_START_TIMEOUT,
        batch_size: int | None = None,
    ) -> None:
        self.card = self._configured = card
        self._server = Upstream(url, api_key)
        self._model = model
        self._kind = card.kind
        self._retries = retries
        self._max_wait = max_wait
        self._start_timeout = start_timeout
        self._batch_size = batch_size
        self._rejections = 0
        self._has_passed = False

    async def open(self) -> None:
        self._server.open()
        self._health = BackendHealth(self._model, self.set_paused)
        self._checks = Coalescer(self._check_for_all, concurrency=1, max_items=2**32)
        self._trial = trial = ServerTrial(self._server, self._model, self._kind)
        self._opening = asyncio.Event()
        self.set_paused(True)
        try:
            await trial.require(self._start_timeout, self._retries)
            tried = trial.dialect
            trial.dialect = await dialect_of(self._server, self._model, self._kind)
            if trial.dialect.send is not tried.send:
                await trial.require(self._start_timeout, self._retries)
        except BaseException:
            await self.close()
            raise
        finally:
            self._opening.set()
        told = trial.dialect.card | ({"reasoning": True} if trial.has_reasoned else {})
        self.card = ModelCard.model_validate(told | self._configured.model_dump(exclude_none=True))
        log.info("%s passed a trial: %s", self._model, self.card.model_dump_json(exclude_none=True))
        self._has_passed = True
        self.set_paused(False)

    async def close(self) -> None:
        await self._checks.close()
        await self._health.close()
        await self._server.close()

    async def check(self) -> None:
        await self._checks(None)

    async def run(self, request: Request) -> Reply:
        await self._opening.wait()
        if not self._has_passed:
            raise Refusal("backend_unavailable", "The provider's server did not start.")
        if mismatch := mismatch_of(self.card, request.input):
            raise Refusal(mismatch.code, mismatch.message)
        if self._kind == "chat":
            return self._reply(await self._chat(request))
        most = self._batch_size or self._trial.dialect.batch_size
        requests = embedding_requests(request.parameters, self._model, most)
        responses = [self._result(await self._post(request, each)) for each in requests]
        return Reply(joined_embeddings(responses))

    async def stream(self, request: Request) -> AsyncGenerator[StreamChunk]:
        if self._kind != "chat":
            raise Refusal("invalid_input", NO_STREAMS)
        if mismatch := mismatch_of(self.card, request.input):
            raise Refusal(mismatch.code, mismatch.message)
        outcome = await self._chat(request, stream=True)
        if (events := outcome.events) is None:  # an error, or a server that cannot stream
            yield chunk_of(self._reply(outcome))
            return
        shaper, is_started, is_finished = ChunkShaper(), False, False
        shown = UNSEEN_UNITS
        with closing(events):
            while batch := await events.read():
                for data in batch:
                    if data == b"[DONE]":
                        if not is_started:
                            raise self._failure(Outcome(502, "sent an empty stream"))
                        await events.drain()
                        return
                    if (given := self._chunk(data)) is not None:
                        is_started, self._rejections = True, 0
                        chunk = shaper.standard(given)
                        is_finished |= any(each.get("finish_reason") for each in chunk["choices"])
                        line = data if chunk is given else compact_json(chunk)
                        shown += units_shown_by_chunk(line)
                        count = _completion_tokens(chunk)
                        billed = count and self._billable(count, shown)
                        yield StreamChunk(line, has_content(chunk), billed)
        # Some servers send no `[DONE]`, so only a finish reason tells an end from a crash.
        if not is_finished:
            raise self._failure(Outcome(0, "broke off its stream"))

    def _chunk(self, data: bytes) -> JsonObject | None:
        """Return an event's chunk, or None for a keep-alive. Raise the error that it reports."""
        try:
            event = parse_json(data, RESULT_LIMITS)
        except BadJson:
            event = None
        if not isinstance(event, dict):
            raise self._failure(Outcome(501, "sent a chunk that is not a JSON object"))
        if error := event.get("error") or (event.get("object") == "error" and event):
            code = error.get("code") if isinstance(error, dict) else None
            status = code if type(code) is int and code >= 400 else 500
            raise self._failure(Outcome(status, "reported an error in its stream", event))
        if not (event.get("choices") or event.get("usage")):
            return None
        choices = event["choices"] = event.get("choices") or []
        if not (isinstance(choices, list) and all(isinstance(each, dict) for each in choices)):
            raise self._failure(Outcome(501, "sent a chunk with malformed `choices`"))
        return event

    def _reply(self, outcome: Outcome) -> Reply:
        body = standard_completion(self._result(outcome))
        if (count := _completion_tokens(body)) is None:
            log.warning("The server of %s reports no usage, so no output is billed.", self._model)
        return Reply(body, self._billable(count or 0, units_shown_by(body) or 0))

    def _billable(self, count: int, shown: int) -> int:
        """Return no more than clients can account for, or they would block this provider."""
        if count <= shown or (self.card and self.card.reasoning):
            return count
        log.warning(
            "The server of %s counted %d tokens, and its answer accounts for the %d that are "
            "billed. If the model hides its reasoning, set `reasoning = true`.",
            *(self._model, count, shown),
        )
        return shown

    def _result(self, outcome: Outcome) -> JsonObject:
        if not is_result(outcome, self._kind):
            raise self._failure(outcome)
        self._rejections = 0
        return dict(outcome.body)

    def _failure(self, outcome: Outcome) -> Refusal:
        """Return the refusal. Any failure may be one client's doing, so only a trial pauses."""
        summary = f"The provider's server {summary_of(outcome, self._kind)}."
        if not server_errors.is_clients_fault(outcome):
            self._health.pause_if_failing(self._try)
            code = "backend_unavailable" if outcome.is_transient else "backend_error"
            return Refusal(code, summary)
        self._rejections += 1
        if self._rejections % MAX_REJECTIONS == 0:
            self._health.pause_if_failing(self._try)
        code = "input_too_long" if server_errors.is_too_long(outcome) else "invalid_input"
        words = self._server.without_secrets(server_errors.words_of(outcome))
        return Refusal(code, f"{summary} {words}".strip())

    async def _chat(self, request: Request, *, stream: bool = False) -> Outcome:
        if request.units_out == 0:  # some servers read a limit of 0 as no limit
            raise Refusal("units_too_low", "A chat order needs units_out of at least 1.")
        body = chat_request(request.parameters, self._model, stream=stream)
        outcome = await self._post(request, body | {self._trial.ceiling_name: request.units_out})
        if server_errors.is_ceiling_too_high(outcome):
            # The server's own limit is the lower one, so it is enough.
            return await self._post(request, body)
        return outcome

    async def _post(self, request: Request, body: JsonObject) -> Outcome:
        started = time.monotonic()
        try:
            outcome = await self._exchange(body)
            if outcome.is_transient:
                delays = Backoff(FIRST_RETRY_SECS, LAST_RETRY_SECS).delays()
                for _ in range(self._retries):
                    asked = outcome.retry_after or 0
                    if not server_errors.is_worth_retrying(outcome) or asked > self._max_wait:
                        break
                    await asyncio.sleep(asked or next(delays))
                    outcome = await self._exchange(body)
            return outcome
        except asyncio.CancelledError:
            # Only its time running out cancels a job. Then the server may be stuck.
            if not request.is_call or time.monotonic() - started >= STUCK_SECS:
                self._health.pause_if_failing(self._try)
            raise

    async def _exchange(self, body: JsonObject) -> Outcome:
        return self._heeded(await self._trial.dialect.send(self._server, body))

    def _heeded(self, outcome: Outcome) -> Outcome:
        if outcome.retry_after and outcome.is_transient:
            self._health.pause_for(outcome.retry_after)
        return outcome

    async def _check_for_all(self, callers: list[None]) -> list[None]:
        await self._health.settled()
        if not self.paused and await self._probe():
            self._health.pause_until(self._probe)
            self._health.pause_until(self._try)  # it may come back with another model
        return callers

    async def _probe(self) -> str | None:
        """Return why the server is unreachable, or None. It runs no inference."""
        status = (await self._server.ask("models")).status
        if status not in _DOWN:
            return None
        return f"returned {status}" if status else "does not respond. Check that it is running"

    async def _try(self) -> str | None:
        """Return why a trial fails, or None."""
        failure = await self._trial.run()
        return None if failure is None else self._trial.describe(self._heeded(failure))


def _completion_tokens(body: JsonObject) -> int | None:
    usage = body.get("usage")
    count = usage.get("completion_tokens") if isinstance(usage, dict) else None
    return count if type(count) is int and count >= 0 else None
