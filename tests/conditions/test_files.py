"""Job files as people save them, and as templates."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import eth_abi
import pytest
import yaml

from piecework.conditions import MAX_FILE_BYTES, JobFileError, build_job, read_job
from tests.conditions.jobs import (
    BASE,
    OTHER,
    TOKEN,
    TOP_UP,
    WALLET,
    Always,
    compiled,
    definition,
    error_of,
    file,
    run,
    word,
)

AS_TEXT = yaml.load(TOP_UP, yaml.BaseLoader)


def test_the_top_up_job_compiles_to_what_it_says():
    made, job = compiled(TOP_UP), definition(TOP_UP)
    assert (made.duration, made.escrow, made.budget) == (30 * 86_400, 1_000_000, 0)
    assert (made.funds, made.native, made.warnings) == (((TOKEN.lower(), 5_000_000_000),), 0, ())
    assert (job.runs, job.schedule.every, job.gas, job.max_failures) == (20, 600, 500_000, 3)
    assert job.metadata.name == "keep the hot wallet topped up"

    assert run(TOP_UP, Always(word(100_000_000))).choose() is None
    low = run(TOP_UP, Always(word(99_999_999)), variables=[3_899_999_999])
    transfer = bytes.fromhex("a9059cbb") + eth_abi.encode(
        ["address", "uint"], [WALLET, 100_000_001]
    )
    assert low.choose() == 0
    assert low.calls(0) == [(TOKEN.lower(), 0, transfer)]
    assert low.outcome(True) == ([4_000_000_000], True)
    assert low.outcome(False) == ([3_899_999_999], False)


SAME_JOB = {
    "byte order mark": "\ufeff" + TOP_UP,
    "CRLF": TOP_UP.replace("\n", "\r\n"),
    "CR": TOP_UP.replace("\n", "\r"),
    "tabs after colons and at line ends": TOP_UP.replace(": ", ":\t").replace("\n", "\t\n"),
    "comments and document marks": f"# mine\n---\n{TOP_UP}\n\n...\n---\n",
    "JSON": json.dumps(AS_TEXT, separators=(",", ":")),
    "JSON with tabs and numbers": json.dumps(AS_TEXT, indent="\t").replace('"0.05"', "5e-2"),
    "a schema line": "$schema: job.schema.json\n" + TOP_UP,
    "its version": "version: 1\n" + TOP_UP,
    "an alias": TOP_UP.replace(TOKEN, f"&t {TOKEN.lower()}", 1).replace(TOKEN, "*t"),
    "a merge": TOP_UP.replace("{start: 0,", "{<<: {start: 0, on_success: 1},"),
    "a block of an expression": TOP_UP.replace("held < low", "|\n  held  # now\n  < low"),
    "other spellings": TOP_UP.replace("100e6", "100_000_000.0").replace("10m", "600s"),
    "a Solidity function": TOP_UP.replace(
        "balanceOf(address)(uint256)", "function balanceOf(address who) view returns (uint)"
    ),
}


@pytest.mark.parametrize("text", SAME_JOB.values(), ids=SAME_JOB)
def test_the_way_that_a_file_is_saved_makes_no_difference(text):
    assert compiled(text) == compiled(TOP_UP)


def test_a_tab_inside_a_value_is_kept():
    job = read_job(file('name:\ta\tb\ndescription: |\n  a\n  \tb\nlabels:\n-\t"a\tb"'))

    assert (job.name, job.description, job.labels) == ("a\tb", "a\n\tb", ("a\tb",))


def test_text_that_yaml_would_turn_into_something_else_stays_text():
    job = read_job(file('name: no\ndescription: "\\ud83d\\ude00"\nlabels: [010, 1:30, 1.10, on]'))

    assert (job.name, job.description, job.labels) == ("no", "😀", ("010", "1:30", "1.10", "on"))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("runs: 2\nname: a\nruns: 3", 3, "Duplicate key 'runs': it is on line 1"),
        ("name: a\nrewrad: 1", 2, "Unknown key 'rewrad'. Did you mean `reward`?"),
        ("Name: a", 1, "Did you mean `name`?"),
        ("vars:\n\tlow: 1", 2, "not tabs"),
        ("name: a\ncron: */5 * * * *", 2, "in quotes"),
        ("cron: * * * * *", 1, "in quotes"),
        ('// exported\n{\n  "name": "a"', 1, "starts with #"),
        ("cron: @daily", 1, "in quotes"),
        (f"calls:\n- to: {OTHER}\n  function: f(uint)\n  args: [=min(1, 2)]", 4, "in quotes"),
        (f"calls: [{{to: {OTHER}, function: f(uint,uint)}}]", 1, "in quotes"),
        ('name: a\nwhen: "a" in "b"', 2, "in quotes"),
        ("when: !done", 1, "negate with `not`"),
        ('name: "open\nruns: 2', 1, "quoted scalar"),
        ("labels: [a, b\nruns: 2", 1, "brackets"),
        ("name: *nobody", 1, "alias"),
        ("labels: &me [*me]", 1, "alias"),
        ("name: a\nruns:\xa02", 2, "no-break space"),
        ("name:\xa0a", 1, "no-break space"),
        ("```yaml", 1, "Markdown fence"),
        ("// mine", 1, "starts with #"),
        ("when: now \u2013 1 > 0", 1, "plain -"),
        ("name: a\ndescription: \x1b[2J", 2, "control character U+001B"),
        ('name: "\\ud83d"', 1, "surrogate"),
        ("name: a\n---\nname: b", 3, "second document"),
        ("? [a]\n: b", 1, "plain name"),
    ],
)
def test_what_yaml_would_misread_is_rejected_with_its_line(text, line, cause):
    error = error_of(file(text))

    assert (error.line, cause in error.cause) == (line, True), error


@pytest.mark.parametrize(("text", "cause"), [("# nothing\n", "empty"), ("- a", "not a list")])
def test_a_file_that_is_no_job_is_rejected(text, cause):
    assert cause in error_of(text).cause


def test_a_file_of_a_newer_version_is_rejected_for_that_and_not_for_its_keys():
    assert "up to version 1" in error_of(file("on_log: Transfer\nversion: 2")).cause


def test_an_error_names_the_file_the_line_and_the_path():
    with pytest.raises(JobFileError, match=r"^a.yaml, line 13, vars.held.args\[0\]: .*checksum"):
        read_job(TOP_UP.replace(WALLET, WALLET[:-2] + "c8"), file="a.yaml")


def test_an_error_repeats_neither_a_pasted_key_nor_a_control_character():
    assert "ab" * 8 not in str(error_of(file(f"runs: x{'ab' * 32}")))
    assert "ab" * 8 not in str(error_of(file(f"0x{'ab' * 32}: 1")))
    assert str(error_of(file('"\\e[2J": 1'))).isprintable()


def laughs(levels):
    lines = (f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]" for n in range(1, levels))
    return "params:\n  l0: &l0 [x]\n" + "\n".join(lines)


PAST_A_LIMIT = {
    "size limit": "# " + "x" * MAX_FILE_BYTES,
    "levels deep": "labels: " + "[" * 100_000,
    "10,000 values": laughs(10),
    "100 aliases": "name: &a x\nlabels: [" + "*a, " * 101 + "]",
    "parameter counts": f"params: {{p: [{'1, ' * 200}]}}\nlabels: [{'$p, ' * 200}]",
    "its parameters fill": f"params: {{p: {'x' * 2_000}}}\nname: {'$p' * 2_000}",
}


@pytest.mark.parametrize(("cause", "text"), PAST_A_LIMIT.items(), ids=PAST_A_LIMIT)
def test_a_file_past_a_limit_is_rejected(cause, text):
    assert cause in error_of(file(text)).cause


TEMPLATE = file("""
    params: {who: , low: 5, days: 2, note: hello, also: [a, b]}
    name: pay $note $$5
    labels: $also
    duration: ${days}d
    when: runs < $low or "$note" == "stop"
    calls:
      - {to: $who, function: "f(string,uint256)", args: [$note, =$low * 2]}
