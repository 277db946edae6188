"""JSON from outside is counted before it is parsed, and a fault is named by its cause."""

import base64
import gzip
import json
import re
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nacl.public import PrivateKey

from piecework.automation.fetching import parse_exactly
from piecework.client.errors import InputTooLarge
from piecework.client.inputs import envelope_of, request_of
from piecework.node.batches.lines import InputLine, order_in
from piecework.nodeapi.http import HttpResponse
from piecework.protocol.bounded_json import (
    RESULT_LIMITS,
    BadJson,
    JsonLimits,
    TooManyValues,
    ValueCounter,
    parse_json,
)
from piecework.protocol.container import seal
from piecework.protocol.payloads import RESULT_VERSION, BadResult, Task, open_result, seal_result

KEY = PrivateKey(bytes(range(32)))
TEXTS = st.text('\\",[{ é', max_size=6)
DOCUMENTS = st.recursive(
    TEXTS | st.integers(), lambda each: st.lists(each) | st.dictionaries(TEXTS, each), max_leaves=8
)


def task_of(model_input):
    return Task("0xowner", bytes(KEY.public_key), model_input)


def nested_arrays(size):
    return b"[" + (b"[" * 100 + b"]" * 100 + b",") * (size // 201) + b"0]"


def values_in(document):
    if not isinstance(document, dict | list):
        return 0
    members = document.values() if isinstance(document, dict) else document
    return max(1, len(members)) + sum(map(values_in, members))


@settings(derandomize=True, deadline=None)
@given(DOCUMENTS, st.integers(1, 9))
def test_only_what_is_outside_strings_counts_however_the_bytes_arrive(document, step):
    data, counter = json.dumps(document).encode(), ValueCounter(JsonLimits(1000, 1000))
    for start in range(0, len(data), step):
        counter.feed(data[start : start + step])
    assert counter.values == values_in(document)


@pytest.mark.parametrize(
    ("within", "past", "said"),
    [
        ("[1,2,3,4]", "[1,2,3,4,5]", "4 JSON values"),
        ('{"a":"","b":"","c":"","d":""}', '"' * 20, "4 JSON values"),
        ("[{}]", "[[{}]]", "2 JSON arrays and objects"),
    ],
)
def test_a_document_is_parsed_up_to_each_limit(within, past, said):
    assert parse_json(within, JsonLimits(4, 2)) == json.loads(within)
    with pytest.raises(TooManyValues, match=said):
        parse_json(past, JsonLimits(4, 2))


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b'{"a": [1, {"b": NaN}]}', "NaN or Infinity at `a[1].b`"),
        (b"-Infinity", "NaN or Infinity at column"),
        (b'"secret \\ud83d"', "half of a surrogate pair at column"),
        (b'"secret \\ude00"', "half of a surrogate pair"),
        (b'"secret \\ud83d\\u0041"', "half of a surrogate pair"),
        ('"secret é"'.encode("latin-1"), "not UTF-8"),
        ('"secret \udce9"', "not UTF-8"),
        ("{}".encode("utf-16"), "UTF-16"),
        (gzip.compress(b"{}", mtime=0), "compressed"),
        (b"```json", "Markdown fence"),
        (b"// secret", "a comment"),
        (b"{'a': 'secret'}", "single quotes"),
        (b"[" * 300, "200 levels"),
        (b'{\n"secret": 1,\n}', "not JSON: trailing comma at line 3 column 1"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_fault_is_named_by_its_cause_and_quotes_no_value(data, said):
    with pytest.raises(BadJson, match=re.escape(said)) as caught:
        parse_json(data)
    assert "secret" not in str(caught.value)


def test_a_byte_order_mark_changes_nothing():
    assert parse_json("\ufeff[1]") == [1]


def test_nested_arrays_are_refused_before_they_take_memory():
    data = nested_arrays(15 * 10**6)
    tracemalloc.start()
    try:
        error = order_in(InputLine(data, 0), "/v1/responses", 3600, 6)
        assert HttpResponse(200, {}, data).json() is None
        for parse in (parse_exactly, lambda data: Task.decode(data, "0xowner")):
            with pytest.raises(TooManyValues):
                parse(data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (error.code, "100,000" in error.message) == ("invalid_line", True)
    assert peak < 2 * 2**20


def test_a_result_of_nested_arrays_is_neither_sealed_nor_opened():
    with pytest.raises(TooManyValues):
        seal_result({"data": [[]] * 5 * 10**6}, "0xjob", task_of("x"))
    sealed = base64.b64encode(seal(bytes(KEY.public_key), nested_arrays(11 * 10**6))).decode()
    stored = json.dumps({"enc": RESULT_VERSION, "ciphertext": sealed}).encode()
    with pytest.raises(BadResult, match="5,000,000 JSON arrays and objects"):
        open_result(stored, "0xjob", KEY)


def test_long_texts_long_lists_of_numbers_and_many_embeddings_are_within_the_limits():
    task = task_of({"input": 'a, [b], "c", {d}\\' * 500_000, "pixels": [7] * 512 * 512 * 3})
    assert Task.decode(envelope_of(task), task.owner) == task
    body = {"data": [{"embedding": [1] * 1536}] * 2048}
    assert open_result(seal_result(body, "0xjob", task), "0xjob", KEY) == (body, None)


def test_a_long_result_with_the_most_log_probabilities_is_within_the_limits():
    entry = b'{"token":" word","logprob":-1.25,"bytes":[32,119,111,114,100]},'
    counter = ValueCounter(RESULT_LIMITS)
    tokens = 30_000
    counter.feed(entry * (1 + 20) * tokens)
    assert counter.values == 9 * 21 * tokens


def test_a_client_does_not_pay_for_a_task_that_no_worker_would_read():
    with pytest.raises(InputTooLarge, match="1,000,000 JSON values"):
        envelope_of(task_of([0] * 10**6))


def test_a_whole_float_is_an_integer_only_in_the_fields_that_take_one():
    request = request_of({"input": "x", "max_tokens": 50.0, "seed": 7.0, "top_p": 1.0})
    assert json.dumps(request) == '{"input": "x", "max_tokens": 50, "seed": 7, "top_p": 1.0}'
