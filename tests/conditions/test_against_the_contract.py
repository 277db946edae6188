"""The local evaluator and the interpreter contract give the same value, or the same error."""

from collections import Counter
from dataclasses import replace
from itertools import product
from random import Random

import boa
import eth_abi
import pytest

from piecework.conditions import (
    Context,
    Fault,
    SealedOrder,
    build_job,
    decode,
    decode_resolver_result,
)
from piecework.conditions.arithmetic import BINARY, COMPARISONS, UNARY
from piecework.conditions.definition import Pick, Shape
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.program import Op, Term
from piecework.protocol.ids import from_hex, job_id_of
from piecework.protocol.jobs import Order
from tests.conditions.engine import (
    ECHO,
    OWNER,
    RECORDER,
    locally,
    planted,
    return_data_of,
    returning,
)
from tests.conditions.generator import INTS, UINTS, World
from tests.conditions.jobs import ACCOUNT, BASE, NOW, definition, reading, start_values, word
from tests.contracts.evm import Reverted, refused
from tests.contracts.market import SLA, TASK

EXECUTED = 2
_UNTIL = slice(26, 28)
PLAIN = definition({"vars": {"x": reading()}})


def both(engine, job):
    """What each makes of the job's `until`: a word, or the name of an error."""
    data = encode(job)
    context = Context(NOW, boa.env.evm.patch.block_number, 3, OWNER, ACCOUNT)
    try:
        local = locally(decode(data), context, lambda run: run.value(run.definition.until))
    except Fault as fault:
        local = fault.name
    theirs = (1, 1, OWNER, ACCOUNT, OWNER, NOW, 0, 3, 0, int.from_bytes(data[_UNTIL]))
    try:
        return local, engine.interpreter.evaluate(theirs, data, b"", [])
    except Reverted as error:
        return local, error.reason


def push(number):
    return Term(Op.PUSH, (), number % 2**256)


@pytest.mark.parametrize("op", [*UNARY, *BINARY, *COMPARISONS], ids=lambda op: op.name)
def test_each_instruction_agrees_on_the_edges_of_its_types(engine, op):
    edges = sorted({*INTS, *UINTS})
    extremes = product([0, -1, 2**255 - 1, -(2**255)], repeat=2)
    pairs = [*extremes, *Random(op.value).sample(list(product(edges, edges)), 12)]
    for operands in [(edge,) for edge in edges] if op in UNARY else pairs:
        local, theirs = both(engine, replace(PLAIN, until=Term(op, tuple(map(push, operands)))))
        assert local == theirs, operands


@pytest.mark.parametrize(("op", "bits"), [*product([Op.FIT, Op.SFIT], [8, 255])])
def test_narrowing_agrees_on_both_sides_of_each_bound(engine, op, bits):
    for bound, step in product([2**bits, 2 ** (bits - 1), -(2 ** (bits - 1))], [-1, 0]):
        local, theirs = both(engine, replace(PLAIN, until=Term(op, (push(bound + step),), bits)))
        assert local == theirs, bound + step


def test_generated_expressions_agree(engine):
    random, seen = Random(1), Counter()
    boa.env.set_balance(OWNER, 5 * 10**18)
    for _ in range(12):
        world = World(random)
        for kind in ["uint", "int", "decimal", "bool", "bool"] * 5:
            text = world.expression(kind, 4)
            job = definition({"vars": world.vars | {"result": {"start": text}}})
            local, theirs = both(engine, replace(job, until=job.variables[0].start))
            assert local == theirs, text
            seen[local if isinstance(local, str) else "a value"] += 1
    assert seen.keys() == {"a value", "Overflow", "DivisionByZero", "ReadFailed"}
    assert seen["a value"] > seen.total() / 2


def test_picks_from_malformed_return_data_agree(engine):
    random, seen = Random(2), Counter()
    words = [0, 0, 1, 1, 2, 5, 32, 32, 64, 64, 96, 513, 2**160, 2**256 - 32]
    for _ in range(120):
        returned = b"".join(map(word, random.choices(words, k=random.choice([2, 5, 8, 40]))))
        hops = tuple(random.choices(range(2), k=random.choice([0, 0, 1, 2])))
        pick = Pick(Shape(random.randint(1, 4)), hops, random.choice([0, 0, 1, 2, 31, 32]))
        target = push(int(returning(returned[: len(returned) - random.randrange(2)]), 16))
        read = replace(PLAIN.reads[0], program=(target,), pick=pick)
        local, theirs = both(engine, replace(PLAIN, reads=(read,), until=Term(Op.READ, (), 0)))
        assert local == theirs, (pick, returned.hex())
        seen[pick.shape, local == "ReadFailed"] += 1
    assert len(seen) == 8


