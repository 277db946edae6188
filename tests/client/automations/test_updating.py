"""An update changes what its file changes, and nothing else."""

import json
from dataclasses import replace

import pytest
from eth_abi import decode as decode_abi

from piecework import AutomationRefused, InvalidInput, JobFileError
from piecework.client.automations.create_update_plans import RegistryTerms
from piecework.conditions import decode
from piecework.conditions.encoding.encoder import encode
from piecework.conditions.encoding.metadata import encode_metadata
from tests.client.automations.world import DAY, HOUR, calling
from tests.support.contracts import deploy

COUNTING = {"runs": 3, "every": "1h", "vars": {"n": {"start": 0, "on_success": "n + 1"}}}


@pytest.fixture
async def counter(chain):
    return await deploy(chain, "Counter")


@pytest.fixture
def unchanged(chain):
    """Update an automation, assert that nothing was sent, and return its warnings."""

    async def update(owner, made, job, **options):
        head = await chain.head()
        same = await owner.update(made.id, job, **options)
        assert (same.transactions, same.definition) == ((), made.definition)
        assert await chain.head() == head
        return same.warnings

    return update


async def as_0_2_0_created(world, owner, job, *, after=0):
    """Create it with no guard, no source record and `on_failure: fail`, `after` seconds late."""
    plan = await owner.plan_create(job)
    types = ["(bytes,bytes,uint256,uint256,(address,uint256)[],bytes32[],uint256)", "bytes32"]
    fields, salt = decode_abi(types, plan.calls[0].data[4:])
    terms = RegistryTerms(*fields)
    old = replace(decode(terms.definition, terms.metadata), guarded=False, retry=False)
    terms = terms._replace(definition=encode(old), metadata=encode_metadata(old))
    await world.chain.advance(after)
    sent = await owner.send(replace(plan, calls=(world.registry.call("create", terms, salt),)))
    return await owner.get(sent.automation_id)


async def test_a_file_that_has_run_and_aged_is_still_unchanged(
    world, chain, owner, keeper, unchanged
):
    funds = [{"token": world.usdc.address, "amount": 5}, {"token": "native", "amount": 1}]
    other = await world.stand_in("Asset")
    job = world.payment(fund=funds, sweep=[other.address], start="2h", **COUNTING)
    job |= {"runs": "unlimited", "budget": 1}
    made = await owner.create(job)
    await chain.advance(2 * HOUR)
    await keeper.execute(made.id)

    assert (await owner.plan_update(made.id, job)).changes_nothing
    assert await unchanged(owner, made, job) == ()
    renamed = await owner.update(made.id, job | {"name": "renamed"})
    assert renamed.transactions
    assert replace(renamed.definition, metadata=made.definition.metadata) == made.definition


async def test_the_command_says_that_an_unchanged_file_sent_nothing(cli, owner, counter, tmp_path):
    (file := tmp_path / "job.json").write_text(json.dumps(calling(counter)))
    assert (await cli.json("automation", "create", file))["transactions"]
    assert "unchanged. Nothing was sent" in (await cli("automation", "update", 1, file)).err
    same = await cli.json("automation", "update", 1, file, "--no-reseal", "--recompile")
    assert (same["revision"], same["transactions"]) == (1, [])
    batch = await cli.json("automation", "update", 1, file, "--from", owner.address, "--unsigned")
    assert batch["transactions"] == []


async def test_gas_is_kept_when_the_work_is_gone_and_only_the_file_lowers_it(
    world, owner, keeper, unchanged
):
    funder = await world.stand_in("Funder")
    await funder.send("setWaiting", 50)
    job = calling(funder, "serve()", runs=3, every="1h")
    made = await owner.create(job)
    gas = made.definition.gas
    assert gas > 3_000_000
    await keeper.execute(made.id)

    assert await unchanged(owner, made, job) == ()
    assert (await owner.update(made.id, job | {"every": "2h"})).definition.gas == gas
    job["calls"] *= 2
    assert (await owner.update(made.id, job)).definition.gas == gas
    assert (await owner.update(made.id, job | {"gas": 90_000})).definition.gas == 90_000
    assert (await owner.update(made.id, job)).definition.gas == 3_000_000