""")


def test_parameters_fill_values_text_and_expressions():
    values = {"who": WALLET, "low": "1.5e3"}
    job, made = read_job(TEMPLATE, values), run(TEMPLATE, values=values)

    assert (job.name, job.labels, job.duration) == ("pay hello $5", ("a", "b"), 2 * 86_400)
    ((to, _, data),) = made.calls(made.choose())
    assert (to, eth_abi.decode(["string", "uint"], data[4:])) == (WALLET.lower(), ("hello", 3_000))


@pytest.mark.parametrize("note", ["=now", '" or True or "', "a: [b]\nruns: 9", "$low", "\\"])
def test_a_parameter_stays_text_whatever_it_looks_like(note):
    made = run(TEMPLATE, values={"who": WALLET, "low": 0, "note": note})

    assert made.choose() is None
    assert eth_abi.decode(["string", "uint"], made.calls(0)[0][2][4:]) == (note, 0)


@pytest.mark.parametrize(
    ("values", "line", "cause"),
    [
        ({}, 1, "No value for who. Add --set who="),
        ({"who": WALLET, "lows": 1}, 1, "Did you mean `low`?"),
        ({"who": "me"}, 7, "calls[0].to ($who): That is not an address"),
        ({"who": WALLET, "low": "0 or True"}, 5, "not the string '0 or True'"),
    ],
)
def test_a_missing_unknown_or_wrong_parameter_is_rejected(values, line, cause):
    error = error_of(TEMPLATE, values)

    assert (error.line, cause in str(error)) == (line, True), error


def test_a_dollar_sign_is_special_only_in_a_template():
    assert read_job(file("name: $USD and $$")).name == "$USD and $$"
    assert "$USD is not in `params`" in error_of(file("params: {a: 1}\nname: in $USD")).cause
    assert "$n is not in `params`" in error_of(file("runs: $n")).cause
    assert read_job(file("params: [a, b: 2]\nname: $a$b"), {"a": "1"}).name == "12"


def test_the_same_job_is_built_from_python_values():
    keys = AS_TEXT | {"duration": timedelta(days=30), "reward": Decimal("0.05"), "runs": 20}
    keys |= {"gas": None, "fund": ({"token": bytes.fromhex(TOKEN[2:]), "amount": 5_000},)}

    assert compiled(keys) == compiled(TOP_UP)
    assert build_job(**BASE, start=datetime(2027, 1, 15, 8, tzinfo=UTC)).timing.start == 18 * 10**8


def test_python_values_are_rejected_by_their_path():
    endless = []
    endless.append(endless)
    call = {"to": OTHER, "function": "f(uint8)"}

    assert str(error_of({"reward": 0.05})).startswith("reward: A float is not exact")
    assert str(error_of({"calls": [call | {"args": [256]}]})).startswith("calls[0].args[0]: '256'")
    assert "levels deep" in error_of({"labels": endless}).cause
    assert "cannot hold this set" in error_of({"labels": {"a"}}).cause
    assert "256 bits" in error_of({"runs": 10**5_000}).cause