def predicted(run):
    execution = run.choose()
    if execution is None:
        return "ConditionFalse"
    return [data for _, _, data in run.calls(execution)], *run.outcome(True)


def test_generated_jobs_make_the_predicted_calls_updates_and_endings(engine):
    random, seen, recorder = Random(3), Counter(), planted(RECORDER)
    for _ in range(25):
        world = World(random)
        world.names["uint"].append("kept")

        def execution(world=world):
            inner = {"function": "g(int256)", "args": [f"={world.expression('int', 1)}"]}
            args = [f"={world.expression('uint', 1)}", inner]
            call = {"to": recorder, "function": "f(uint256,bytes)", "args": args}
            return {"when": world.expression("bool", 2), "calls": [call]}

        kept = {"start": "now % 1000", "on_success": world.expression("uint", 2)}
        keys = {"runs": 5, "vars": world.vars | {"kept": kept}, "calls": None}
        keys |= {"executions": [execution(), execution()], "until": world.expression("bool", 1)}
        job = engine.create(build_job(BASE | keys))
        assert job.variables == locally(job.definition, job.context, start_values)
        try:
            local = locally(job.definition, job.context, predicted)
        except Fault:
            local = "an error"
        try:
            assert job.execute()
            theirs = job.recorded, job.variables, job.status == EXECUTED
        except Reverted as error:
            known = error.reason in ("Overflow", "DivisionByZero", "ReadFailed")
            theirs = "an error" if known else error.reason
        assert local == theirs, keys
        seen[local if isinstance(local, str) else local[2]] += 1
    assert seen.keys() == {"ConditionFalse", "an error", True, False}


def test_the_guard_reverts_exactly_the_runs_that_the_evaluator_does(engine):
    random, seen = Random(4), Counter()
    calls = [{"to": planted(RECORDER), "function": "f()"}]
    for _ in range(40):
        world = World(random)
        world.names["uint"] += ["kept"] * 4
        kept = {key: world.expression("uint", 1) for key in ("on_success", "on_error")}
        keys = {"runs": 5, "every": "1s", "vars": world.vars | {"kept": kept | {"start": 7}}}
        keys |= {"until": world.expression("bool", 2), "calls": calls}
        keys |= {"stop_when": random.choice([None, None, world.expression("bool", 1)])}
        job = engine.create(build_job(BASE | keys, on_failure=random.choice(["fail", "retry"])))
        try:
            local = locally(job.definition, job.context, predicted)[1:]
        except Fault as fault:
            local = fault.name
        try:
            assert job.execute()
            theirs = job.variables, job.status == EXECUTED
        except Reverted as error:
            theirs = error.reason
        assert local == theirs, keys
        seen[local if isinstance(local, str) else local[1]] += 1
    assert seen.keys() >= {"ConditionFalse", "Overflow", "ReadFailed", True, False}


def test_a_read_in_until_takes_its_arguments_from_before_the_updates(engine):
    echo = {"read": planted(bytes.fromhex("6020600460003760206000f3")), "args": ["=count"]}
    variables = {
        "count": {"start": 0, "on_success": "count + 1"},
        "seen": echo | {"function": "echo(uint256)(uint256)"},
    }
    keys = {"runs": 5, "when": True, "vars": variables, "until": "seen == 0 and count == 1"}
    calls = [{"to": planted(RECORDER), "function": "f()"}]
    job = engine.create(build_job(BASE | keys | {"calls": calls}))

    assert locally(job.definition, job.context, lambda run: run.outcome(True)) == ([1], True)
    assert job.execute()
    assert job.status == EXECUTED


@pytest.mark.parametrize("in_a_call", [False, True])
def test_a_read_whose_arguments_failed_is_not_taken_again_after_the_updates(engine, in_a_call):
    echo = {"read": planted(ECHO), "function": "echo(uint256)(uint256)", "args": ["=count - 1"]}
    variables = {"count": {"start": 0, "on_success": "count + 1"}, "seen": echo}
    call = {
        "to": planted(RECORDER),
        "function": "f(uint256)",
        "args": ["=seen" if in_a_call else 0],
    }
    keys = {"runs": 5, "when": True, "vars": variables, "until": "seen > 9", "calls": [call]}
    job = engine.create(build_job(BASE | keys), guarded=False)

    with pytest.raises(Fault):
        locally(job.definition, job.context, lambda run: run.outcome(True))
    if in_a_call:
        with refused("ReadFailed"):
            job.execute()
    else:
        assert job.execute()
        assert (job.status, job.variables) == (EXECUTED, [0])


