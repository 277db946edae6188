"""What expressions mean, by values worked out with nothing but Python."""

from random import Random

import eth_abi
import pytest

from piecework.conditions import (
    Evaluator,
    Fault,
    Missing,
    Mode,
    ReadRequest,
    describe,
    explain,
    format_value,
)
from piecework.protocol.ids import keccak
from tests.conditions.jobs import (
    ACCOUNT,
    NOW,
    OTHER,
    OWNER,
    WALLET,
    Always,
    definition,
    error_of,
    reading,
    run,
    start_values,
    word,
)

MAX = 2**256 - 1
JOB = "0x" + "12" * 32
VARS = {"u": reading(), "i": reading("int256"), "low": "100e6", "rate": "1.5", "symbol": "USDC"}


def value(text, returned=7):
    made = run({"vars": VARS | {"result": {"start": f"={text}"}}}, Always(word(returned)))
    return format_value(start_values(made)[0], made.definition.variables[0].type)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("4000e6", "4000000000"),
        ("123456789012345678.9e18 + 1", "123456789012345678900000000000000001"),
        ("0.1 + 0.2 == 0.3", "true"),
        (f"{MAX} == 2**256 - 1 == 0x{'f' * 64}", "true"),
        (f"-{2**255}", str(-(2**255))),
        ("0b11 + 0xff_ff + 1_000", "66538"),
        ("u // 2 + u % 2 * 10", "13"),
        ("-i // 2", "-4"),
        ("-i % 2", "1"),
        ("i % -2", "-1"),
        ("i - low", "-99999993"),
        ("u / 2", "3.5"),
        ("-i / 3", "-2.333333333333333333"),
        (f"{MAX} / {MAX}", "1"),
        ("u * rate", "10.5"),
        ("7.5 // 2 + 7.5 % 2", "4.5"),
        ("floor(-i / 2)", "-4"),
        ("ceil(-i / 2)", "-3"),
        ("int(-i / 2)", "-3"),
        ("floor(u * rate) + u", "17"),
        ("ceil(u * rate) + i", "18"),
        ("abs(-i) + abs(-2)", "9"),
        ("min(u, 9, 3) + max(u, 2)", "10"),
        ("max(i, -1) > min(1, 2)", "true"),
        ("sqrt(u)", "2"),
        (f"sqrt({MAX})", str(2**128 - 1)),
        ("sqrt(decimal(2))", "1.414213562373095048"),
        ("sqrt(2) > 1.41 and ceil(sqrt(u)) == 3", "true"),
        ("1 if u > 7 else -1", "-1"),
        ("1 < u <= 7 != 8", "true"),
        ("not u < 7 and true or False", "true"),
        ('symbol == "USDC" and "SD" in symbol and "é" not in symbol', "true"),
        ('symbol.startswith("US") and not symbol.endswith("US")', "true"),
        ('"a\\n" if False else "$"', '"$"'),
        (f'owner == {OWNER} and account == "{ACCOUNT}"', "true"),
        ("now + block + runs", str(NOW + 100)),
        ('time("2027-01-15T09:00+01:00") == time("2027-01-15T08:00Z") == now', "true"),
        ("True or u // 0 > 0", "true"),
        ("False and u // 0 > 0", "false"),
        ("1 if True else u // 0", "1"),
    ],
)
def test_an_expression_has_its_exact_value(text, expected):
    assert value(text) == expected


