"""Runs, budgets, variables and due times."""

from datetime import datetime

import pytest

from tests.automation_contracts.world import (
    BY_FAILURES,
    BY_RUNS,
    BY_UNTIL,
    BY_UPDATE,
    DAY,
    EXECUTED,
    FAILED,
    PENDING,
    REWARD,
    next_block,
    patched,
    pointer,
    unguarded,
)
from tests.contracts.evm import Reverted, now, refused, warp


def at(text):
    return int(datetime.fromisoformat(text).timestamp())


def runs_at(world, job, time, due=None):
    """Whether the job is due at that time. If so, it has run."""
    next_block(time - now())
    try:
        return world.execute(job, time if due is None else due)
    except Reverted as refusal:
        if refusal.reason != "NotDue":
            raise
        return False


def test_a_job_runs_once_a_block_until_its_runs_are_used_up(world):
    job = world.create(runs=2, when="now > 0")
    world.run(job)
    assert (world.ending(), world.row(job).status) == (None, PENDING)
    warp(now() + 60)
    with refused("AlreadyRanInBlock"):
        world.execute(job)

    next_block(0)
    world.execute(job)
    assert (world.ending(), world.row(job).runs) == ((EXECUTED, BY_RUNS), 2)


def test_an_unlimited_job_waits_for_a_top_up(world):
    unlimited = {"runs": "unlimited", "every": "1s"}
    job = world.create(budget="0.099999", **unlimited)
    world.run(job)
    with refused("BudgetTooLow"):
        world.run(job)

    world.update(job, world.terms(budget="1", **unlimited)._replace(budget=1))
    world.run(job)
    assert (world.row(job).status, world.row(job).budget) == (PENDING, 0)


def test_a_job_that_waits_for_a_top_up_can_be_updated_without_one(world):
    terms = world.terms(runs="unlimited", every="1s", budget="0.05")
    job = world.create(terms)
    world.run(job)
    world.update(job, terms._replace(budget=0), extend=1)
    assert (world.row(job).revision, world.row(job).budget) == (2, 0)


def test_only_failures_in_a_row_end_a_job(world):
    job = world.create(runs=9, every="1s", max_failures=2)
    for broken in (True, False, True):
        world.counter.setBroken(broken)
        assert world.run(job) != broken
        assert world.ending() is None
    world.run(job)
    assert world.ending() == (FAILED, BY_FAILURES)
    assert world.registry.logged("Ended")[0]["refund"] == 5 * REWARD


def test_updates_use_old_values_and_early_reads_and_until_sees_the_new(world):
    variables = {
        "count": world.count,
        "a": {"start": 1, "on_success": "b", "on_error": "a + 100"},
        "b": {"start": "a + 1", "on_success": "a + count"},
    }
    job = world.create(runs=9, every="1s", vars=variables, until="b == 3")
    assert world.variables(job, 2) == [1, 2]
    world.run(job)
    assert (world.variables(job, 2), world.ending()) == ([2, 1], None)
    world.run(job)
    assert world.registry.logged("VariablesSet")[0]["values"] == (1, 3)
    assert world.ending() == (EXECUTED, BY_UNTIL)


def test_a_failed_run_applies_on_error(world):
    variables = {"a": {"start": 1, "on_success": "0", "on_error": "a + 100"}}
    job = world.create(runs=9, every="1s", vars=variables)
    world.counter.setBroken(True)
    world.run(job)
    assert world.variables(job) == [101]


@pytest.mark.parametrize(("broken", "status"), [(False, EXECUTED), (True, FAILED)])
@pytest.mark.parametrize("faulty", ["update", "until"])
def test_what_cannot_be_computed_ends_an_unguarded_job_as_its_run_went(
    world, faulty, broken, status
):
    step = "1 // a" if faulty == "update" else "a + 1"
    variables = {"a": {"start": 0, "on_success": step, "on_error": step}}
    terms = world.terms(runs=9, every="1s", vars=variables, until="1 // (a - 1) == 7")
    job = world.create(unguarded(terms))
    world.counter.setBroken(broken)
    world.run(job)
    assert (world.ending(), world.variables(job)) == ((status, BY_UPDATE), [0])


def test_a_variable_without_an_update_keeps_its_value(world):
    variables = {"a": {"start": 1, "on_success": "a + 1"}, "b": {"start": 7}}
    job = world.create(runs=9, every="1s", vars=variables)
    world.run(job)
    assert world.variables(job, 2) == [2, 7]


def test_a_later_update_does_not_hide_the_error_of_an_earlier_one(world):
    variables = {"a": {"start": 0, "on_success": "1 // a"}, "b": {"start": 7, "on_success": "8"}}
    job = world.create(unguarded(world.terms(runs=9, every="1s", vars=variables)))
    world.run(job)
    assert (world.ending(), world.variables(job, 2)) == ((EXECUTED, BY_UPDATE), [0, 7])