@pytest.mark.parametrize("is_last", [True, False])
async def test_a_job_created_with_no_work_has_the_gas_for_a_busy_day(
    world, owner, keeper, counter, unchanged, is_last
):
    funder = await world.stand_in("Funder")
    job = calling(funder, "serve()")
    job["calls"] += [] if is_last else calling(counter)["calls"]
    made = await owner.create(job)
    assert made.definition.gas == 3_000_000

    await funder.send("setWaiting", 40)
    assert await unchanged(owner, made, job) == ()
    await keeper.execute(made.id)
    assert await funder.read("served") == 40


async def test_work_that_outgrows_the_gas_is_warned_of_and_new_calls_raise_it(
    world, owner, unchanged
):
    funder = await world.stand_in("Funder")
    await funder.send("setWaiting", 1)
    job = calling(funder, "serve()")
    made = await owner.create(job)
    await funder.send("setWaiting", 30)

    (warning,) = await unchanged(owner, made, job)
    assert "may use 500,000" in warning
    job["calls"] *= 2
    assert (await owner.update(made.id, job)).definition.gas > 2_000_000


async def test_a_relative_start_moves_only_when_the_file_changes_it(chain, owner, counter):
    made = await owner.create(calling(counter, start="2h"))
    await chain.advance(HOUR)
    await owner.update(made.id, extend="1d")
    assert (await owner.update(made.id, calling(counter, start="120m"))).next_due == made.next_due

    moved = await owner.update(made.id, calling(counter, start="121m"))
    assert 0 <= moved.next_due - made.next_due - HOUR - 60 < 60


async def test_a_cron_job_is_unchanged_after_the_clocks_change_until_its_zone_does(
    chain, owner, counter, unchanged
):
    job = calling(counter, duration="800d", runs=9, cron="0 9 * * *", timezone="Europe/London")
    made = await owner.create(job)
    await chain.advance(400 * DAY)
    await unchanged(owner, made, job)

    # The same offset in winter, and another in summer.
    moved = await owner.update(made.id, job | {"timezone": "UTC"})
    assert moved.definition.schedule.offsets == ()
    await unchanged(owner, moved, job | {"timezone": "UTC"})


async def test_a_cron_jobs_start_can_be_brought_forward(owner, counter):
    job = calling(counter, duration="30d", runs=9, cron="0 * * * *")
    made = await owner.create(job | {"start": "10d"})
    assert (await owner.update(made.id, job | {"start": "1d"})).next_due < made.next_due - 8 * DAY


async def test_the_time_of_a_new_cron_line_is_not_taken_for_a_relative_start(owner, counter):
    job = calling(counter, runs=9, cron="* * * * *")
    made = await owner.create(job | {"cron": "0 * * * *"})
    due = (await owner.update(made.id, job)).next_due
    assert (await owner.update(made.id, job | {"start": "10m"})).next_due >= due + 540


async def test_a_resolvers_selector_is_kept_whatever_its_checker_says_today(
    chain, owner, keeper, counter, unchanged
):
    checker = await deploy(chain, "Resolver", counter.address)
    check = {"checker": checker.address, "function": "checker(uint256)", "args": [5]}
    job = {"duration": "1d", "reward": "0.05", "runs": 2}
    job["resolver"] = check | {"target": counter.address}
    made = await owner.create(job)

    await checker.send("setSelector", bytes.fromhex("deadbeef"))
    (warning,) = await unchanged(owner, made, job)
    assert "asks for the function 0xdeadbeef" in warning
    await counter.send("add", 5)
    assert await unchanged(owner, made, job) == ()


async def test_a_file_takes_back_nothing_that_the_options_added(owner, counter, unchanged):
    job = calling(counter, runs="unlimited", budget=1, every="1h")
    made = await owner.create(job)
    raised = await owner.update(made.id, reward="0.1", add_budget="1", extend="1d")

    (warning,) = await unchanged(owner, raised, job)
    assert "raised to 0.1" in warning
    await unchanged(owner, raised, None, reward="0.1")
    with pytest.raises(AutomationRefused, match="never goes down"):
        await owner.update(made.id, job | {"reward": "0.06"})


