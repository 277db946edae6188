"""Chunks as servers send them, encoded and then read by the official package."""

import contextlib
import json
import math
import tracemalloc

import httpx2
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework.protocol.openai import (
    CHAT,
    RESPONSES,
    WrongShape,
    build_response,
    encoder_for,
)
from piecework.protocol.openai.chat_stream import MAX_TOOL_CALLS
from tests.protocol.test_openai import HI, JOB, call

BILLING = {"piecework": {"cost": 5}}
ERROR = {"message": "The model died.", "type": "server_error", "param": None, "code": "died"}
USAGE = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 7}}


def chunk(finish_reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def tool(arguments, name=None, **fields):
    return chunk(tool_calls=[fields | {"function": {"name": name, "arguments": arguments}}])


THINKS_AND_CALLS = [
    chunk(role="assistant", content=""),
    chunk(reasoning_content="Hm"),
    chunk(reasoning_content="m.", content=None),
    chunk(content="Let me "),
    chunk(content="look."),
    tool("", "weather", index=0, id="call_a", type="function"),
    tool('{"city":', "time", index=1, id="call_b"),
    tool('{"city":"Oslo"}', index=0),
    tool('"Bern"}', "time", index=1, id="call_b"),
    chunk("tool_calls"),
    USAGE,
]


def sdk_reading(endpoint, chunks, *, error=None, **changes):
    encoder = encoder_for(call(endpoint, stream=True, **changes), JOB, 1)
    events = b"".join(map(encoder.feed, chunks))
    events += encoder.fail(error) if error else encoder.end(BILLING, 11, 2)
    headers = {"content-type": "text/event-stream"}
    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers=headers, content=events)
    )
    return openai.OpenAI(
        base_url="http://127.0.0.1/v1",
        api_key="none",
        http_client=httpx2.Client(transport=transport, trust_env=False),
        _strict_response_validation=True,
    )


def chat_chunks(*arguments, **options):
    sdk = sdk_reading(CHAT, *arguments, **options)
    return sdk.chat.completions.create(model="m", messages=HI, stream=True)


def final_chat(chunks):
    with sdk_reading(CHAT, chunks).chat.completions.stream(model="m", messages=HI) as stream:
        return stream.get_final_completion().choices[0]


def test_a_chat_streams_reasoning_text_and_alternating_tool_calls():
    choice = final_chat(THINKS_AND_CALLS)
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hmm.", "Let me look.")
    assert [(c.id, c.function.name, c.function.arguments) for c in message.tool_calls] == [
        ("call_a", "weather", '{"city":"Oslo"}'),
        ("call_b", "time", '{"city":"Bern"}'),
    ]
    assert (message.role, choice.finish_reason) == ("assistant", "tool_calls")


def test_tool_calls_without_an_index_an_id_or_a_finish_reason_get_them():
    choice = final_chat([tool("{", "a"), tool("}"), tool({"n": 1}, "b")])
    first, second = choice.message.tool_calls
    assert (first.function.arguments, second.function.arguments) == ("{}", '{"n":1}')
    assert (first.id != second.id, choice.finish_reason) == (True, "tool_calls")


def test_usage_is_sent_only_if_asked_for_and_the_cost_comes_last_either_way():
    said = [chunk("length", content="Hi"), USAGE]
    plain = list(chat_chunks(said))
    assert [each.choices[0].finish_reason for each in plain] == [None, None, "length"]
    assert [each.model_extra for each in plain] == [{}, {}, BILLING]
    assert not any(each.usage for each in plain)

    asked = {"stream_options": {"include_usage": True}}
    *before, last = chat_chunks(said, **asked)
    assert [each.to_dict()["usage"] for each in before] == [None] * 3
    assert (last.choices, last.usage.total_tokens, last.model_extra) == ([], 10, BILLING)
    assert list(chat_chunks(said[:1], **asked))[-1].usage.total_tokens == 13