def test_start_is_computed_once_at_creation_and_its_error_refuses_the_job(world):
    variables = {"price": world.price, "floor": {"start": "90_000 // price"}}
    job = world.create(vars=variables)
    world.feed.set(0)
    assert world.variables(job) == [45]
    with refused("DivisionByZero"):
        world.create(vars=variables)


def test_a_variable_keeps_its_value_while_it_keeps_its_name_and_type(world):
    def counting(*names, start=0):
        return {name: {"start": start, "on_success": f"{name} + 1"} for name in names}

    recurring = {"runs": 9, "every": "1s"}
    job = world.create(vars=counting("kept", "dropped", "retyped", start=10), **recurring)
    world.run(job)

    world.update(
        job, vars=counting("new", "kept") | counting("retyped", start="int(5)"), **recurring
    )
    assert world.variables(job, 3) == [0, 11, 5]
    world.update(job, vars=counting("dropped"), **recurring)
    assert world.variables(job) == [0]


def test_due_times_do_not_drift_and_an_outage_leaves_one_run(world):
    job, start = world.create(runs=9, every="100s"), now()
    times = [0, 99, 170, 199, 200, 1_050, 1_051, 1_099, 1_100]
    assert [t for t in times if runs_at(world, job, start + t)] == [0, 170, 200, 1_050, 1_100]


def test_a_due_time_is_usable_from_its_start_to_the_end_of_its_window(world):
    start = at("2027-01-15T12:00Z")
    job = world.create(runs=9, every="100s", window="10s", start="2027-01-15T12:00Z")
    times = [-1, 11, 110, 200]
    assert [t for t in times if runs_at(world, job, start + t)] == [110, 200]


def test_a_single_run_waits_for_its_start(world):
    job, start = world.create(start="2027-01-15T12:00Z"), at("2027-01-15T12:00Z")
    assert [runs_at(world, job, start + t) for t in (-1, 0)] == [False, True]


def test_a_keeper_can_name_only_a_match_that_has_come_since_creation(world):
    job, nine = world.create(runs=9, duration="9d", cron="0 9 * * *"), at("2027-01-15T09:00Z")
    assert not runs_at(world, job, nine - 1, due=nine)
    for due in (0, nine - DAY, nine + 1, nine + 60, 2**256 - 1):
        assert not runs_at(world, job, nine + 100, due)
    assert runs_at(world, job, nine + 100, nine)
    assert not runs_at(world, job, nine + 101, nine)


def test_naming_old_due_times_gets_no_backlog(world):
    job, nine = world.create(runs=9, duration="9d", cron="0 9 * * *"), at("2027-01-15T09:00Z")
    back = nine + 3 * DAY + 5
    assert [runs_at(world, job, back + i, nine + i * DAY) for i in range(4)] == [True, *[False] * 3]
    assert runs_at(world, job, nine + 4 * DAY)


@pytest.mark.parametrize(
    ("cron", "first", "expected"),
    [
        ("30 2 * * *", "2027-03-14T06:00Z", ["07:00"]),
        ("30 3 * * *", "2027-03-14T06:00Z", ["07:30"]),
        ("30 1 * * *", "2027-11-07T05:00Z", ["05:30"]),
        ("0 2 * * *", "2027-11-07T05:00Z", ["07:00"]),
        ("30 * * * *", "2027-11-07T05:00Z", ["05:30", "06:30", "07:30"]),
    ],
)
def test_a_fixed_time_runs_once_on_the_days_when_the_clocks_change(world, cron, first, expected):
    job = world.create(runs=9, duration="400d", cron=cron, timezone="America/New_York")
    times = range(at(first), at(first) + 3 * 3_600, 1_800)
    assert [t for t in times if runs_at(world, job, t)] == [
        at(f"{first[:11]}{t}Z") for t in expected
    ]


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("0 0 29 2 *", ["2028-02-29"]),
        ("0 0 1 * 1", ["2028-02-28", "2028-03-01"]),
        ("0 0 */2 * 2", ["2028-02-29"]),
        ("0 0 * 3 *", ["2028-03-01", "2028-03-02"]),
    ],
)
def test_days_months_and_weekdays_mean_what_they_do_on_unix(world, cron, expected):
    job = world.create(runs=9, duration="500d", cron=cron)
    times = range(at("2028-02-27T00:00Z"), at("2028-03-03T00:00Z"), DAY)
    assert [t for t in times if runs_at(world, job, t)] == [at(f"{d}T00:00Z") for d in expected]


def test_the_first_offset_holds_whatever_its_date(world):
    terms = world.terms(runs=9, duration="9d", cron="0 21 * * *", timezone="Asia/Tokyo")
    undated = patched(terms.definition, pointer(terms.definition, 18) + 35, b"\xff" * 5)
    assert runs_at(world, world.create(terms._replace(definition=undated)), at("2027-01-15T12:00Z"))
