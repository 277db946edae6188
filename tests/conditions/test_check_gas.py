"""Whatever the compiler accepts has enough `checkGas`.

The allowance is a sum, so each instruction is held to its own share of it, and then whole jobs
that are at the limits are run.
"""

from dataclasses import replace

import boa
import eth_abi
import pytest

from piecework.conditions import build_job
from piecework.conditions.arithmetic import BINARY, COMPARISONS, ON_TEXT, UNARY
from piecework.conditions.check_gas import gas_overhead
from piecework.conditions.definition import (
    MAX_CALLDATA,
    MAX_CALLS,
    MAX_KEEPERS,
    MAX_RETURN_DATA,
    MAX_STATE,
)
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.program import MAX_TEXT, Op, Term
from tests.conditions.engine import KEEPER, OWNER, planted, returning
from tests.conditions.jobs import ACCOUNT, BASE, NOW, definition
from tests.contracts.evm import Reverted

PLAIN = definition({})
_UNTIL = slice(26, 28)
# An account, its code, a target and its delegate, which this EVM may have left warm.
COLD_ACCESSES = 4 * 2_600


def push(number):
    return Term(Op.PUSH, (), number % 2**256)


def text(letter, length=MAX_TEXT):
    return Term(Op.TEXT, (), letter * length)


def costliest(op):
    """The instruction on the operands that take its longest paths."""
    if op in ON_TEXT:
        pairs = [(text(b"a"), text(b"b", length)) for length in (1, 33, MAX_TEXT)]
        return [Term(op, pair[::-1] if op is Op.CONTAINS else pair) for pair in pairs]
    if op in UNARY:
        return [Term(op, (push(number),)) for number in (-(2**190), 2**196, -1)]
    pairs = [(-(2**150), 2**150 + 1), (2**250, 2**100 + 1), (3, 2)]
    return [Term(op, tuple(map(push, pair))) for pair in pairs]


TERMS = {op.name: costliest(op) for op in (*UNARY, *BINARY, *COMPARISONS, *ON_TEXT)} | {
    "TEXT": [text(b"a", length) for length in (0, 31, 32, MAX_TEXT)],
    "ENV": [Term(Op.ENV, (), which) for which in range(5)],
    "FIT": [Term(op, (push(1),), 255) for op in (Op.FIT, Op.SFIT)],
    "AND, OR": [Term(Op.AND, (push(1), push(1))), Term(Op.OR, (push(0), push(1)))],
    "UNLESS": [Term(Op.UNLESS, (push(test), push(1), push(1))) for test in (0, 1)],
}


def used(engine, term, job=PLAIN, account=ACCOUNT):
    """None if it ends in an error."""
    data = encode(replace(job, until=term))
    context = (1, 1, OWNER, account, OWNER, NOW, 0, 3, 0, int.from_bytes(data[_UNTIL]))
    try:
        engine.interpreter.evaluate(context, data, b"", [])
    except Reverted:
        return None
    return engine.interpreter.computation.get_gas_used()


def allowed(term, job=PLAIN):
    job = replace(job, stop_when=term)
    return gas_overhead(job, len(encode(job)))


@pytest.mark.parametrize("name", TERMS)
def test_an_instruction_costs_no_more_than_it_adds_to_the_allowance(engine, name):
    one = push(1)
    idle = used(engine, one)
    grown = [Term(Op.AND, (one, term)) for term in TERMS[name]]
    spare = [
        allowed(term) - allowed(one) - (gas - idle)
        for term in grown
        if (gas := used(engine, term)) is not None
    ]
    assert min(spare) >= 0


@pytest.mark.parametrize("simulate", [False, True])
def test_a_read_costs_no_more_than_it_adds_to_the_allowance(engine, simulate):
    longest = returning(eth_abi.encode(["string"], ["a" * MAX_TEXT]).ljust(MAX_RETURN_DATA, b"\0"))
    source = {"read": longest, "function": "get(uint256)(string)", "args": ["=now"], "gas": 1_000}
    job = definition({"vars": {"s": source | {"simulate": simulate}}})
    account = engine.registry.openAccount(OWNER, bytes(32))
    one, read = push(1), Term(Op.READ, (), 0)

    gas = used(engine, read, job, account) - used(engine, one, job)
    assert gas + COLD_ACCESSES <= allowed(read, job) - allowed(one, job)


def many_products(sink):
    product = " * ".join(["x"] * 61)
    variables = {"x": {"start": f"decimal({2**100}) / decimal({2**100})"}}
    variables |= {f"p{i}": {"start": "x", "on_success": product} for i in range(8)}
    return {"runs": 2, "when": True, "vars": variables}


def many_searches(sink):
    variables = {"s": {"read": returning(eth_abi.encode(["string"], ["a" * MAX_TEXT]))}}
    variables["s"]["function"] = "get()(string)"
    return {"vars": variables, "when": " and ".join(["s.endswith(s)"] * 100)}


def the_most_calls(sink):
    return {"calls": [{"to": sink, "function": "f(uint256)", "args": ["=now"]}] * MAX_CALLS}


def the_longest_calldata(sink):
    return {"calls": [{"to": sink, "data": "0x" + "ff" * MAX_CALLDATA}]}


def the_longest_result_of_a_check(sink):
    checker = returning(eth_abi.encode(["bool", "bytes"], [True, b"\xff" * 4_000]))
    return {"calls": None, "upkeep": {"target": checker, "check_gas": 30_000}}


def the_most_keepers_and_variables_and_a_schedule(sink):
    others = [f"0x{number:040x}" for number in range(1, MAX_KEEPERS)]
    counter = {"start": 0, "on_success": "runs", "on_error": "runs"}
    variables = {f"v{i}": counter for i in range(MAX_STATE)}
    timing = {"runs": 2, "cron": "* * * * *", "timezone": "Europe/Berlin", "until": "runs > 5"}
    return {"keepers": [*others, KEEPER], "vars": variables, **timing}


@pytest.mark.parametrize(
    "keys",
    [
        many_products,
        many_searches,
        the_most_calls,
        the_longest_calldata,
        the_longest_result_of_a_check,
        the_most_keepers_and_variables_and_a_schedule,
    ],
    ids=lambda keys: keys.__name__,
)
def test_a_job_at_the_limits_runs(engine, keys):
    sink = planted(b"\0")
    calls = [{"to": sink, "function": "f()"}]
    job = engine.create(build_job(BASE | {"calls": calls, "gas": 200_000} | keys(sink)))

    assert job.execute(due=boa.env.timestamp)
