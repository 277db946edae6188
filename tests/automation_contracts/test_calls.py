"""Conditions, reads and calls, as a whole run sees them."""

import boa
import eth_abi
import pytest

from tests.automation_contracts.world import OTHER, OWNER, PAYEE, call, placed, raw, read, unguarded
from tests.contracts.evm import now, refused, selector


def echo(world, answer, returns, **more):
    return read(world.hostile, f"echo(bytes)({returns})", "0x" + answer.hex(), **more)


def adding(world, amount):
    return call(world.counter, "add(uint256)(uint256)", amount)


def test_the_first_execution_that_holds_runs(world):
    executions = [
        {"when": f"price > {floor}", "calls": [adding(world, floor)]} for floor in (3_000, 1_000, 5)
    ]
    world.run(world.create(vars={"price": world.price}, executions=executions))
    assert world.registry.logged("Ran")[0]["execution"] == 1
    assert world.counter.count() == 1_000


@pytest.mark.parametrize("when", ["bad > 0", "not bad > 0", "bad > 0 or now > 0"])
def test_an_error_is_never_true_and_never_falls_through(world, when):
    executions = [{"when": when, "calls": [world.increment]}, {"calls": [world.increment]}]
    job = world.create(vars={"bad": read(world.counter, "fail()(uint256)")}, executions=executions)
    with refused("ReadFailed"):
        world.run(job)


def test_a_read_that_is_not_reached_may_fail(world):
    variables = {"bad": read(world.counter, "fail()(uint256)")}
    calls = [adding(world, "=4 if now > 0 else bad")]
    assert world.run(world.create(vars=variables, when="now > 0 or bad > 0", calls=calls))
    assert world.counter.count() == 4


@pytest.mark.parametrize(
    ("argument", "reason"), [("=bad", "ReadFailed"), ("=runs - 1", "Overflow")]
)
def test_an_error_among_the_calls_refuses_the_run_and_does_not_fail_it(world, argument, reason):
    variables = {"bad": read(world.counter, "fail()(uint256)")}
    job = world.create(vars=variables, calls=[world.increment, adding(world, argument)])
    with refused(reason):
        world.run(job)


@pytest.mark.parametrize(
    ("answer", "returns", "when"),
    [
        (bytes(31), "uint256", "x == 0"),
        ((2).to_bytes(32), "bool", "x"),
        ((2**160).to_bytes(32), "address", "x != owner"),
        (b"\xff" * 64, "string", "x != ''"),
        ((32).to_bytes(32) + b"\xff" * 32, "string", "x != ''"),
        (eth_abi.encode(["string"], ["x" * 513]), "string", "x != ''"),
    ],
    ids=["short", "boolean", "address", "offset", "length", "long"],
)
def test_an_answer_that_is_not_of_its_type_is_a_failed_read(world, answer, returns, when):
    job = world.create(vars={"x": echo(world, answer, returns)}, when=when)
    with refused("ReadFailed"):
        world.run(job)


def test_a_read_is_static_unless_it_is_simulated_and_leaves_no_trace(world):
    def job(**mode):
        quote = read(world.counter, "add(uint256)(uint256)", 41, **mode)
        return world.create(vars={"quote": quote}, calls=[adding(world, "=quote + 1")])

    with refused("ReadFailed"):
        world.run(job())
    world.run(job(simulate=True))
    assert world.counter.count() == 42


@pytest.mark.parametrize(("fresh", "total"), [(False, 5), (True, 20)])
def test_a_read_is_taken_before_the_calls_unless_it_is_fresh(world, fresh, total):
    calls = [adding(world, 5), adding(world, "=count"), adding(world, "=count")]
    world.run(world.create(vars={"count": world.count | {"fresh": fresh}}, calls=calls))
    assert world.counter.count() == total


def test_a_read_can_take_its_target_and_arguments_from_other_reads(world):
    variables = {
        "token": echo(world, eth_abi.encode(["address"], [world.token.address]), "address"),
        "spender": echo(world, eth_abi.encode(["address"], [world.registry.address]), "address"),
        "allowed": read("=token", "allowance(address,address)(uint256)", OTHER, "=spender"),
    }
    world.run(world.create(vars=variables, calls=[adding(world, "=7 + allowed")]))
    assert world.counter.count() == 7 + 2**255


def test_a_saved_result_serves_later_calls_and_expect_fails_on_any_other(world):
    calls = [adding(world, 3) | {"save": "got"}, adding(world, "=got * 2") | {"expect": 9}]
    first, second = world.create(calls=calls), world.create(calls=calls)
    assert world.run(first)
    assert not world.run(second)
    assert (world.failure(), world.counter.count()) == ((1, "UnexpectedResult"), 9)


def test_computed_words_land_at_any_depth_of_the_calldata(world):
    inner = {"function": "g(uint256[],int8)", "args": [[1, "=now", 3], "=int(runs) - 1"]}
    outer = {"function": "f(address,bytes)", "args": ["=owner", inner]}
    world.run(world.create(calls=[call(world.counter, "record(bytes)", outer)]))

    nested = selector("g(uint256[],int8)") + eth_abi.encode(
        ["uint256[]", "int8"], [[1, now(), 3], -1]
    )
    expected = selector("f(address,bytes)") + eth_abi.encode(["address", "bytes"], [OWNER, nested])
    assert world.counter.lastData() == expected


