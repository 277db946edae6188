"""Definitions from untrusted owners."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from piecework.conditions import (
    BadDefinition,
    Context,
    Evaluator,
    Fault,
    Metadata,
    decode,
    decode_metadata,
    describe_schedule,
    due_time,
    explain,
    next_due,
)
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.encoding.metadata import encode_metadata
from piecework.conditions.program import Op, Term
from tests.conditions.jobs import (
    ACCOUNT,
    NOW,
    OTHER,
    OWNER,
    WALLET,
    Always,
    compiled,
    definition,
    reading,
    start_values,
    word,
)

SOURCE = {"url": "https://a.example", "path": "a", "signer": WALLET, "max_age": 60}
EVERYTHING = {
    "name": "é",
    "labels": ["a"],
    "runs": 3,
    "cron": "0 9 * * 1",
    "timezone": "America/Lima",
    "keepers": [WALLET],
    "vars": {
        "x": reading("int256", fresh=True),
        "y": reading(function="f(int8)(string)", args=["=x"]),
        "o": SOURCE | {"type": "decimal"},
        "s": {"start": "-1", "on_success": "s * x", "on_error": "abs(s) if s < 0 else 2"},
    },
    "when": 'x / 2 > o or "a" in y and not balance(owner) > now',
    "calls": [
        {"to": OTHER, "function": "f(int256)(uint256)", "args": ["=s"], "save": "z", "expect": 1},
        {"to": "=owner", "value": "=z"},
    ],
    "until": "runs > 1",
    "stop_when": "block > 5",
}
PLAIN = definition({"vars": {"x": reading()}})


def test_decoding_and_encoding_undo_each_other():
    made = compiled(EVERYTHING)
    job = decode(made.definition, made.metadata)

    assert encode(job) == made.definition
    assert decode(made.definition, encode_metadata(job)) == job
    assert job.metadata == decode_metadata(made.metadata) == Metadata("é", "", ("a",))


def use_in_every_way(job):
    context = Context(NOW, 1, 0, OWNER, ACCOUNT, [1] * len(job.variables))
    run = Evaluator(job, context, Always(word(32) + word(1) + word(2)), Always(word(1)))
    describe_schedule(job.schedule)
    due_time(job.schedule, NOW - 10**6, 0, NOW)
    next_due(job.schedule, NOW, 0, NOW)
    explain(run)
    acts = [run.choose, run.should_stop, lambda: start_values(run), lambda: run.outcome(False)]
    acts += [run.resolver_check] * bool(job.resolver)
    for act in [*acts, *(lambda i=i: run.calls(i) for i in range(len(job.executions)))]:
        with suppress(Fault):
            act()


def test_a_damaged_definition_is_rejected_or_else_safe_to_use():
    made, random, seen = compiled(EVERYTHING), Random(5), Counter()
    for _ in range(1_500):
        data = bytearray(made.definition[: random.choice([None] * 9 + [random.randrange(500)])])
        for _ in range(random.randint(1, 3) if data else 0):
            data[random.randrange(len(data))] = random.randrange(random.choice([4, 0x43, 256]))
        try:
            job = decode(bytes(data), made.metadata)
        except BadDefinition:
            seen["rejected"] += 1
        else:
            use_in_every_way(job)
            seen["used"] += 1
    assert min(seen["rejected"], seen["used"]) > 300


def with_until(code):
    data = encode(PLAIN)
    return data[:26] + len(data).to_bytes(2) + data[28:] + code


def chained_reads(count, first):
    """Each read looks twice at the one before it, so the last stands for a huge tree."""
    before = [first, *(Term(Op.READ, (), index) for index in range(count - 1))]
    reads = (replace(PLAIN.reads[0], program=(Term(Op.OR, (term, term)),)) for term in before)
    return encode(replace(PLAIN, reads=tuple(reads), until=Term(Op.READ, (), count - 1)))


def shared_calls():
    data = encode(replace(PLAIN, executions=(replace(PLAIN.executions[0], when=None),)))
    calls = b"\x40" + data[-19:-9] * 64
    executions = b"\x10" + (bytes(6) + len(data).to_bytes(2)) * 16
    return data[:24] + (len(data) + len(calls)).to_bytes(2) + data[26:] + calls + executions


def nested_branches(depth):
    return b"".join(b"\1\0\x09" + (5 * n + 2).to_bytes(2) for n in range(depth)[::-1]) + b"\1\0\0"


HOSTILE = {
    "ends in the middle": b"",
    "over 8,192 bytes": bytes(8_193),
    "version 2": b"\2" + encode(PLAIN)[1:],
    "empty stack": with_until(b"\x30\0"),
    "leaves 2 words": with_until(b"\1\0\1\0\0"),
    "unknown or misplaced": with_until(b"\1\0\x07\0\0\0"),
    "unknown variable": with_until(b"\3\0\0"),
    "unknown read": with_until(b"\4\1\0"),
    "more than 64 values": with_until(b"\1\0" * 65 + b"\x30" * 64 + b"\0"),
    "nested more than": with_until(b"\1\0" + b"\x10" * 7_000 + b"\0"),
    "nested too deep": with_until(nested_branches(1_500)),
    "deep with its reads": chained_reads(2, Term(Op.READ, (), 1)),
    "same bytes too many times": shared_calls(),
    "13,000,000 gas": encode(replace(PLAIN, gas=2**32 - 1)),
}


@pytest.mark.parametrize(("cause", "data"), HOSTILE.items(), ids=HOSTILE)
def test_a_hostile_definition_is_rejected_with_its_cause(cause, data):
    with pytest.raises(BadDefinition, match=cause):
        decode(data)


@pytest.mark.parametrize(
    "data",
    [
        with_until(b"\1\0" * 64 + b"\x30" * 63 + b"\0"),
        with_until(b"\1\0" + b"\x11" * 145 + b"\0"),
        with_until(b"\1\0" + b"\x12" * 145 + b"\0"),
        with_until(nested_branches(145)),
        chained_reads(32, Term(Op.PUSH, (), 0)),
    ],
    ids=["widest", "deepest", "most calls", "most branches", "longest chain of reads"],
)
def test_the_most_that_is_accepted_can_be_evaluated_and_explained(data):
    job = decode(data)
    job = replace(job, stop_when=job.until)
    run = Evaluator(job, Context(NOW, 1, 0, OWNER, ACCOUNT), Always(word(0)))

    assert explain(run)[1].holds is False


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"\xff\0",
        b"[" * 8_000,
        b"9" * 8_000,
        b'{"version":2,"name":"a"}',
        b'{"version":1,"name":1}',
    ],
    ids=lambda data: repr(data[:24]),
)
def test_metadata_that_cannot_be_read_is_empty(data):
    assert decode_metadata(data) == Metadata()
    assert decode(encode(PLAIN), data).reads[0].name == "read_0"


def test_metadata_cannot_put_anything_but_a_name_into_a_condition():
    notes = {"version": 1, "name": "a\0", "reads": [["x or \x1b", "string"]]}
    job = decode(encode(PLAIN), json.dumps(notes).encode())

    assert (job.metadata.name, job.reads[0].name, job.reads[0].type) == (
        "a\ufffd",
        "read_0",
        "uint",
    )
