"""Any OpenAI-compatible server as a backend, for chat or for embeddings."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Awaitable
from contextlib import closing
from typing import Any, Literal

from piecework.protocol.bounded_json import RESULT_LIMITS, BadJson, parse_json
from piecework.protocol.openai.deltas import has_content
from piecework.protocol.openai.requests import OVERRIDES
from piecework.protocol.payloads import TOKEN_CEILINGS, JsonObject, compact_json
from piecework.runtime.coalesce import Coalescer
from piecework.runtime.retry import Backoff
from piecework.worker.backends.base import (
    NO_STREAMS,
    Backend,
    Refusal,
    Reply,
    Request,
    StreamChunk,
    chunk_of,
)
from piecework.worker.backends.health import Health
from piecework.worker.backends.upstream import Outcome, Upstream

log = logging.getLogger("piecework.worker")

Kind = Literal["chat", "embeddings"]

DEFAULT_RETRIES = 3
FIRST_RETRY_SECS = 1.0
LAST_RETRY_SECS = 30.0
# What a job waits out. A longer Retry-After pauses the model's claims, and the job is handed back.
DEFAULT_MAX_WAIT = 60.0
PROBE_SECS = 10
TRIAL_SECS = 120

# These would multiply the work, change the response's form or act on the provider's account.
_DROPPED = frozenset(
    {"n", "best_of", "stream", "stream_options", "service_tier", "user", "metadata", "store"}
    | {*TOKEN_CEILINGS, *OVERRIDES, "model"}
)
_ROUTES = {"chat": ("chat/completions", "choices"), "embeddings": ("embeddings", "data")}
_CLIENTS_FAULT = frozenset({400, 413, 422})
# A server need not list its models, so any other status shows that it is there.
_DOWN = frozenset({0, 502, 503, 504})
_TOO_LONG = re.compile(r"context[ _](length|size|window)|too (long|large)", re.IGNORECASE)


class ServerBackend(Backend):
    def __init__(
        self,
        url: str,
        model: str,
        kind: Kind = "chat",
        api_key: str = "",
        retries: int = DEFAULT_RETRIES,
        max_wait: float = DEFAULT_MAX_WAIT,
    ) -> None:
        self._server = Upstream(url, api_key)
        self._model = model
        self._kind = kind
        self._route, self._rows = _ROUTES[kind]
        self._api_key = api_key
        self._retries = retries
        self._max_wait = max_wait

    async def open(self) -> None:
        self._server.open()
        self._health = Health(self._model, self.set_paused)
        self._checks = Coalescer(self._check_for_all, lanes=1, max_items=2**32)
        listing = await self._list_models()
        status = listing.status
        if (names := _model_names_in(listing.body)) and self._model not in names:
            # Not an error: some servers take aliases, or any name.
            log.warning(
                "The server does not list the model %r. If requests fail, give the server's own "
                "name for it as --backend-model, or as backend_model in the configuration file.",
                self._model,
            )
        # A key may be good for the model and not for the list, so a real request decides.
        if status in (401, 403) and await self._trial():
            self._health.pause_until(self._trial)
        elif status in _DOWN:
            self._health.pause_until(self._probe)

    async def close(self) -> None:
        await self._checks.close()
        await self._health.close()
        await self._server.close()

    async def check(self) -> None:
        await self._checks(None)

    async def run(self, request: Request) -> Reply:
        content = self._content(request.parameters, request.units_out)
        return self._reply(await self._post(request, content), request)

    async def stream(self, request: Request) -> AsyncGenerator[StreamChunk]:
        if self._kind != "chat":
            raise Refusal("invalid_input", NO_STREAMS)
        content = self._content(request.parameters, request.units_out, stream=True)
        outcome = await self._post(request, content, stream=True)
        if (events := outcome.events) is None:  # an error, or a server that cannot stream
            yield chunk_of(self._reply(outcome, request))
            return
        is_started = is_finished = False
        with closing(events):
            while batch := await events.read():
                for data in batch:
                    if data == b"[DONE]":
                        if not is_started:
                            raise self._failure(Outcome(502, "sent an empty stream"), request)
                        await events.drain()
                        return
                    if (chunk := self._chunk(data, request)) is not None:
                        is_started = True
                        is_finished |= any(each.get("finish_reason") for each in chunk["choices"])
                        yield StreamChunk(data, has_content(chunk), _completion_tokens(chunk))
        # Some servers send no `[DONE]`, so only a finish reason tells an end from a crash.
        if not is_finished:
            raise self._failure(Outcome(0, "broke off its stream"), request)

    def _chunk(self, data: bytes, request: Request) -> JsonObject | None:
        """Return an event's chunk, or None for a keep-alive. Raise the error that it reports."""
        try:
            event = parse_json(data, RESULT_LIMITS)
        except BadJson:
            event = None
        if not isinstance(event, dict):
            raise self._failure(Outcome(501, "sent a chunk that is not a JSON object"), request)
        if error := event.get("error") or (event.get("object") == "error" and event):
            code = error.get("code") if isinstance(error, dict) else None
            status = code if type(code) is int and code >= 400 else 500
            raise self._failure(Outcome(status, "reported an error in its stream", event), request)
        if not (event.get("choices") or event.get("usage")):
            return None
        choices = event["choices"] = event.get("choices") or []
        if not (isinstance(choices, list) and all(isinstance(each, dict) for each in choices)):
            raise self._failure(Outcome(501, "sent a chunk with malformed `choices`"), request)
        return event

    def _reply(self, outcome: Outcome, request: Request) -> Reply:
        if not self._is_result(outcome):
            raise self._failure(outcome, request)
        return Reply(outcome.body, self._billed_count(outcome.body))

    def _failure(self, outcome: Outcome, request: Request) -> Refusal:
        if outcome.status in _CLIENTS_FAULT:
            return self._input_error(outcome)
        # Perhaps only this input fails. A trial request finds out, at no cost to clients. A failed
        # call is free, so it must not be enough to pause the model for everyone.
        if request.is_call:
            self._health.pause_if_failing(self._trial)
        else:
            self._health.pause_until(self._trial)
        code = "backend_unavailable" if outcome.is_transient else "backend_error"
        return Refusal(code, f"The provider's server {self._describe_failure(outcome)}.")

    def _content(self, parameters: JsonObject, units_out: int, *, stream: bool = False) -> bytes:
        kept = {name: value for name, value in parameters.items() if name not in _DROPPED}
        kept["model"] = self._model
        if stream:
            kept |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._kind == "chat":
            return compact_json(_chat_request(kept, units_out))
        if not kept.get("input"):
            raise Refusal("invalid_input", "An embedding job needs `input`.")
        return compact_json(kept)

    async def _post(self, request: Request, content: bytes, *, stream: bool = False) -> Outcome:
        try:
            outcome = await self._exchange(content, stream)
            if outcome.is_transient:
                delays = Backoff(FIRST_RETRY_SECS, LAST_RETRY_SECS).delays()
                for _ in range(self._retries):
                    asked = outcome.retry_after or 0
                    if not outcome.is_transient or asked > self._max_wait:
                        break
                    await asyncio.sleep(asked or next(delays))
                    outcome = await self._exchange(content, stream)
            return outcome
        except asyncio.CancelledError:
            if not request.is_call:  # a job's time ran out, and the server may be stuck
                self._health.pause_until(self._trial)
            raise

    async def _exchange(self, content: bytes, stream: bool = False) -> Outcome:
        outcome = await self._server.exchange(self._route, content, stream=stream)
        if outcome.retry_after and outcome.is_transient:
            self._health.pause_for(outcome.retry_after)
        return outcome

    async def _check_for_all(self, callers: list[None]) -> list[None]:
        if not self.paused and await self._probe():
            self._health.pause_until(self._probe)
        return callers

    async def _list_models(self) -> Outcome:
        try:
            return await _within(PROBE_SECS, self._server.exchange("models"))
        except Refusal:  # a list too long to read
            return Outcome(200, "returned too long a list")

    async def _probe(self) -> str | None:
        """Return why the server is unreachable, or None. It runs no inference."""
        status = (await self._list_models()).status
        if status not in _DOWN:
            return None
        return f"returned {status}" if status else "does not respond. Check that it is running"

    async def _trial(self) -> str | None:
        """Send the smallest real request, and return why it failed, or None."""
        try:
            outcome = await _within(
                TRIAL_SECS, self._exchange(self._content({"input": "Hello"}, 1))
            )
        except Refusal:
            return "returned too large a response"
        if self._is_result(outcome) or outcome.status in _CLIENTS_FAULT:
            return None
        advice = (
            "" if outcome.is_transient else ". Check its URL, its name for the model and its key"
        )
        return self._describe_failure(outcome) + advice

    def _is_result(self, outcome: Outcome) -> bool:
        """Return whether there is a result to bill. Some servers report errors with status 200."""
        rows = outcome.body.get(self._rows) if isinstance(outcome.body, dict) else None
        return outcome.is_success and isinstance(rows, list) and bool(rows)

    def _describe_failure(self, outcome: Outcome) -> str:
        return f"responded without `{self._rows}`" if outcome.is_success else outcome.summary

    def _input_error(self, outcome: Outcome) -> Refusal:
        message = _error_message_in(outcome.body)
        if self._api_key:
            message = message.replace(self._api_key, "…")
        too_long = outcome.status == 413 or _TOO_LONG.search(message)
        detail = f"The provider's server {outcome.summary}. {message}".strip()
        return Refusal("input_too_long" if too_long else "invalid_input", detail)

    def _billed_count(self, body: JsonObject) -> int:
        if self._kind == "embeddings":
            return 0
        if (count := _completion_tokens(body)) is not None:
            return count
        log.warning("The server of %s reports no usage, so its output is not billed.", self._model)
        return 0