def test_a_streamed_response_ends_as_the_same_response_would_come_whole():
    responses = sdk_reading(RESPONSES, THINKS_AND_CALLS).responses
    with responses.stream(model="m", input="Hi") as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [(e.type.split(".")[1], e.output_index) for e in events if e.type.endswith("delta")] == [
        *[("reasoning_text", 0)] * 2,
        *[("output_text", 1)] * 2,
        *[("function_call_arguments", n) for n in (3, 2, 3)],
    ]
    message = final_chat(THINKS_AND_CALLS).message.to_dict()
    whole = build_response(call(RESPONSES), USAGE | {"choices": [{"message": message}]}, JOB, 1)
    *_, last = responses.create(model="m", input="Hi", stream=True)
    assert last.response.to_dict() == whole | BILLING
    assert [e.item.to_dict() for e in events if e.type.endswith("item.done")] == whole["output"]

    again = call(RESPONSES, input=[*HI, *whole["output"]]).input["messages"]
    assert [(each["role"], each["content"]) for each in again] == [
        ("user", "Hi"),
        ("assistant", "Let me look."),
    ]


def test_each_item_of_a_response_has_its_own_id_and_a_cut_one_is_incomplete():
    said = [chunk(content="a"), chunk(reasoning="b"), chunk(content="c"), chunk(refusal="d")]
    responses = sdk_reading(RESPONSES, [*said, chunk("length")]).responses
    with responses.stream(model="m", input="Hi") as stream:
        *_, last = stream
    output = last.response.output
    assert (last.type, last.response.output_text) == ("response.incomplete", "ac")
    assert [item.status for item in output] == ["completed", "completed", "incomplete"]
    assert (len({item.id for item in output}), output[2].content[1].refusal) == (3, "d")


def test_an_error_in_the_middle_raises_in_the_sdk_and_no_chunk_looks_finished():
    said, read = [chunk("stop", content="Hi")], []
    with pytest.raises(openai.APIError, match="The model died") as failed:
        read.extend(each.choices[0].finish_reason for each in chat_chunks(said, error=ERROR))
    assert (failed.value.code, read) == ("died", [None, None])

    responses = sdk_reading(RESPONSES, said, error=ERROR).responses
    with pytest.raises(openai.APIError, match="The model died"):
        list(responses.create(model="m", input="Hi", stream=True))
    last = encoder_for(call(RESPONSES), JOB, 1).fail(ERROR).split(b"data: ")[-1]
    assert json.loads(last)["response"]["status"] == "failed"


def test_a_chat_stream_keeps_nothing_of_its_text():
    encoder = encoder_for(call(CHAT), JOB, 1)
    tracemalloc.start()
    try:
        for _ in range(500):
            encoder.feed(chunk(content="x" * 2000))
            encoder.feed(tool("y" * 2000, "f", index=0))
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("endpoint", [CHAT, RESPONSES])
def test_a_malformed_chunk_or_too_many_tool_calls_is_a_wrong_shape(endpoint):
    encoder = encoder_for(call(endpoint), JOB, 1)
    for bad in ([], chunk(content=1), chunk(5), tool("{}"), {"usage": {"cost": math.inf}}):
        with pytest.raises(WrongShape, match="not one of a chat completion"):
            encoder.feed(bad)
    for n in range(MAX_TOOL_CALLS):
        encoder.feed(tool("", "f", index=n))
    with pytest.raises(WrongShape):
        encoder.feed(tool("", "f", index=MAX_TOOL_CALLS))


WORDS = st.sampled_from(["content", "refusal", "reasoning", "name", "arguments", "function"])
VALUES = st.recursive(
    st.none() | st.integers(0, 1) | WORDS, lambda inner: st.dictionaries(WORDS, inner), max_leaves=4
)
CALLS = st.dictionaries(st.sampled_from(["index", "id", "type", "function", "custom"]), VALUES)
DELTAS = st.dictionaries(WORDS, VALUES) | st.fixed_dictionaries({"tool_calls": st.lists(CALLS)})


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.sampled_from([CHAT, RESPONSES]), st.lists(DELTAS, max_size=3))
def test_a_stream_can_be_failed_after_any_chunks(endpoint, deltas):
    encoder = encoder_for(call(endpoint), JOB, 1)
    with contextlib.suppress(WrongShape):
        for delta in deltas:
            encoder.feed(chunk(**delta))
    assert b"The model died." in encoder.fail(ERROR)
