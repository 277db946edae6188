"""`apply`, `pause` and `resume` in the SDK, on the real registry."""

import asyncio
from types import SimpleNamespace

import pytest

from piecework import AutomationRefused, InsufficientFunds, InvalidInput
from piecework.chain.abi.calls import Call
from piecework.chain.errors import Reverted
from piecework.chain.tx import transactions
from piecework.client.automations.plan_sender import PlanSender
from piecework.protocol.ids import from_hex
from tests.client.automations.test_event_jobs import TRANSFER, Runner
from tests.client.automations.world import ALICE, BOB, DAY, HOUR, USDC


def actions(steps):
    return [(step.id, step.action) for step in steps]


def warnings(step):
    return " ".join(step.plan.warnings)


@pytest.fixture
def plain(world):
    """A job on the default account, whose creation the registry would accept twice."""
    approve = {"to": world.usdc.address, "function": "approve(address,uint256)", "args": [BOB, 1]}
    return {"name": "plain", "duration": "30d", "reward": "0.05", "calls": [approve]}


async def test_an_update_keeps_the_account_the_state_and_the_schedule(owner, keeper, chain, world):
    state = {"paid": {"start": 0, "on_success": "paid + 1"}, "began": {"start": "now"}}
    job = world.payment(5, name="pay", duration="30d", runs=5, start="1h", every="1d", vars=state)
    planned = (await owner.plan_apply({"a": job})).steps[0]
    assert actions(await owner.apply({"a": job})) == [(1, "create")]
    await chain.advance(2 * HOUR)
    before, head = await keeper.execute(1), await chain.head()
    assert before.account == planned.plan.account == await owner.account("pay#1")

    assert actions(await owner.apply({"moved": job})) == [(1, "unchanged")]
    assert await chain.head() == head

    (step,) = await owner.apply({"a": job | {"when": "paid < 4"}})
    after = await owner.get(1)
    assert (step.action, step.diff) == ("update", ("+ when: paid < 4",))
    for kept in ("account", "variables", "next_due", "runs", "budget", "expires_at"):
        assert getattr(after, kept) == getattr(before, kept)
    assert await world.tokens_of(after.account) == 4 * USDC


async def test_time_and_budget_are_renewed_once_and_funds_never(owner, keeper, chain, world):
    job = world.payment(
        5, name="pay", duration="30d", runs="unlimited", budget="0.15", when="block > 0"
    )
    await owner.apply({"a": job})
    await keeper.execute(1)
    await chain.advance(19 * DAY)
    assert actions(await owner.apply({"a": job})) == [(1, "unchanged")]

    await keeper.execute(1)
    await chain.advance(2 * DAY)
    assert actions(await owner.apply({"a": job})) == [(1, "update")]
    assert actions(await owner.apply({"a": job})) == [(1, "unchanged")]
    renewed = await keeper.execute(1)
    assert renewed.expires_at == pytest.approx(await chain.now() + 30 * DAY, abs=60)
    assert (renewed.budget, await world.tokens_of(renewed.account)) == (100_000, 2 * USDC)


async def test_a_finished_job_runs_again_only_when_its_id_is_given(owner, keeper, world):
    job = world.payment(2, name="pay", runs=2, when="block > 0")
    await owner.apply({"a": job})
    old = await keeper.execute(1)
    assert "1 of its 2 runs left" in warnings((await owner.apply({"a": job}))[0])
    await keeper.execute(1)

    (step,) = await owner.apply({"a": job | {"runs": 3, "when": "block > 1"}})
    assert actions([step]) == [(1, "unchanged")]
    assert "after 2 runs, so it is not created again without --replace 1" in warnings(step)

    (step,) = await owner.apply({"a": job}, replace=[1])
    assert actions([step]) == [(2, "create")]
    assert f"new address, {(await owner.get(2)).account}" in warnings(step)
    assert f"granted to {old.account}" in warnings(step)
    with pytest.raises(InvalidInput, match="Cannot replace automation 2"):
        await owner.apply({"a": job}, replace=[2])

    await keeper.execute(2)
    await owner.delete(2)
    assert actions(await owner.apply({"a": job}, replace=[1])) == [(2, "unchanged")]


