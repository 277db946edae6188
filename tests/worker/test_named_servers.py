"""Each well-known server works as it is, and no client pays for a part of its input."""

import contextlib
import json

import pytest

from piecework.protocol.openai.results import vector_of as decoded
from piecework.worker import Refusal, Request, server_model
from tests.worker.named_servers import (
    LlamaCpp,
    NamedServer,
    Ollama,
    OpenAiReasoning,
    Tei,
    Vllm,
    prompt_tokens,
    vector_of,
)
from tests.worker.servers import Answer, Events, completion

TOOL_CALL = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
    {"type": "text", "text": "Hi."},
]


@contextlib.asynccontextmanager
async def opened(server, **options):
    async with server:
        backend = server_model(server.url, "m", **options).backend
        await backend.open()
        server.received.clear()
        try:
            yield backend
        finally:
            await backend.close()


def call(model_input, units_out=4096):
    return Request("0x", "0x", model_input, 1, units_out, is_call=True)


@pytest.mark.parametrize(
    ("server", "options", "card"),
    [
        (OpenAiReasoning, {}, {"reasoning": True}),
        (Vllm, {}, {"context_length": 4096}),
        (LlamaCpp, {}, {"context_length": 2048, "images": False}),
        (Ollama, {}, {"context_length": 256, "tools": True, "images": False, "reasoning": False}),
        (Ollama, {"kind": "embeddings"}, {"context_length": 256}),
        (Tei, {"kind": "embeddings"}, {"context_length": 256}),
        (
            LlamaCpp,
            {"context_length": 99, "image_units": 700, "tools": False},
            {"context_length": 99, "image_units": 700, "tools": False, "images": True},
        ),
    ],
)
async def test_a_card_has_the_operators_word_and_else_the_servers(server, options, card):
    async with opened(server(), **options) as backend:
        kind = options.get("kind", "chat")
        assert backend.card.model_dump(exclude_none=True) == {"kind": kind} | card


async def test_what_the_card_rules_out_never_reaches_the_server():
    async with opened(server := Vllm(), tools=False) as backend:
        with pytest.raises(Refusal, match="input_too_long"):
            await backend.run(call("word " * 4097))
        with pytest.raises(Refusal, match="invalid_input") as refused:
            await anext(backend.stream(call({"input": "Hi", "tools": [{}]})))
    assert refused.value.detail == "The model does not call tools."
    assert server.received == []


async def test_a_model_that_rejects_max_tokens_gets_the_other_name_at_the_first_try():
    async with opened(server := OpenAiReasoning()) as backend:
        assert (await backend.run(call("Hi", 100))).completion_tok == 64
        assert server.received[0].json["max_completion_tokens"] == 100
        with pytest.raises(Refusal, match="invalid_input"):
            await backend.run(call("Hi", 63))
    assert len(server.received) == 2


@pytest.mark.parametrize("wording", Vllm.WORDINGS)
async def test_the_ceiling_is_left_to_the_server_only_if_its_context_is_the_lower(wording):
    async with opened(server := Vllm(wording)) as backend:
        await backend.run(call("Hi", 4095))
        await backend.run(call("Hi", 4096))
        assert (await anext(backend.stream(call("Hi")))).has_content
        ceilings = [each.json.get("max_tokens") for each in server.received]
        assert ceilings == [4095, 4096, None, 4096, None]
        with pytest.raises(Refusal, match="input_too_long"):
            await backend.run(call("x" * 4 * 4097))


@pytest.mark.parametrize(
    "words",
    [
        "max_tokens must be at least 16",
        "[{'msg': 'min_tokens is above the limit', 'input': {'a': 'max_tokens is too large'}}]",
    ],
)
async def test_no_other_complaint_lifts_the_ceiling(model_server, words):
    backend = server_model(model_server.url, "m").backend
    await backend.open()
    model_server.script = [Answer({"message": words}, 400)]
    with pytest.raises(Refusal, match="invalid_input"):
        await backend.run(call("Hi", 1))
    await backend.close()
    assert len(model_server.received) == 1