def test_saved_expected_and_fresh_values_reach_the_calls_after_them(engine):
    token, recorder = engine.token.address, planted(RECORDER)
    held = {"read": token, "function": "balanceOf(address)(uint256)", "args": ["=account"]}
    calls = [
        {"to": token, "function": "transfer(address,uint256)", "args": [OWNER, 1], "expect": True},
        {"to": recorder, "function": "f(int8,int8)(int8,int8)", "args": [1, -2], "field": 1}
        | {"save": "got", "expect": "=int(before) - 3_000_002"},
        {"to": recorder, "function": "g(int256,uint256,uint256)"}
        | {"args": ["=got * 2", "=before", "=after"]},
    ]
    variables = {"before": held, "after": held | {"fresh": True}}
    fund = {"token": token, "amount": 3}
    job = engine.create(build_job(BASE, vars=variables, calls=calls, fund=fund))

    assert job.execute()
    assert job.recorded[1][4:] == word(-4) + word(3_000_000) + word(2_999_999)


def test_the_gas_for_checks_covers_reads_that_burn_all_of_theirs_and_the_longest_search(engine):
    burner = {"read": planted(b"\xfe"), "function": "get()(uint256)"}
    variables = {f"r{i}": burner for i in range(20)}
    variables["text"] = {"read": returning(eth_abi.encode(["string"], ["a" * 512]))}
    variables["text"]["function"] = "get()(string)"
    never = " + ".join(f"r{i}" for i in range(20))
    call = {"to": planted(RECORDER), "function": "f(uint256)", "args": [f"=1 if True else {never}"]}
    job = engine.create(build_job(BASE, vars=variables, when='"b" not in text', calls=[call]))

    assert job.execute()


def test_a_compute_call_posts_its_order_and_job_reads_it(engine):
    order = Order(b"c" * 32, 1, SLA, 2_000_000, 10_000_000, 1_000, 500, 0, 0)
    job_id = job_id_of(engine.registry.accountOf(OWNER, word(1)), order.c)
    starter = build_job(
        BASE,
        fund={"token": engine.token.address, "amount": 1},
        calls=[{"compute": {"model": "chat", "input": "hello"}}],
    )
    sealed = SealedOrder(order, TASK.decode(), 50_000, lifetime=600)
    assert engine.create(starter, [from_hex(job_id)], orders=[sealed]).execute()
    row = engine.market.jobs.getJob(from_hex(job_id))
    assert (row[0], row[15], row[17]) == (True, NOW + 600, TASK)

    calls = [{"to": planted(RECORDER), "function": "f()"}]
    watcher = engine.create(build_job(BASE, when=f'job("{job_id}").cancelled', calls=calls))
    with refused("ConditionFalse"):
        watcher.execute()
    boa.env.timestamp += 601
    assert watcher.execute()


def test_the_fields_of_a_compute_job_are_where_the_registry_puts_them(engine):
    (get_job,) = (e for e in engine.market.jobs.abi if e.get("name") == "getJob")
    names = [field["name"] for field in get_job["outputs"][0]["components"]]
    job = f'job("0x{"11" * 32}")'
    reads = definition({"when": f"{job}.state + {job}.provider + {job}.completion_tok > 0"}).reads

    assert [names[read.pick.word] for read in reads] == ["state", "providerId", "completionTok"]


@pytest.mark.parametrize(
    ("returned", "verdict"),
    [
        (eth_abi.encode(["bool", "bytes"], [True, b"data"]), b"data"),
        (eth_abi.encode(["bool", "bytes"], [False, b"data"]), "ConditionFalse"),
        (eth_abi.encode(["bool", "bytes"], [True, bytes(4_001)]), "CheckFailed"),
        (word(2) + word(64) + word(0), "CheckFailed"),
        (word(1) + word(96) + word(0), "CheckFailed"),
        (word(0), "CheckFailed"),
        (None, "CheckFailed"),
    ],
    ids=["yes", "no", "too long", "not a bool", "offset outside", "short", "reverts"],
)
def test_a_resolvers_result_is_read_as_the_contract_reads_it(engine, returned, verdict):
    keys = {"checker": returning(returned), "function": "checker()", "target": planted(RECORDER)}
    job = engine.create(build_job(BASE, calls=None, resolver=keys | {"selector": b"data"}))
    try:
        check = locally(job.definition, job.context, lambda run: run.resolver_check())
        local = decode_resolver_result(return_data_of(check)) or "ConditionFalse"
    except Fault as fault:
        local = fault.name
    try:
        theirs = job.execute() and job.recorded[0]
    except Reverted as error:
        theirs = error.reason
    assert local == theirs == verdict