async def test_a_job_of_0_2_0_is_unchanged_and_gets_its_guard_when_asked(
    world, chain, owner, counter, unchanged, cli
):
    job = calling(counter, start="2h", **COUNTING)
    made = await as_0_2_0_created(world, owner, job)
    await chain.advance(HOUR)

    warnings = " ".join(await unchanged(owner, made, job))
    assert "on_failure" in warnings
    assert "update 1 FILE --recompile" in warnings
    for command in (("show", 1), ("check", 1), ("list",)):
        assert "--recompile" in (await cli("automation", *command)).err
    with pytest.raises(InvalidInput, match="need the job file"):
        await owner.update(made.id, recompile=True)

    new = await owner.update(made.id, job, recompile=True)
    assert (new.definition.guarded, new.definition.retry) == (True, False)
    assert (new.next_due, new.variables) == (made.next_due, made.variables)
    assert (await owner.get(made.id)).warnings == ()
    await unchanged(owner, new, job, recompile=True)


async def test_a_job_of_0_2_0_gets_its_guard_with_a_new_definition_and_is_told(
    world, owner, counter
):
    job = calling(counter, **COUNTING)
    made = await as_0_2_0_created(world, owner, job)
    assert (await owner.update(made.id, job | {"duration": "2d"})).definition == made.definition

    new = await owner.update(made.id, job | {"on_failure": "retry"})
    assert (new.definition.guarded, new.definition.retry) == (True, True)
    assert "also adds" in new.warnings[-1]


@pytest.mark.parametrize(("start", "moves"), [("2h", False), ("110m", True), ("150m", True)])
async def test_a_relative_start_of_0_2_0_is_known_by_when_it_was_set(
    world, chain, owner, counter, start, moves
):
    made = await as_0_2_0_created(world, owner, calling(counter, start="2h"), after=300)
    await chain.advance(HOUR)
    await owner.update(made.id, extend="1d")
    updated = await owner.update(made.id, calling(counter, start=start))
    assert (updated.next_due != made.next_due) == moves
    assert any("write it as a date" in warning for warning in updated.warnings) != moves


def asking(world, question="Buy?", **options):
    compute = {"model": "chat", "input": question} | options
    return world.payment(calls=[{"compute": compute}], when="false")


async def test_a_compute_task_is_sealed_anew_only_if_it_changes(
    world, node, provider, new_client, unchanged
):
    owner = new_client(node.deployment)
    made = await owner.create(asking(world))
    assert made.warnings == ()
    later = await owner.update(made.id, asking(world, expires_in="2h") | {"when": "block > 0"})
    assert later.compute_jobs == made.compute_jobs

    changed = await owner.update(made.id, asking(world, "Bye?"))
    resealed = await owner.update(made.id, asking(world, "Bye?"), reseal=True)
    assert len({made.compute_jobs, changed.compute_jobs, resealed.compute_jobs}) == 3
    await node.stop()
    await unchanged(new_client(node.deployment), resealed, asking(world, "Bye?"))


async def test_a_compute_task_of_0_2_0_is_neither_kept_nor_replaced_on_a_guess(
    world, node, provider, new_client, unchanged
):
    owner = new_client(node.deployment)
    made = await as_0_2_0_created(world, owner, asking(world))
    with pytest.raises(JobFileError, match="--no-reseal"):
        await owner.update(made.id, asking(world))
    await unchanged(owner, made, asking(world), reseal=False)
    assert (await owner.plan_update(made.id, asking(world, "Buy or sell? " * 9))).tasks

    renamed = await owner.update(made.id, asking(world) | {"name": "renamed"}, reseal=False)
    assert renamed.compute_jobs == made.compute_jobs
    await unchanged(owner, renamed, asking(world) | {"name": "renamed"})