async def test_a_daily_apply_never_repeats_what_an_expired_job_paid(
    owner, keeper, chain, world, plain
):
    endless = {"duration": "1d", "runs": "unlimited", "budget": 1}
    jobs = {
        "counted": plain | {"name": "counted", "duration": "1d", "runs": 2, "every": "1h"},
        "funded": world.payment(name="funded", every="1h") | endless,
        "weekly": plain | endless | {"name": "weekly", "every": "7d"},
        "hourly": plain | endless | {"name": "hourly", "every": "1h"},
    }
    for step in await owner.apply(jobs):
        await keeper.execute(step.id)
    await chain.advance(2 * DAY)
    steps = await owner.apply(jobs)
    assert actions(steps) == [(1, "unchanged"), (2, "unchanged"), (3, "unchanged"), (5, "create")]
    assert "evict 2" in warnings(steps[1])
    await chain.advance(5 * DAY)
    assert actions(await owner.apply({"weekly": jobs["weekly"]})) == [(6, "create")]


async def test_a_job_that_was_paused_and_deleted_comes_back_paused(owner, plain):
    await owner.apply({"a": plain})
    await owner.pause(1)
    await owner.delete(1)
    await owner.apply({"a": plain})
    assert (await owner.get(2)).paused


async def test_a_pause_outlasts_updates_renewals_and_expiry(owner, keeper, chain, world):
    job = world.payment(2, name="pay", runs=2, keepers=[keeper.address], stop_when="runs > 5")
    job["when"] = "block > 0"
    await owner.apply({"a": job})
    paused = await owner.pause(1)
    assert (paused.health, (await owner.pause(1)).transactions) == ("paused", ())
    assert "still expires" in paused.warnings[-1]
    assert actions(await owner.apply({"a": job})) == [(1, "unchanged")]

    await chain.advance(20 * HOUR)
    assert actions(await owner.apply({"a": job | {"when": "block > 1"}})) == [(1, "update")]
    assert (await owner.update(1, reward="0.06")).health == "paused"
    with pytest.raises(AutomationRefused, match="paused"):
        await keeper.execute(1)
    with pytest.raises(AutomationRefused, match="another wallet"):
        await keeper.resume(1)

    await chain.advance(2 * DAY)
    (step,) = await owner.apply({"a": job})
    assert (step.id, (await owner.get(2)).paused) == (2, True)
    assert "evict 1" in warnings(step)
    assert (await owner.resume(2)).definition == paused.definition
    assert (await keeper.execute(2)).runs == 1


async def test_an_event_job_keeps_its_logs_through_a_pause_and_an_update(owner, chain, world):
    event = {"address": world.usdc.address, "signature": TRANSFER}
    job = world.payment(2, name="pay", runs=2, event=event, when=f"event.to == {BOB}")
    await owner.apply({"a": job})
    automation, runner = await owner.pause(1), Runner(chain)
    await chain.advance(5)
    await world.mint(BOB, USDC)
    receipts = await runner.latest()
    assert actions(await owner.apply({"a": job})) == [(1, "unchanged")]

    (step,) = await owner.apply({"a": job | {"when": f"event.to == {BOB} and event.value > 0"}})
    assert [line[:7] for line in step.diff] == ["- when:", "+ when:"]
    with pytest.raises(AutomationRefused, match="paused"):
        await owner.execute(1)
    assert "Logs from while it was paused" in (await owner.resume(1)).warnings[-1]
    assert await runner.attempt(automation, receipts) is None
    assert await world.tokens_of(ALICE) == USDC


