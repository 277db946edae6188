"""Nobody can end a job, or be paid for it, by making something fail for one transaction."""

import pytest
from eth_utils import keccak

from tests.automation_contracts.world import (
    BY_STOP,
    BY_UNTIL,
    CANCELLED,
    EXECUTED,
    KEEPER,
    PENDING,
    REWARD,
    call,
    placed,
    read,
)
from tests.contracts.evm import Reverted, refused

RECURRING = {"runs": 9, "every": "1s", "on_failure": None}


def untouched(world, job, runs=9):
    row = world.row(job)
    state = (row.status, row.runs, row.failures, row.budget, world.owed(KEEPER))
    return state == (PENDING, 0, 0, runs * REWARD, 0)


def acting(executions):
    """Calls that always succeed, in the last of so many executions."""
    calls = [call(placed("00"), "f()")]
    never = [{"when": "now == 0", "calls": calls}] * (executions - 1)
    return {"executions": [*never, {"calls": calls}]}


@pytest.mark.parametrize("runs", [1, 9])
def test_failing_a_call_again_and_again_neither_ends_a_job_nor_pays(world, runs):
    job = world.create(**RECURRING | {"runs": runs})
    world.counter.setBroken(True)
    for _ in range(4):
        with pytest.raises(Reverted) as caught:
            world.run(job)
        assert caught.value.reason[:4] == keccak(b"CallFailed(uint256,bytes)")[:4]
    assert untouched(world, job, runs)

    world.counter.setBroken(False)
    assert world.run(job)


@pytest.mark.parametrize("executions", [1, 3])
@pytest.mark.parametrize(
    ("seen", "keys"),
    [
        ({"on_success": "next"}, {}),
        ({"on_error": "next"}, {"on_failure": "fail"}),
        ({}, {"until": "next > 5"}),
        ({}, {"stop_when": "next > 5"}),
    ],
    ids=["on_success", "on_error", "until", "stop_when"],
)
def test_a_run_waits_while_a_read_that_it_depends_on_fails(world, seen, keys, executions):
    variables = {
        "next": read(world.counter, "increment()(uint256)", simulate=True),
        "seen": {"start": 0, **seen},
    }
    job = world.create(vars=variables, **RECURRING | keys, **acting(executions))
    world.counter.setBroken(True)
    with refused("ReadFailed"):
        world.run(job)
    assert untouched(world, job)

    world.counter.setBroken(False)
    assert world.run(job)
    assert world.registry.logged("Ran")[0]["execution"] == executions - 1
    assert world.ending() is None


def test_a_run_waits_while_its_update_overflows(world):
    variables = {"price": world.price, "left": {"start": 100, "on_success": "left - uint(price)"}}
    job = world.create(vars=variables, **RECURRING)
    world.feed.set(101)
    with refused("Overflow"):
        world.run(job)
    assert untouched(world, job)

    world.feed.set(100)
    assert world.run(job)
    assert (world.ending(), world.variables(job)) == (None, [0])


def test_until_is_checked_on_the_updated_variables_and_count(world):
    variables = {"price": world.price, "seen": {"start": 0, "on_success": "uint(price)"}}
    job = world.create(vars=variables, until="100 // seen // runs == 1", **RECURRING)
    world.feed.set(0)
    with refused("DivisionByZero"):
        world.run(job)

    world.feed.set(100)
    world.run(job)
    assert world.ending() == (EXECUTED, BY_UNTIL)


@pytest.mark.parametrize(
    "update", [{"on_success": "1 // a if a > 0 else 0"}, {"on_error": "1 // a"}], ids=str
)
def test_an_error_that_the_run_would_not_meet_does_not_hold_it_up(world, update):
    assert world.run(world.create(vars={"a": {"start": 0, **update}}, **RECURRING))


@pytest.mark.parametrize(("executions", "error"), [(1, "ConditionFalse"), (3, "DivisionByZero")])
def test_a_job_whose_stop_when_holds_can_be_stopped_and_not_run(world, executions, error):
    keys = {"vars": {"price": world.price}, "stop_when": "price > 2000"}
    job = world.create(**keys, **RECURRING, **acting(executions))
    assert world.run(job)

    world.feed.set(2_001)
    with refused(error):
        world.run(job)
    world.stop(job)
    assert world.ending() == (CANCELLED, BY_STOP)
