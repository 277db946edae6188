"""The guard is in a job's bytes, and nowhere that its owner looks."""

from dataclasses import replace

import pytest

from piecework.conditions import Context, Evaluator, Fault, decode, describe
from piecework.conditions.definition import MAX_DEFINITION, MAX_GAS
from piecework.conditions.encoding.bytecode import assemble
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.encoding.guards import guard_of, with_guard
from piecework.conditions.program import Op, Term
from tests.conditions.jobs import (
    ACCOUNT,
    BASE,
    NOW,
    OTHER,
    OWNER,
    TOP_UP,
    WALLET,
    Always,
    compiled,
    definition,
    error_of,
    reading,
    run,
    word,
)

COUNTING = {"x": reading(), "n": {"start": 0, "on_success": "n + x"}}
GUARDED = {"vars": COUNTING, "until": "9 // n < runs - 1", "stop_when": "x == 7"}


def flagged(data):
    return data[:1] + bytes([data[1] | 4]) + data[2:]


def executions(*conditions):
    return {"calls": None, "executions": [{"when": c, "calls": BASE["calls"]} for c in conditions]}


@pytest.mark.parametrize(
    "conditions", [(None,), ("x > 1 and n < 2",), ("not x == 7",), (None, "x > 1"), ("x > 1", None)]
)
def test_a_decoded_job_shows_its_owners_conditions(conditions):
    made = compiled(GUARDED | executions(*conditions))
    job = decode(made.definition, made.metadata)
    plain = definition({"vars": COUNTING | {"n": {"start": 0}}} | executions(*conditions))

    assert (job.guarded, plain.guarded) == (True, False)
    assert describe(job)[:-1] == describe(plain)
    assert describe(job)[-1].text == "x == 7"
    assert encode(job) == made.definition


def test_the_guards_code_is_fixed_since_jobs_on_chain_are_recognised_by_it():
    assert assemble((guard_of(definition(GUARDED)),)).hex(" ") == (
        "04 00 01 01 07 20 10 09 00 1d "  # not x == 7 and
        "03 00 04 00 30 "  # n + x
        "01 01 09 03 00 04 00 30 33 "  # 9 // (n + x)
        "06 02 01 01 01 30 01 01 01 31 "  # runs + 1 - 1
        "27 27 01 00 25 00"  # max(…) >= 0
    )


def test_a_job_in_which_nothing_can_fail_gets_no_guard():
    keys = {"vars": {"at": {"start": 0, "on_success": "max(now, at)"}}, "until": "runs > 3"}

    assert not definition(keys).guarded


def test_a_job_without_a_guard_is_evaluated_as_the_contract_runs_it():
    old = decode(encode(replace(definition(GUARDED), guarded=False)))
    stopping = Evaluator(old, Context(NOW, 1, 0, OWNER, ACCOUNT, [0]), Always(word(7)))

    assert (old.guarded, stopping.should_stop(), stopping.choose()) == (False, True, 0)


def test_a_guard_that_is_not_the_jobs_own_is_shown_as_a_condition():
    other = replace(with_guard(definition(GUARDED)), stop_when=Term(Op.PUSH, (), 0))
    job = decode(flagged(encode(other)))

    assert (job.guarded, job.executions) == (False, other.executions)


def test_a_guard_too_large_for_any_job_is_not_built_to_be_compared():
    total = " + ".join(["n"] * 95)
    keys = {"vars": {"n": {"start": 0, "on_success": total}}, "until": f"{total} > 0", "when": True}
    data = compiled(keys, previous=definition({})).definition

    assert decode(flagged(data)) == decode(data)


@pytest.mark.parametrize(
    ("returned", "n", "reason"),
    [
        (word(7), 0, "its `stop_when` holds"),
        (None, 0, "its `stop_when` cannot be computed: the read x reverts"),
        (word(1), 2**256 - 1, "the `on_success` of n cannot be computed: a result does not fit"),
        (word(0), 0, "its `until` cannot be computed: a division by zero"),
    ],
    ids=["holds", "stop_when", "update", "until"],
)
def test_a_run_that_the_guard_reverts_is_explained_in_the_owners_terms(returned, n, reason):
    with pytest.raises(Fault, match=reason):
        run(GUARDED, Always(returned), variables=[n]).choose()


def test_the_guard_reads_nothing_while_the_condition_is_false():
    assert run(GUARDED | executions("n > 0"), variables=[0]).choose() is None


def test_a_job_with_the_most_reads_executions_and_variables_is_guarded():
    variables = {f"r{i}": reading(gas=100_000) for i in range(32)}
    for i in range(16):
        variables[f"s{i}"] = {"start": 0, "on_success": f"s{i} + r{i} + r{i + 16}"}

    assert definition({"vars": variables} | executions(*["now > 0"] * 16)).guarded


def padded(spare):
    """A job that leaves `spare` bytes for its guard."""

    def keys(size):
        calls = [{"to": OTHER, "data": bytes(length)} for length in (4_096, size)]
        return GUARDED | {"calls": calls}

    size = len(encode(replace(definition(keys(1)), guarded=False)))
    return keys(1 + MAX_DEFINITION - size - spare)


def test_a_job_with_no_room_for_its_guard_is_rejected():
    needed = len(assemble((guard_of(definition(GUARDED)),)))
    stopping = {"stop_when": "block > 1"}
    usual = definition(stopping)
    room = (MAX_GAS - usual.check_gas + usual.gas // 16) * 16 // 17
    wide = "n - (" * 63 + "x" + ")" * 63
    tight = [
        padded(needed - 1),
        padded(0),
        stopping | {"gas": room + 1},
        {"vars": COUNTING, "until": f"{wide} > 0"},
    ]

    assert definition(padded(needed)).guarded
    assert definition(stopping | {"gas": room}).guarded
    for keys in tight:
        assert "to hold its guard" in error_of(keys).cause


def test_an_update_never_drops_a_guard_for_want_of_room():
    guarded, tight = definition(GUARDED), padded(0)

    assert "to hold its guard" in str(error_of(tight, previous=guarded))
    assert not definition(tight, previous=replace(guarded, guarded=False)).guarded


def test_the_gas_for_calls_with_no_work_gives_way_to_the_guard():
    heavy = {"vars": {"x": reading(gas=11_000_000)}, "stop_when": "x == 7"}
    job = definition(heavy, idle=True)

    assert job.guarded
    assert 500_000 < job.gas < 3_000_000


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ({"max_failures": 2}, "max_failures"),
        ({"vars": {"n": {"start": 0, "on_error": 1}}}, "on_error"),
    ],
)
def test_a_key_that_the_default_makes_idle_gets_a_warning(keys, unused):
    (warning,) = compiled(keys).warnings

    assert f"`{unused}` has no effect without `on_failure: fail`" in warning
    assert compiled(keys | {"keepers": WALLET}).warnings == ()
    assert compiled(keys | {"on_failure": "fail"}).warnings == ()


def test_an_update_that_keeps_fail_for_any_keeper_gets_a_warning():
    previous = definition({"on_failure": "fail"})
    (warning,) = compiled(TOP_UP, previous=previous).warnings

    assert "keeps its `on_failure: fail`" in warning
    assert compiled({"on_failure": "fail"}, previous=previous).warnings == ()