@pytest.mark.parametrize(
    ("text", "returned", "fault"),
    [
        ("u + 1", MAX, "Overflow"),
        (f"{MAX} + 1", 0, "Overflow"),
        ("u - 8", 7, "Overflow"),
        ("abs(i)", -(2**255), "Overflow"),
        ("i // -1", -(2**255), "Overflow"),
        ("uint(i)", -1, "Overflow"),
        ("int(u)", 2**255, "Overflow"),
        ("decimal(u)", 2**200, "Overflow"),
        ("sqrt(i)", -1, "Overflow"),
        ("1 // 0", 0, "DivisionByZero"),
        ("not 1 / u > 0", 0, "DivisionByZero"),
        ("1 % u > 0 or True", 0, "DivisionByZero"),
    ],
)
def test_what_cannot_be_computed_is_a_fault_and_never_a_value(text, returned, fault):
    with pytest.raises(Fault) as caught:
        value(text, returned)
    assert caught.value.name == fault


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("u", "Expected a bool, not a uint"),
        ("u and True", "Expected a bool"),
        ("lwo > 1", "Did you mean `low`?"),
        ("u < i", "Convert one with int() or uint()"),
        ("u > -1", "never negative"),
        ("-u < 0", "never negative"),
        ("i < 2**255", "does not fit in an int"),
        (f"u < {MAX + 1}", "does not fit in a uint"),
        ("u < 1e999", "256 bits"),
        ("u < 9**9**9", "256 bits"),
        ("u ** 2 > 1", "constants only"),
        ("rate > 1e-19", "18 places"),
        ("u == owner", "mixes an address with a uint"),
        ("u == True", "mixes a bool with a uint"),
        ('symbol + "a" == "b"', "takes numbers"),
        ("symbol == 1", "Expected a"),
        ("owner < account", "takes numbers"),
        ("u in symbol", "Expected a string"),
        (f"owner == {WALLET.replace('C5', 'c5')}", "wrong checksum"),
        (f"owner == {WALLET[:-1]}", "Expected an address"),
        (f'symbol == "{"a" * 513}"', "512 bytes"),
        ("u > 1 && u < 5", "Write `and`"),
        ("u = 1", "Compare with =="),
        ("now > 2h", "2 * 3600"),
        ("u > 1,000", "no commas"),
        ("True] + [True", "one expression"),
        ("u > $low", "not in `params`"),
        ("u & 1 == 1", "'u & 1' is not supported"),
        ("__import__('os').system('true')", "not supported"),
        ("flor(rate) > 1", "`floor`?"),
        ("min(u) > 1", "two or more"),
        ("abs(u, u) > 1", "one value"),
        ("now > time(u)", "date in quotes"),
        ('now > time("31/01/2027")', "not a date"),
        (f'job("{JOB}")', "needs a field"),
        (f'job("{JOB}").setled', "`settled`?"),
        ('job("0x12").settled', "32 bytes"),
        (f'job("{JOB}").state == "done"', "open, claimed, settled, cancelled"),
        ("(" * 300 + "True" + ")" * 300, "nested more than"),
        ("not " * 900 + "True", "nested more than"),
        ("u" + "+u" * 1_900 + ">0", "nested more than"),
        ("True or " * 600 + "True", "4,000 characters"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_expression_is_rejected_with_its_cause(text, cause):
    error = error_of({"vars": VARS, "when": text})

    assert (error.path, cause in error.cause) == ("when", True), error


def test_a_long_chain_of_an_unsupported_operator_is_rejected_for_either_fault():
    # Which is met first depends on Python's recursion limit, which importing the EVM raises.
    cause = error_of({"vars": VARS, "when": "u" + "&u" * 1_900}).cause

    assert "not supported" in cause or "nested more than" in cause


def test_names_that_double_each_other_are_stopped():
    variables = {"v0": "=now"} | {f"v{n}": f"=v{n - 1} + v{n - 1}" for n in range(1, 100)}

    assert "500 terms" in error_of({"vars": variables}).cause


def test_nesting_through_variables_further_down_is_stopped():
    variables = {f"v{n}": f"={'abs(' * 90}v{n + 1}{')' * 90}" for n in range(100)}

    assert "nested more than" in error_of({"vars": variables | {"v100": 1}}).cause


def test_a_variable_may_share_its_name_with_a_function():
    keys = {"vars": {"balance": 5, "min": 6}, "when": "min(balance, min) < balance(owner)"}

    assert run(keys, Always(word(6))).choose() == 0


def test_a_computed_argument_that_is_too_wide_is_a_fault():
    call = {"to": OTHER, "function": "f(uint8,int8)", "args": ["=i", "=-i"]}
    keys = {"vars": VARS, "calls": [call]}

    assert run(keys, Always(word(128))).calls(0)[0][2][4:] == word(128) + word(-128)
    for returned in (129, -1):
        with pytest.raises(Fault, match="does not fit"):
            run(keys, Always(word(returned))).calls(0)


def test_a_fault_does_not_fall_through_to_a_later_execution():
    calls = [{"to": OTHER, "data": "0x"}]
    executions = [{"when": "u > 7", "calls": calls}, {"calls": calls}]
    keys = {"vars": VARS, "calls": None, "executions": executions}

    assert [run(keys, Always(word(u))).choose() for u in (8, 7)] == [0, 1]
    for returned, reason in [(None, "reverts"), (b"", "a contract?"), (bytes(31), "no uint")]:
        with pytest.raises(Fault, match=f"the read u .*{reason}"):
            run(keys, Always(returned)).choose()


def test_a_run_asks_for_each_read_when_it_comes_to_it_and_for_no_other():
    variables = {
        "pool": reading("address"),
        "quote": {"read": "=pool", "function": "quote()(uint256)", "simulate": True},
        "never": reading("bool", function="never()(bool)"),
    }
    first = ReadRequest(Mode.STATIC, OTHER, keccak(b"get()")[:4], 300_000)
    second = ReadRequest(Mode.SIMULATE, OWNER, keccak(b"quote()")[:4], 1_000_000, ACCOUNT)
    results = {}
    made = run({"vars": variables, "when": "quote > 0 or never"}, results)

    for request, returned in [(first, int(OWNER, 16)), (second, 1)]:
        with pytest.raises(Missing) as missing:
            made.choose()
        assert missing.value.request == request
        results[request] = word(returned)
    assert (made.choose(), made.requests) == (0, {first, second})
    assert (made.wake_at, made.uses_block) == (None, False)


def test_an_outside_value_is_asked_for_and_must_be_of_its_type():
    source = {"url": "https://a.example", "path": "ok", "signer": WALLET, "max_age": 60}
    keys = {"vars": {"ok": source | {"type": "bool"}}, "when": "ok"}

    with pytest.raises(Missing) as missing:
        run(keys).choose()
    assert (missing.value.request, missing.value.outside) == (None, 0)
    assert run(keys, outside={0: word(1)}).choose() == 0
    for given in (None, word(2), b"\1"):
        with pytest.raises(Fault, match="no usable outside value"):
            run(keys, outside={0: given}).choose()


@pytest.mark.parametrize(
    ("when", "wait"),
    [
        (f"now >= {NOW + 500}", 500),
        ("now - u >= 3600", 3_000),
        ("u + 3600 <= now", 3_000),
        ("(now - u) * 7 > 7001", 401),
        ("now - (u + 1000) > 5", 400),
        ("u + 1000 - now < 5", 395),
        ("now - u < 5", None),
        ("u == 0 and now > u", None),
        ("now % 60 == 5", 1),
    ],
)
def test_a_job_that_waits_for_a_time_says_when_to_look_again(when, wait):
    made = run({"vars": VARS, "when": when}, Always(word(NOW - 600)))

    assert verdict(made) != 0
    assert made.wake_at == (wait and NOW + wait)


def verdict(made):
    try:
        return made.choose()
    except Fault as fault:
        return fault.name


def test_nothing_changes_before_the_time_to_look_again():
    random, slept = Random(4), 0

    def term(depth):
        if not depth:
            number = random.choice([random.randrange(90), random.randrange(90), MAX - 30])
            return random.choice(["now", "now", "u", f"uint({number})", f"uint({number})"])
        operator = random.choice(["+", "+", "-", "-", "*", "//"])
        return f"({term(random.randrange(depth))} {operator} {term(random.randrange(depth))})"

    for _ in range(300):
        when = f"{term(2)} {random.choice(['<', '<=', '==', '!=', '>'])} {term(2)}"
        first = run({"vars": {"u": reading()}, "when": when}, Always(word(25)), now=10)
        before, wake_at = verdict(first), min(first.wake_at or 70, 70)
        for now in range(11, wake_at):
            later = Evaluator(first.definition, first.context._replace(now=now), Always(word(25)))
            assert verdict(later) == before, (when, now)
        slept += 11 < wake_at < 70
    assert slept > 20


def test_a_run_says_that_it_looked_at_the_block_number():
    made = run({"when": "block > 100"})

    assert (made.choose(), made.uses_block, made.wake_at) == (None, True, None)


@pytest.mark.parametrize(
    "text",
    [
        "true",
        "u - (now - 1) * 2 > 3 - u - (1 - u) and (i < -5 or not i % 2 == 0)",
        "u / 3 <= 1.5 or -0.25 * decimal(i) > decimal(u) + 2.5",
        "(1 if u > 0 else u) + uint(i) == min(u, sqrt(u))",
        "floor(i / 2) == abs(int(u)) and (u > 1) == (i > 1)",
        f"balance({OTHER}) > balance(owner) and owner != {OTHER}",
        f"job({JOB}).settled or job({JOB}).provider == 2",
        'name.startswith("a\\u001b") or "é" in name',
    ],
)
def test_a_decoded_condition_reads_as_it_was_written(text):
    job = definition({"vars": VARS | {"name": reading("string")}, "when": text})

    assert describe(job)[0].text == text


def test_an_explanation_gives_each_clause_with_its_present_values():
    variables = {"i": reading("int256"), "paid": {"start": "0.5"}, "name": reading("string")}
    keys = {"vars": variables, "when": 'i < 0 and paid > 2 and name == ""'}
    keys["stop_when"] = "runs < 1"
    when, stop_when = explain(run(keys, Always(word(-3)), variables=[15 * 10**17]))

    assert [(c.text, c.holds, c.error, c.values) for c in when.clauses] == [
        ("i < 0", True, None, {"i": "-3"}),
        ("paid > 2", False, None, {"paid": "1.5"}),
        ('name == ""', None, "the read name returns no string", {"name": "(ReadFailed)"}),
    ]
    assert (when.title, when.holds, when.error) == ("when", False, None)
    assert (stop_when.title, stop_when.holds) == ("stop_when", True)


def test_a_string_from_the_chain_is_shown_whole_and_cannot_drive_a_terminal():
    returned = Always(eth_abi.encode(["bytes"], [b"\x1b[2J\xc2\x9b\xff" + b"a" * 40]))
    (when,) = explain(run({"vars": {"name": reading("string")}, "when": 'name == ""'}, returned))

    assert when.clauses[0].values == {"name": '"\\u001b[2J\\x9b\ufffd' + "a" * 40 + '"'}