async def test_every_fault_is_reported_before_anything_is_sent(owner, chain, world, plain):
    jobs = {name: plain | {"name": name} for name in ("cheap", "funded", "twin")}
    await owner.apply(jobs)
    await owner.create(jobs["twin"])
    head = await chain.head()
    with pytest.raises(InvalidInput, match='twin: Automations 3 and 4 have the same name, "twin"'):
        await owner.apply(jobs)

    with pytest.raises(InvalidInput) as refused:
        await owner.apply(
            {
                "good": plain,
                "cheap": jobs["cheap"] | {"reward": "0.01"},
                "funded": world.payment(name="funded"),
                "elsewhere": plain | {"name": "elsewhere", "chain": "base"},
            }
        )
    cheap, funded, elsewhere, last = str(refused.value).splitlines()
    assert cheap.startswith("cheap: Cannot update automation 1. A reward never goes down")
    assert "new address" in funded
    assert (elsewhere[:10], last) == ("elsewhere:", "Nothing was sent.")

    with pytest.raises(InsufficientFunds, match="needs 12000"):
        await owner.apply({name: world.payment(6_000, name=name) for name in "ab"})
    assert await chain.head() == head


async def test_prune_deletes_only_named_jobs_of_a_folder_that_it_recognises(owner, plain):
    await owner.apply({"a": plain, "b": plain | {"name": "old"}})
    await owner.create(plain | {"name": ""})
    with pytest.raises(InvalidInput, match=r"would delete every named one \(1, 2\)"):
        await owner.apply({"c": plain | {"name": "other"}}, prune=True)
    with pytest.raises(InvalidInput, match="from 1 to 500 jobs"):
        await owner.apply({}, prune=True)

    assert actions(await owner.apply({"a": plain})) == [(1, "unchanged")]
    assert actions(await owner.apply({"a": plain}, prune=True)) == [(2, "delete"), (1, "unchanged")]
    assert [each.id for each in await owner.list(status="pending")] == [3, 1]

    await owner.create(plain | {"name": "stray"})
    await owner.execute(1)
    assert actions(await owner.apply({"a": plain}, prune=True)) == [(4, "delete"), (1, "unchanged")]


async def test_a_name_that_only_looks_the_same_is_the_same(owner, plain):
    await owner.apply({"a": plain | {"name": "caf\u00e9 rent"}})
    pasted = plain | {"name": "cafe\u0301\u00a0rent "}
    assert actions(await owner.apply({"a": pasted}, prune=True)) == [(1, "update")]


async def test_a_failed_job_is_created_again_once_its_file_changes(owner, keeper, world, plain):
    overdraft = world.payment()["calls"]
    job = plain | {"on_failure": "fail", "calls": overdraft}
    await owner.apply({"a": job})
    assert (await keeper.execute(1)).status == "failed"
    assert actions(await owner.apply({"a": job})) == [(1, "unchanged")]
    (step,) = await owner.apply({"a": job | {"gas": 900_000}})
    assert actions([step]) == [(2, "create")]
    assert "new address" not in warnings(step)


async def test_machines_that_apply_at_once_create_and_fund_each_job_once(new_client, world, plain):
    async def race(tokens):
        jobs = {"a": plain, "b": world.payment(tokens, name="pay")}
        results = await asyncio.gather(*(new_client().apply(jobs) for _ in range(4)))
        assert [[step.id for step in steps] for steps in results] == [[1, 2]] * 4

    await race(1)
    await race(3)
    pay, other = await new_client().list()
    assert (other.revision, pay.revision, await world.tokens_of(pay.account)) == (1, 2, 3 * USDC)


async def test_a_transaction_that_loses_its_nonce_is_not_sent_again(
    owner, new_client, plain, monkeypatch
):
    await owner.apply({"a": plain | {"name": "first"}})
    broadcast, rival = transactions.broadcast, new_client()

    async def overtaken(rpc, signer, record, fees):
        if record.to == owner._registry.contract.address:
            monkeypatch.setattr(transactions, "broadcast", broadcast)
            await rival.create(plain | {"description": "The rival's."})
        await broadcast(rpc, signer, record, fees)

    monkeypatch.setattr(transactions, "broadcast", overtaken)
    assert actions(await owner.apply({"a": plain})) == [(2, "update")]
    assert len(await owner.list()) == 2


