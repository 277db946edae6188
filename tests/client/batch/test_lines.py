"""Reading the file, and sharing its lines among providers."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from piecework import InvalidInput
from piecework.client.batch import lines as reading
from piecework.client.batch.lines import BadLine, LineRequest, parse_line, read_lines
from piecework.client.batch.model_run import PER_MODEL, PER_PROVIDER, assign_providers
from tests.client.batch.files import line


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "in.jsonl"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return {number: parsed for number, _, parsed in read_lines(path)}

    return read


@pytest.mark.parametrize(
    "layout",
    ["\ufeff{}\n{}\n", "{}\r\n{}\r\n", "{}\r{}", "\n \n{}\n\t\n{}\n\n", " {} \n\ufeff{}"],
)
def test_how_the_file_was_saved_changes_nothing(read, layout):
    texts = [line("a"), line("b").replace("about", "\u2028 \x85 é")]
    assert list(read(layout.format(*texts)).values()) == [parse_line(text) for text in texts]


@pytest.mark.parametrize("indent", [None, 2])
def test_one_json_array_gives_the_same_requests_numbered_by_item(read, indent):
    texts = [line("a"), line("b", "é, [x]"), "7"]
    array = json.dumps([json.loads(text) for text in texts], indent=indent)
    assert read(f"\ufeff\n{array}\n") == dict(enumerate(map(parse_line, texts), 1))


def test_an_array_is_read_up_to_its_limit(read, monkeypatch):
    array = f"[\n{line('a')}]"
    monkeypatch.setattr(reading, "MAX_ARRAY_CHARS", len(array))
    assert list(read(array)) == [1]
    with pytest.raises(InvalidInput, match="one JSON array of more than"):
        read(f"{array} ")


def test_a_line_is_the_same_as_pandas_and_azure_write_it():
    plain = parse_line(line("a"))
    for text in (line("a").replace("100", "100.0"), line("a", url="/chat/completions")):
        assert parse_line(text).identity == plain.identity
        assert json.dumps(parse_line(text).call.input) == json.dumps(plain.call.input)


def test_a_float_seed_stays_in_the_identity_that_earlier_releases_gave_its_line():
    text = line("a").replace('"max_tokens"', '"seed": 1.0, "max_tokens"')
    assert b'"seed": 1.0' in parse_line(text).identity


def test_blank_lines_count_towards_a_lines_number(read):
    assert list(read(f"\r\n{line('a')}\r\n\r\nnonsense\r\n")) == [2, 4]


def test_a_line_is_the_same_however_its_json_is_laid_out():
    body = {"max_tokens": 100, "messages": [{"content": "x", "role": "user"}], "model": "chat"}
    identity = parse_line(line("a", "x")).identity
    assert parse_line(line("a", body=body | {"seed": None}, method="post")).identity == identity
    assert parse_line(line("a", "y")).identity != identity
    assert parse_line(line("b", "x")).identity != identity


@pytest.mark.parametrize(
    ("text", "code", "said"),
    [
        ('{"custom_id": "a",}', "invalid_json", "column 19"),
        ("[1]", "invalid_json", "not an object"),
        ("[" * 5000, "invalid_json", "nested too deeply"),
        (line("a", "\ud83d"), "invalid_json", "half of a surrogate pair"),
        (line("a").replace("100", "NaN"), "invalid_json", "NaN or Infinity at `body.max_tokens`"),
        (line("a").replace("100", "50.5"), "invalid_request", "`max_tokens` must be a whole"),
        ("[" + "[]," * 100_000 + "0]", "line_too_large", "100,000 JSON arrays and objects"),
        (line(7), "invalid_custom_id", "in quotes"),
        (line("x" * 1025), "invalid_custom_id", "1,024"),
        (line("a", method="GET"), "invalid_method", "POST"),
        (line("a", url="/v1/completions"), "invalid_url", "/v1/responses"),
        (line("a", url=["x"]), "invalid_url", "/v1/responses"),
        (line("a", body={"input": "x"}), "invalid_request", "`model`"),
        (line("a").replace('"max_tokens": 100', '"stream": true'), "invalid_request", "`stream`"),
        (line("a").replace('"max_tokens": 100', '"top_p": 1e999'), "invalid_", "JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_says_what_is_wrong_with_it(text, code, said):
    problem = parse_line(text).problem
    assert problem.code.startswith(code)
    assert said in problem.message


def test_bytes_that_are_not_utf8_spoil_only_their_line(read):
    parsed = read(line("a").replace("about", "café").encode("latin-1") + b"\n" + line("b").encode())
    assert "not UTF-8" in parsed[1].problem.message
    assert isinstance(parsed[2], LineRequest)


def test_a_line_past_the_limit_is_passed_over(read, monkeypatch):
    monkeypatch.setattr(reading, "MAX_LINE_CHARS", len(line("a")))
    parsed = read("\n".join([line("a"), line("a") + " ", "x" * 1000, line("b")]))
    assert [type(each) for each in parsed.values()] == [LineRequest, BadLine, BadLine, LineRequest]
    assert parsed[3].problem.code == "line_too_large"


def test_a_file_has_at_most_fifty_thousand_lines(read):
    assert len(read("1\n\n" * 50_000)) == 50_000
    with pytest.raises(InvalidInput, match="more than 50,000 lines"):
        read("1\n" * 50_001)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"\xef\xbb\xbf\n \n", "empty"),
        (line("a").encode("utf-16"), "UTF-16"),
        (json.dumps(json.loads(line("a")), indent=2), "indented JSON"),
        (f"[\n{line('a')},\n", "not JSON: EOF .* at line 3"),
    ],
    ids=["empty", "wide", "indented", "cut"],
)
def test_a_file_that_is_no_batch_is_rejected_whole(read, content, said):
    with pytest.raises(InvalidInput, match=said):
        read(content)


@settings(derandomize=True, deadline=None)
@given(
    st.integers(1, PER_MODEL + 1),
    st.dictionaries(st.integers(1, 9), st.integers(0, PER_PROVIDER + 9), min_size=1, max_size=3),
    st.integers(0, PER_MODEL),
)
def test_providers_get_whole_batches_within_their_room_until_the_last_lines(waiting, loads, room):
    dealt = Counter(assign_providers(waiting, loads, room))
    assert dealt.total() <= min(waiting, room)
    assert all(loads[provider] + count <= PER_PROVIDER for provider, count in dealt.items())
    if waiting > room:
        assert all(count % 64 == 0 for count in dealt.values())
    assert bool(dealt) == (room >= 64 and min(loads.values()) <= PER_PROVIDER - 64)


def test_the_last_lines_are_shared_evenly():
    assert Counter(assign_providers(100, {1: 0, 2: 0}, PER_MODEL)) == {1: 50, 2: 50}
