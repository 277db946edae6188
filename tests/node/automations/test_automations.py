"""The node's index of automations, against the registry."""

import base64
import time

import pytest
from sqlalchemy import select

from piecework import AsyncAutomations
from piecework.node.blobs.tables import small_blobs
from piecework.protocol.ids import cid_of
from tests.support import eventually
from tests.support.contracts import counting, deploy
from tests.support.node import DAY, refusal_of


@pytest.fixture
async def owner(node):
    async with AsyncAutomations(node.deployment) as client:
        yield client


@pytest.fixture
async def counter(chain):
    return await deploy(chain, "Counter")


async def shown(node, path="", **filters):
    await node.sync()
    return await node.get(f"/v1/automations{path}", **filters)


async def test_an_automation_and_its_runs_are_what_the_registry_says(node, chain, owner, counter):
    tally = {"done": {"start": 0, "on_success": "done + 1"}}
    job = counting(counter, name="<b>count</b>", labels=["a"], runs=5, when="done < 9", vars=tally)
    created = await owner.create(job | {"on_failure": "fail"})
    await owner.execute(created.id)
    await counter.send("setBroken", True)
    await owner.execute(created.id)

    served = await shown(node, f"/{created.id}")
    row = await chain.contracts.automation_registry.read("getJob", created.id)
    fields = ("owner", "account", "revision", "created_at", "expires_at", "runs", "failures")
    assert [served[name] for name in fields] == [*row[2:5], *row[6:8], *row[9:11]]
    assert (served["status"], served["budget"], served["variables"]) == ("pending", "0.03", ["1"])
    assert (served["name"], served["labels"]) == ("<b>count</b>", ["a"])

    runs = (await shown(node, f"/{created.id}/runs"))["runs"]
    assert [(r["number"], r["succeeded"], r["failed_call"], r["reason"]) for r in runs] == [
        (2, False, 0, "broken"),
        (1, True, None, None),
    ]
    assert (await shown(node, f"/{created.id}/runs", limit=1, offset=1))["runs"] == runs[1:]
    assert (await node.http.get("/v1/automations/99/runs")).status_code == 404


async def test_the_api_and_the_metrics_give_the_health_that_the_sdk_does(node, owner, counter):
    await owner.create(counting(counter, when="runs > 0"))
    await owner.create(counting(counter))
    await owner.delete((await owner.create(counting(counter))).id)
    await counter.send("setBroken", True)
    expected = [(job.health, job.health_cause) for job in await owner.list()]
    assert [state for state, _ in expected] == ["ok", "failing", "ok"]

    async def served():
        listed = (await shown(node, order="newest"))["automations"]
        return [(job["health"], job["health_cause"]) for job in listed] == expected

    await eventually(served)
    assert (await shown(node, "/2"))["health"] == "failing"
    (counts,) = [m for m in await node.metrics.metrics() if m.name == "piecework_automations"]
    found = {sample.labels["health"]: sample.value for sample in counts.samples if sample.value}
    assert found == {"ok": 1, "failing": 1}


@pytest.mark.both_databases
async def test_a_run_on_a_log_names_its_keeper_after_a_late_companion_and_a_reorg(
    node, chain, owner, counter, monkeypatch
):
    async def runs():
        listed = (await shown(node, f"/{job.id}/runs"))["runs"]
        return [(run["keeper"].lower(), run["log"] and run["log"]["block"]) for run in listed]

    async def run_on_a_log():
        await chain.advance(1)
        await chain.curate(usdc.call("mint", owner.address, 1))
        return owner.address, (await owner.execute(job.id)).history[-1].log.block

    usdc, deployment = chain.contracts.usdc, chain.deployment
    signature = "Transfer(address indexed sender, address indexed to, uint256 value)"
    event = {"address": usdc.address, "signature": signature}
    job = await owner.create(counting(counter, event=event, runs=5))
    addresses = deployment.contracts.model_copy(update={"event_trigger": None})
    with monkeypatch.context() as patch:
        patch.setattr(chain, "deployment", deployment.model_copy(update={"contracts": addresses}))
        await node.restart()
    first = await run_on_a_log()
    assert await runs() == [(deployment.contracts.event_trigger, None)]

    await node.restart()
    assert await runs() == [first]
    snapshot = await chain.snapshot()
    assert [await run_on_a_log(), first] == await runs()
    await chain.revert(snapshot)
    await chain.mine(5)
    await owner.withdraw()
    assert await runs() == [first]


async def test_automations_are_listed_by_owner_and_status(node, chain, owner, counter):
    async def listed(**filters):
        return [job["id"] for job in (await shown(node, **filters))["automations"]]

    for duration in ("1h", "1d", "1d"):
        await owner.create(counting(counter, duration=duration))
    await owner.delete(3)
    assert await listed(status="pending") == [1, 2]
    assert await listed(order="newest", limit=2) == [3, 2]
    assert await listed(owner=chain.wallet("keeper").address) == []

    await chain.advance(3_601)
    await eventually(lambda: listed(status="evicted"))  # The node reads the clock only so often.
    assert await listed(status="cancelled", owner=owner.address) == [3]
    assert (await listed(status="evicted"), await listed(status="pending")) == ([1], [2])


@pytest.mark.both_databases
async def test_a_reorg_takes_back_runs_endings_and_creations(node, chain, owner, counter):
    await owner.create(counting(counter))
    before = await shown(node, "/1")
    fork = await chain.snapshot()
    await owner.execute(1)
    await owner.create(counting(counter))
    assert (await shown(node, "/1"))["ended_because"] == "runs_used_up"

    await chain.revert(fork)
    await chain.mine(8)
    after = await shown(node, "/1")
    assert after == before | {"as_of_block": after["as_of_block"]}
    assert (await shown(node, "/1/runs"))["runs"] == []
    assert len((await shown(node))["automations"]) == 1


async def test_a_payload_is_kept_for_as_long_as_its_automation_may_need_it(node, owner, provider):
    await owner.create(
        {
            "duration": "100d",
            "reward": "0.01",
            "fund": [{"token": node.deployment.contracts.usdc, "amount": "1"}],
            "calls": [{"compute": {"model": "chat", "input": "Hello"}}],
        }
    )
    await node.sync()
    container = await node.database.read(lambda db: db.scalar(select(small_blobs.c.content)))

    async def held_after(days):
        await node.collect_blobs(int(time.time()) + days * DAY)
        return (await node.http.get(f"/ipfs/{cid_of(container)}")).is_success

    async def store(content):
        body = {"container": base64.b64encode(content).decode()}
        return await node.http.post("/v1/automations/1/containers", json=body)

    assert refusal_of(await store(container + b"x")) == (400, "unknown_container")
    assert (await store(container)).status_code == 200
    assert await held_after(20)
    await node.restart(unpaid_retention_days=100)
    await owner.delete(1)
    assert refusal_of(await store(container)) == (400, "automation_ended")
    assert (await held_after(29), await held_after(31)) == (True, False)