@pytest.mark.parametrize("sent", [1, 2])
async def test_an_interrupted_apply_is_finished_by_the_next(owner, world, plain, monkeypatch, sent):
    jobs, send, count = (
        {"a": plain, "b": world.payment(name="pay")},
        PlanSender._send,
        iter(range(9)),
    )

    async def killed(*args):
        receipt = await send(*args)
        if next(count) + 1 == sent:
            raise ConnectionAbortedError
        return receipt

    monkeypatch.setattr(PlanSender, "_send", killed)
    with pytest.raises(ConnectionAbortedError):
        await owner.apply(jobs)
    steps = await owner.apply(jobs)
    assert actions(steps) == [(1, "create" if sent == 1 else "unchanged"), (2, "create")]
    assert await world.usdc.read("allowance", owner.address, world.registry.address) == 0


async def test_logs_that_lag_do_not_cause_a_second_creation(owner, plain, monkeypatch):
    await owner.apply({"a": plain})
    call, lagging = owner._registry.rpc.call, iter([True, True])

    async def lag(method, *params, **options):
        if method == "eth_getLogs" and next(lagging, False):
            return []
        return await call(method, *params, **options)

    monkeypatch.setattr(owner._registry.rpc, "call", lag)
    assert actions(await owner.apply({"a": plain})) == [(1, "unchanged")]


@pytest.fixture
async def safe(new_client, chain):
    """An owner whose batches are sent call by call."""
    wallet = await chain.new_wallet(tokens=20 * USDC, coin=True)
    client = new_client(owner=wallet.address)

    async def batch_for(**jobs):
        return (await client.safe_batch((await client.plan_apply(jobs)).total))["transactions"]

    async def execute(batch):
        for each in batch:
            call = Call(each["to"].lower(), from_hex(each["data"]), int(each["value"]))
            await chain.send(wallet, call)

    return SimpleNamespace(client=client, batch_for=batch_for, execute=execute)


async def test_a_safes_batch_cannot_create_or_fund_an_account_twice(safe, world, plain):
    for tokens, refusal in [(1, "DivisionByZero"), (3, "StaleDefinition")]:
        batch = await safe.batch_for(b=world.payment(tokens, name="pay"), a=plain)
        await safe.execute(batch)
        with pytest.raises(Reverted, match=refusal):
            await safe.execute(batch)
        assert await world.tokens_of(await safe.client.account("pay#1")) == tokens * USDC
    assert await safe.batch_for(b=world.payment(3, name="pay"), a=plain) == []


async def test_a_safes_update_cannot_add_funds_twice(safe, world):
    await safe.execute(await safe.batch_for(a=world.payment(1, name="pay")))
    plan = await safe.client.plan_update(1, world.payment(3, name="pay"))
    batch = (await safe.client.safe_batch(plan))["transactions"]
    await safe.execute(batch)
    with pytest.raises(Reverted, match="StaleDefinition"):
        await safe.execute(batch)


async def test_of_two_batches_that_would_create_a_job_only_the_first_executed_does(
    safe, owner, plain
):
    jobs = {}
    for name in ("a", "b"):
        jobs[name] = plain | {"name": name}
        older = await safe.batch_for(**jobs)
        newer = await safe.batch_for(**jobs | {name: jobs[name] | {"description": "edited"}})
        await owner.create(plain)  # Another owner's jobs do not void a batch.
        await safe.execute(newer)
        with pytest.raises(Reverted, match="DivisionByZero"):
            await safe.execute(older)
    assert [each.name for each in await safe.client.list()] == ["b", "a"]
