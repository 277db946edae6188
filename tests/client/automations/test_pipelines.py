"""Automations that start compute jobs or wait for them, with a real node and a real keeper."""

import asyncio
import contextlib

import pytest

from piecework import (
    AsyncClient,
    AutomationRefused,
    InvalidInput,
    JobError,
    JobFileError,
    NodeUnreachable,
    PayloadUnconfirmed,
    SpendingLimit,
)
from piecework.devnet.tip import TipAutomation
from piecework.keeper import Keeper
from piecework.protocol.ids import cid_of
from piecework.runtime.tasks import sleep_unless
from tests.cli.invoke import Cli
from tests.client.automations.world import ALICE, BOB, USDC, template
from tests.node.dashboard.pages import visit
from tests.nodeapi.proxy import NodeProxy, instead, refusal
from tests.support.contracts import deploy
from tests.support.waiting import eventually, running

ANSWER = {"choices": [{"message": {"role": "assistant", "content": "Sell."}}]}


@pytest.fixture
def owner(new_client, node):
    return new_client(node.deployment)


def asking(world, question="Buy or sell?", **keys):
    return world.payment(calls=[{"compute": {"model": "chat", "input": question}}], **keys)


def keeping(chain, folder):
    return running(Keeper(chain.deployment, chain.wallet("keeper"), folder / "keeper").run())


async def posted(node, job_id):
    async def known():
        return (await node.http.get(f"/evm/jobs/{job_id}")).is_success

    await eventually(known, timeout=60)


async def test_one_automation_starts_a_compute_job_and_a_second_acts_on_it(
    world, chain, node, provider, owner, tmp_path, monkeypatch, capsys
):
    cli = Cli(node.deployment, tmp_path, monkeypatch, capsys)
    feed = await deploy(chain, "PriceFeed", 100)
    price = {"read": feed.address, "function": "latestAnswer()(int256)"}
    first = await owner.create(asking(world, vars={"price": price}, when="price < 50"))
    (job_id,) = first.compute_jobs
    terms = {"job": job_id, "payee": ALICE, "token": world.usdc, "amount": 2}
    second = await owner.create(template("pay-on-settlement", **terms))
    before = await world.tokens_of(owner.address)

    async with keeping(chain, tmp_path):
        # Long after an order that was dated at the creation would have expired.
        await chain.advance(20 * 3_600)
        await feed.send("set", 49)
        assert (await owner.wait(first.id, timeout=60)).awaits_sweep
        await posted(node, job_id)
        task = await provider.open_task(job_id)
        assert (task.owner, task.input) == (first.account, {"input": "Buy or sell?"})
        assert await world.tokens_of(ALICE) == 0

        await provider.answer(job_id, ANSWER, 3)
        assert (await owner.wait(second.id, timeout=60)).status == "executed"

        async def swept():
            return not (await owner.get(first.id)).awaits_sweep

        await eventually(swept, timeout=60)

    assert job_id in (await cli("automation", "show", first.id)).out
    result = await cli.json("compute", "result", job_id)
    assert result["result"] == ANSWER
    assert await world.tokens_of(ALICE) == 2 * USDC
    assert await world.tokens_of(owner.address) == before + USDC - result["cost"]
    async with AsyncClient(node.deployment, key=chain.wallet("keeper")) as other_client:
        with pytest.raises(JobError, match="the key of the automation's owner"):
            await other_client.result(job_id)


async def test_an_update_seals_and_stores_its_new_task(world, node, provider, owner, keeper):
    made = await owner.create(asking(world))
    (job_id,) = (await owner.update(made.id, asking(world, "Hold?"))).compute_jobs
    await keeper.execute(made.id)
    await posted(node, job_id)
    assert (await provider.open_task(job_id)).input == {"input": "Hold?"}


async def test_a_compute_call_that_could_not_work_is_rejected_before_any_money_moves(
    world, chain, node, provider, owner, new_client
):
    job, head = asking(world), await chain.head()
    unknown = world.payment(calls=[{"compute": {"model": "chap", "input": "?"}}])
    for client, attempt, error, reason in [
        (owner, unknown, JobFileError, r"calls\[0\].compute: The model 'chap' is unknown"),
        (owner, asking(world, tokens="0.01"), JobFileError, "Fund at least"),
        (new_client(node.deployment, max_job_cost="0.01"), job, SpendingLimit, "max_job_cost"),
        (new_client(node.deployment, max_total_cost="0.01"), job, SpendingLimit, "max_total_cost"),
        (new_client(node.deployment, owner=BOB), job, InvalidInput, "sealed to its owner's key"),
    ]:
        with pytest.raises(error, match=reason):
            await client.create(attempt)

    await node.stop()
    with pytest.raises(NodeUnreachable):
        await new_client(node.deployment).create(job)
    assert await chain.head() == head