async def _within(secs: float, exchange: Awaitable[Outcome]) -> Outcome:
    try:
        async with asyncio.timeout(secs):
            return await exchange
    except TimeoutError:
        return Outcome(0, f"did not respond in {secs} s")


def _completion_tokens(body: JsonObject) -> int | None:
    usage = body.get("usage")
    count = usage.get("completion_tokens") if isinstance(usage, dict) else None
    return count if type(count) is int and count >= 0 else None


def _chat_request(parameters: JsonObject, units_out: int) -> JsonObject:
    if units_out == 0:  # some servers read a limit of 0 as no limit
        raise Refusal("units_too_low", "A chat order needs units_out of at least 1.")
    body = parameters | {"max_tokens": units_out}
    given = body.pop("input", None)
    messages = body.get("messages") or given
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not (isinstance(messages, list) and messages):
        raise Refusal("invalid_input", "A chat job needs `messages`, or `input` with a string.")
    if instructions := body.pop("instructions", None):
        messages = [{"role": "system", "content": instructions}, *messages]
    return body | {"messages": messages}


def _model_names_in(body: Any) -> list[object]:
    rows = body.get("data") if isinstance(body, dict) else None
    if not isinstance(rows, list):
        return []
    return [row.get("id") for row in rows if isinstance(row, dict)]


def _error_message_in(body: Any) -> str:
    """Return the text in `error.message`, `error`, `message` or `detail`."""
    for name in ("error", "message", "detail"):
        if isinstance(body, dict) and name in body:
            body = body[name]
    return "" if body is None else str(body)