@pytest.mark.parametrize("size", [0, 1, 4, 36, 67, 68, 69, 100, 4_096])
def test_calldata_of_any_size_arrives_exactly(world, size):
    # Logs its calldata.
    target, data = placed("365f5f37365fa0"), bytes(i % 255 + 1 for i in range(size))
    assert world.run(world.create(calls=[raw(target, data, value=0)]))
    logged = world.registry.computation.get_log_entries()
    assert [entry[2] for entry in logged if not entry[1]] == [data]


def test_a_long_string_from_an_earlier_run_can_be_compared(world):
    world.feed.setDescription("a" * 40)
    variables = {
        "text": read(world.feed, "description()(string)"),
        "seen": {"start": "text", "on_success": "text"},
    }
    job = world.create(runs=9, vars=variables, when="text != seen and 'ab' in text")
    with refused("ConditionFalse"):
        world.run(job)
    world.feed.setDescription("a" * 511 + "b")
    assert world.run(job)
    with refused("ConditionFalse"):
        world.run(job)


def test_a_call_to_an_address_without_code_fails_unless_it_only_sends_coin(world):
    world.run(world.create(calls=[call(PAYEE, "pay()")]))
    assert world.failure() == (0, "NoCode")

    assert world.run(
        world.create(
            calls=[{"to": PAYEE, "data": "0x", "value": "=balance(account) // 2"}], value=10
        )
    )
    assert boa.env.get_balance(PAYEE) == 5


@pytest.mark.parametrize(
    "function", ["transfer(address,uint256)", "approve(address,uint256)", "other(address,uint256)"]
)
@pytest.mark.parametrize(
    ("code", "is_false"),
    [("00", False), ("60015f5260405ff3", False), ("60205ff3", True), ("60015ff3", True)],
    ids=["nothing", "true and more", "false", "one byte"],
)
def test_a_token_call_that_answers_false_fails(world, function, code, is_false):
    job = world.create(calls=[call(placed(code), function, PAYEE, 1)])
    assert world.run(job) == (not is_false or function.startswith("other"))


@pytest.mark.parametrize(("size", "succeeds"), [(3, True), (4, False)])
def test_false_is_a_failure_only_after_a_whole_selector_of_a_token(world, size, succeeds):
    data = selector("transfer(address,uint256)")[:size]
    assert world.run(world.create(calls=[raw(placed("60205ff3"), data)])) == succeeds


def test_a_token_that_reverts_keeps_its_own_reason(world):
    token = placed("5f195f5260045ffd")  # reverts with four bytes of 0xff
    world.run(world.create(calls=[call(token, "transfer(address,uint256)", PAYEE, 1)]))
    assert world.failure() == (0, b"\xff" * 4)


def test_a_result_that_is_to_be_saved_must_be_there(world):
    world.run(world.create(calls=[call(placed("00"), "f()(uint256)", save="got")]))
    assert world.failure() == (0, "UnexpectedResult")


@pytest.mark.parametrize("simulate", [False, True])
def test_what_a_read_reverts_with_is_not_its_answer(world, simulate):
    source = read(placed("60205ffd"), "f()(uint256)", simulate=simulate)
    with refused("ReadFailed"):
        world.run(world.create(vars={"x": source}, when="x == 0"))


def test_a_fresh_read_is_taken_once_before_the_calls(world):
    variables = {"price": world.price | {"fresh": True}}
    assert world.run(world.create(vars=variables, when="price > 1 and price > 2"))
    assert world.registry.calls_to(world.feed.address) == 1


def test_a_read_that_has_failed_is_not_taken_again(world):
    broken = placed("5f5ffd")
    variables = {
        "bad": read(broken, "f()(uint256)"),
        "kept": {"start": 0, "on_success": "bad", "on_error": "bad"},
    }
    assert world.run(world.create(unguarded(world.terms(runs=2, every="1s", vars=variables))))
    assert world.registry.calls_to(broken) == 1


def test_a_search_for_a_long_text_that_has_not_come_up_is_an_error(world):
    job = world.create(vars={"kept": {"start": repr("a" * 40)}}, when="kept in 'abc'")
    boa.env.evm.vm.state.clear_transient_storage()
    with refused("TextUnknown"):
        world.run(job)


def test_the_calls_share_the_stated_gas(world):
    note = call(world.hostile, "noteGas()")
    world.run(world.create(gas=200_000, calls=[note]))
    alone = world.hostile.gasSeen()
    world.run(world.create(gas=200_000, calls=[world.increment, note]))
    assert 199_000 < alone < 200_000
    assert world.hostile.gasSeen() < alone - 40_000


def test_read_many_reads_as_a_run_does(world):
    queries = [
        (world.hostile.address, 50_000, world.hostile.calldata("gasLeft")),
        (world.hostile.address, 50_000, world.hostile.calldata("burn")),
        (OTHER, 0, b""),
    ]
    (_, gas_left), burnt, balance = world.interpreter.readMany(queries)
    assert (burnt, balance) == ((False, b""), (True, (10**20).to_bytes(32)))

    variables = {"left": read(world.hostile, "gasLeft()(uint256)", gas=50_000)}
    assert world.run(world.create(vars=variables, when=f"left == {int.from_bytes(gas_left)}"))


def test_read_many_gives_up_before_it_starves_a_read(world):
    queries = [(world.hostile.address, 500_000, world.hostile.calldata("gasLeft"))]
    with refused("RunAborted"):
        world.interpreter.readMany(queries, gas=500_000)