@pytest.mark.parametrize(("server", "longest"), [(LlamaCpp, 2048), (Tei, 1024), (Ollama, 1024)])
async def test_too_long_a_text_is_refused_at_the_first_try_and_never_cut(server, longest):
    async with opened(server := server(), kind="embeddings") as backend:
        reply = await backend.run(call(["a", "x" * longest], 0))
        assert [row["embedding"][0] for row in reply.body["data"]] == [1, longest]
        assert reply.body["usage"]["prompt_tokens"] == 1 + longest // 4
        with pytest.raises(Refusal, match="input_too_long"):
            await backend.run(call(["a", "x" * (longest + 1)], 0))
        await backend.check()
        assert not backend.paused
    assert sum(each.method == "POST" for each in server.received) == 2


@pytest.mark.parametrize(
    ("server", "options", "count", "requests"),
    [(Tei, {}, 32, 1), (Tei, {}, 33, 2), (Tei, {}, 70, 3), (LlamaCpp, {"batch_size": 2}, 5, 3)],
)
@pytest.mark.parametrize("encoding", ["float", "base64"])
async def test_more_texts_than_a_server_takes_are_split(server, options, count, requests, encoding):
    texts = ["abcd" * n for n in range(1, count + 1)]
    async with opened(server := server(), kind="embeddings", **options) as backend:
        body = (await backend.run(call({"input": texts, "encoding_format": encoding}, 0))).body
    rows = [(row["index"], decoded(row["embedding"])) for row in body["data"]]
    assert rows == list(enumerate(map(vector_of, texts)))
    assert body["usage"]["prompt_tokens"] == sum(range(count + 1))
    assert len(server.received) == requests
    if isinstance(server, Tei):
        assert isinstance(body["data"][0]["embedding"], str) == (encoding == "base64")


async def test_a_chat_that_ollama_would_cut_is_refused():
    def chat(size):
        asked = {"role": "user", "content": [{"type": "text", "text": "x" * size}]}
        return call({"messages": [asked, {"role": "assistant", "tool_calls": [TOOL_CALL]}]})

    async with opened(server := Ollama()) as backend:
        await backend.run(call("Hi"))
        await backend.run(chat(1024))
        with pytest.raises(Refusal, match="input_too_long"):
            await backend.run(chat(1025))
    paths = [each.path for each in server.received]
    assert paths == ["/v1/chat/completions", "/api/chat", "/v1/chat/completions", "/api/chat"]


async def test_a_worker_sends_parts_as_text_and_tool_calls_as_the_finish_reason(model_server):
    def event(delta, reason=None):
        chunk = {"choices": [{"delta": delta, "finish_reason": reason}]}
        return b"data: %b\n\n" % json.dumps(chunk).encode()

    whole = completion(PARTS)
    whole["choices"][0]["message"]["tool_calls"] = [TOOL_CALL]
    pieces = [event({"content": PARTS}), event({"tool_calls": [TOOL_CALL]}), event({}, "stop")]
    model_server.script = [Answer(whole), Events(*pieces)]
    backend = server_model(model_server.url, "m").backend
    await backend.open()
    [choice] = (await backend.run(call("Hi"))).body["choices"]
    chunks = [json.loads(each.data)["choices"][0] async for each in backend.stream(call("Hi"))]
    await backend.close()

    texts = {"content": "Hi.", "reasoning_content": "Hm."}
    assert choice["message"] == {"role": "assistant", "tool_calls": [TOOL_CALL]} | texts
    assert chunks[0]["delta"] == texts
    assert choice["finish_reason"] == chunks[-1]["finish_reason"] == "tool_calls"


@pytest.mark.parametrize("rounding", [1, 128])
async def test_a_growing_chat_costs_the_provider_one_prompt_a_turn(rounding):
    def complete(request):
        count = prompt_tokens(request) // rounding * rounding
        return Answer(completion() | {"usage": {"prompt_tokens": count, "completion_tokens": 7}})

    server = NamedServer()
    server.v1_chat_completions = complete
    async with opened(server) as backend:
        for size in range(50_000, 50_003):
            assert (await backend.run(call("a" * size))).completion_tok == 7
    assert len(server.received) == 3