async def test_an_unconfirmed_task_was_uploaded_first_and_does_not_hide_the_id(
    world, node, provider, new_client, keeper
):
    async with NodeProxy(node.url) as wire:
        wire.on("/v1/automations/1/containers", instead(refusal(400, "invalid_request_error")))
        with pytest.raises(PayloadUnconfirmed, match="Automation 1 is on chain") as caught:
            await new_client(node.deployment, node_url=wire.url).create(asking(world))

    (job_id,) = (await keeper.execute(caught.value.automation_id)).compute_jobs
    await posted(node, job_id)
    assert (await provider.open_task(job_id)).input == {"input": "Buy or sell?"}


@contextlib.asynccontextmanager
async def tipping_for_a_job(node, automations, reports, key=None):
    async with (
        AsyncClient(node.deployment, key=key) as client,
        TipAutomation(node.deployment, automations, reports.append) as tipping,
    ):
        draft = await client.prepare("chat", "Hello")
        await tipping.create_for(draft)
        await client.post(draft)
        yield tipping, draft.job_id


async def test_with_no_keeper_the_demo_runs_its_automation_and_keeps_the_reward(
    world, node, provider, owner, reports
):
    async with tipping_for_a_job(node, owner, reports) as (tipping, job_id):
        await provider.answer(job_id, ANSWER)
        before = [await world.tokens_of(who.address) for who in (owner, provider)]
        assert (await tipping.outcome(0.05)).status == "executed"
    after = [await world.tokens_of(who.address) for who in (owner, provider)]
    assert after == [before[0] + 10_000, before[1] + 10_000]


async def test_a_demo_that_fails_deletes_its_automation(node, provider, owner, reports):
    with pytest.raises(AutomationRefused, match="on purpose"):
        async with tipping_for_a_job(node, owner, reports):
            raise AutomationRefused("on purpose")
    assert (await owner.get(1)).status == "cancelled"


async def test_an_interrupted_demo_deletes_its_automation_though_it_has_to_wait(
    node, provider, owner, reports, monkeypatch
):
    async def after_a_pause(automation_id, delete=owner.delete):
        await sleep_unless(0, asyncio.Event())
        await delete(automation_id)

    async def interrupted():
        async with tipping_for_a_job(node, owner, reports):
            asyncio.current_task().cancel()
            await asyncio.Event().wait()

    monkeypatch.setattr(owner, "delete", after_a_pause)
    await asyncio.wait([asyncio.create_task(interrupted())])
    assert (await owner.get(1)).status == "cancelled"


async def test_a_wallet_with_no_eth_gets_the_demo_without_its_automation(
    chain, node, provider, new_client, reports
):
    wallet = await chain.new_wallet(tokens=USDC)
    automations = new_client(key=wallet)
    async with tipping_for_a_job(node, automations, reports, wallet) as (tipping, _):
        assert await tipping.outcome(60) is None
    assert "goes on without its automation" in reports[-1]


async def test_a_location_in_another_call_is_not_taken_for_the_tasks(world, node, provider, owner):
    job = asking(world, when="false")
    note = {"to": ALICE, "function": "publish(string)", "args": [cid_of(b"a file")]}
    made = await owner.create(job | {"calls": [note, *job["calls"]], "undeployed": ALICE})
    assert len(made.compute_jobs) == 1


async def test_after_an_update_only_the_compute_job_that_will_start_is_shown(
    world, node, provider, owner
):
    made = await owner.create(asking(world, when="false"))
    plan = await owner.plan_update(made.id, asking(world, "Hold?", when="false"))
    await owner.send(plan)
    (old,), new = made.compute_jobs, plan.tasks[0].job_id
    assert (await owner.update(made.id, extend="1d")).compute_jobs == (new,)
    await node.sync()
    assert (await node.get(f"/v1/automations/{made.id}"))["compute_jobs"] == [new]
    assert (await node.get("/v1/automations"))["automations"][0]["compute_jobs"] == [new]
    links = (await visit(node, f"/automations/{made.id}")).html
    assert (f"/jobs/{old}" in links, f"/jobs/{new}" in links) == (False, True)
    assert (await owner.update(made.id, world.payment(when="false"))).compute_jobs == ()
