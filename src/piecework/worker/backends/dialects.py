"""What a server tells about its model, and how to ask it so that it cuts no input.

TEI and Ollama truncate in silence on OpenAI's routes, and refuse only on routes of their own.
"""

import base64
import json
import struct
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from piecework.protocol.model_cards import MAX_COUNT, Kind
from piecework.protocol.openai.results import MALFORMED
from piecework.protocol.payloads import JsonObject, compact_json
from piecework.worker.backends.base import Refusal
from piecework.worker.backends.server_errors import is_too_long
from piecework.worker.backends.upstream import Outcome, Upstream

Send = Callable[[Upstream, JsonObject], Awaitable[Outcome]]

# vLLM's and SGLang's name, Mistral's, OpenRouter's and Groq's.
_CONTEXT_FIELDS = ("max_model_len", "max_context_length", "context_length", "context_window")
_OLLAMA_LEAST_CONTEXT = 2048


@dataclass(frozen=True)
class Dialect:
    send: Send
    """Takes a request of OpenAI's, and gives a response of OpenAI's."""
    card: JsonObject = field(default_factory=dict)
    """The fields of the model's card that the server tells. None is unknown."""
    batch_size: int | None = None
    """The most texts that it embeds in one request."""


def plain_dialect(kind: Kind) -> Dialect:
    return Dialect(_chat if kind == "chat" else _embed)


async def dialect_of(server: Upstream, model: str, kind: Kind) -> Dialect:
    """Recognise a server. Call it after a request, since Ollama tells more of a loaded model."""
    plain = plain_dialect(kind)
    listed = _row_of((await server.ask("models")).body, "data", "id", model)
    if context := _count(*(listed.get(name) for name in _CONTEXT_FIELDS)):
        return replace(plain, card={"context_length": context})

    props = (await server.ask("/props")).body
    if context := _count(_at(props, "default_generation_settings", "n_ctx")):  # llama.cpp
        vision = _at(props, "modalities", "vision")
        images = vision if isinstance(vision, bool) and kind == "chat" else None
        return replace(plain, card={"context_length": context, "images": images})

    if kind == "embeddings":
        info = (await server.ask("/info")).body
        if batch_size := _count(_at(info, "max_client_batch_size")):
            card = {"context_length": _count(_at(info, "max_input_length"))}
            return Dialect(_embed_on_tei, card, batch_size)

    shown = (await server.ask("/api/show", {"model": model})).body
    if isinstance(_at(shown, "model_info"), dict):
        return _ollama(shown, (await server.ask("/api/ps")).body, model, kind)
    return plain


def _ollama(shown: JsonObject, running: Any, model: str, kind: Kind) -> Dialect:
    info = shown["model_info"]
    trained = _count(info.get(f"{info.get('general.architecture')}.context_length"))
    # It runs a model with far less context than the model was trained for, unless told otherwise.
    loaded = _count(_row_of(running, "models", "name", model).get("context_length"))
    card: JsonObject = {"context_length": min(filter(None, (trained, loaded)), default=None)}
    if kind == "embeddings":
        return Dialect(_embed_on_ollama, card)
    if isinstance(has := shown.get("capabilities"), list):
        card |= {"tools": "tools" in has, "images": "vision" in has, "reasoning": "thinking" in has}
    return Dialect(partial(_chat_on_ollama, context=loaded or _OLLAMA_LEAST_CONTEXT), card)


async def _chat(server: Upstream, request: JsonObject) -> Outcome:
    content = compact_json(request)
    return await server.exchange("chat/completions", content, stream="stream" in request)


async def _embed(server: Upstream, request: JsonObject) -> Outcome:
    return await server.exchange("embeddings", compact_json(request))


async def _embed_on_tei(server: Upstream, request: JsonObject) -> Outcome:
    own = {"inputs": request["input"], "truncate": False} | _given(request, "dimensions")
    outcome = await server.exchange("/embed", compact_json(own))
    tokens = outcome.headers.get("x-compute-tokens", "")
    return _as_embeddings(outcome, request, outcome.body, int(tokens) if tokens.isdecimal() else 0)


async def _embed_on_ollama(server: Upstream, request: JsonObject) -> Outcome:
    own = _given(request, "model", "input", "dimensions") | {"truncate": False}
    outcome = await server.exchange("/api/embed", compact_json(own))
    tokens = _count(_at(outcome.body, "prompt_eval_count")) or 0
    return _as_embeddings(outcome, request, _at(outcome.body, "embeddings"), tokens)


async def _chat_on_ollama(server: Upstream, request: JsonObject, context: int) -> Outcome:
    """Have a chat that may not fit read whole first. Ollama's cache saves reading it twice."""
    if len(compact_json(request)) > context:  # a token has at least one byte
        try:
            messages = [_ollama_message(message) for message in request["messages"]]
        except MALFORMED:
            raise Refusal("invalid_input", "A message is not in the form of OpenAI's.") from None
        own = _given(request, "model", "tools") | {"messages": messages, "stream": False}
        own |= {"truncate": False, "options": {"num_predict": 1}}
        outcome = await server.exchange("/api/chat", compact_json(own))
        if outcome.is_transient or is_too_long(outcome):
            return outcome
    return await _chat(server, request)


def _ollama_message(message: JsonObject) -> JsonObject:
    content = message.get("content") or ""
    texts, images, calls = [], [], []
    for part in content if isinstance(content, list) else [{"text": content}]:
        match part:
            case {"image_url": {"url": str(url)} | str(url)}:
                images.append(url.partition("base64,")[2])
            case {"text": text}:
                texts.append(text)
    for call in message.get("tool_calls") or ():
        arguments = json.loads(call["function"].get("arguments") or "{}")
        calls.append({"function": {"name": call["function"]["name"], "arguments": arguments}})
    text = "\n".join(texts)
    return {"role": message["role"], "content": text, "images": images, "tool_calls": calls}


def _as_embeddings(outcome: Outcome, request: JsonObject, vectors: Any, tokens: int) -> Outcome:
    if not (outcome.is_success and isinstance(vectors, list)):
        return outcome
    if request.get("encoding_format") == "base64":
        with suppress(*MALFORMED):
            packed = (struct.pack(f"<{len(vector)}f", *vector) for vector in vectors)
            vectors = [base64.b64encode(each).decode() for each in packed]
    data = [{"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "model": request["model"], "data": data, "usage": usage}
    return replace(outcome, body=body)


def _row_of(body: Any, rows_name: str, key: str, model: str) -> JsonObject:
    rows = _at(body, rows_name)
    names = (model, f"{model}:latest")
    return next((r for r in rows if _at(r, key) in names), {}) if isinstance(rows, list) else {}


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _count(*values: Any) -> int | None:
    return next((each for each in values if type(each) is int and 0 < each <= MAX_COUNT), None)


def _given(request: JsonObject, *names: str) -> JsonObject:
    return {name: request[name] for name in names if request.get(name) is not None}
