"""The pages about automations and keepers, by plain HTTP."""

import asyncio

import pytest

from piecework import AsyncAutomations
from tests.node.dashboard.pages import HOSTILE, SHOWN_AS, exported, visit
from tests.support.contracts import counting
from tests.support.node import DAY, HOUR


async def test_an_automation_shows_its_clauses_budget_runs_and_failures(
    node, chain, owner, counter, monkeypatch
):
    count = {"read": counter.address, "function": "count()(uint256)"}
    when = "count < 1 and runs < 9"
    job = counting(counter, runs=5, every="1h", when=when, vars={"count": count})
    await owner.create(job | {"on_failure": "fail"})
    page = await visit(node, "/automations/1")
    assert page["verdict"] == "Waiting for a keeper: it can run now."
    assert page["due"].startswith("Next due Now")
    assert "True count < 1 count is 0" in page["condition-1"]

    keeper = chain.wallet("keeper")
    async with AsyncAutomations(node.deployment, key=keeper) as errands:
        await counter.send("setBroken", True)
        await errands.execute(1)
        page = await visit(node, "/automations/1")
        assert page["verdict"].startswith("Failing: its last run failed")
        assert page["due"].startswith("Next due in ")
        assert "every 1h" in page["due"]

        await counter.send("setBroken", False)
        await chain.advance(HOUR)
        await errands.execute(1)
    await chain.advance(HOUR)
    page = await visit(node, "/automations/1")
    assert page["verdict"] == "Not running now: its condition is false."
    assert "False count < 1 count is 1 True runs < 9 runs is 2" in page["condition-1"]
    assert "0.03 tokens Enough for its 3 remaining runs" in page["budget"]
    assert ("Call 1 failed broken" in page["run-1"], "Succeeded" in page["run-2"]) == (True, True)
    assert "0.03 in the budgets of 1 automation" in (await visit(node, "/"))["escrow"]
    assert " 0.02 100% 2 1 0 " in (await visit(node, "/keepers"))[f"keeper-{keeper.address}"]

    monkeypatch.setattr("piecework.node.dashboard.pages.automation.RUN_ROWS", 1)
    newest = await visit(node, "/automations/1")
    earlier = await visit(node, newest.next)
    assert (newest.ids("run-"), earlier.ids("run-"), earlier.next) == (["2"], ["1"], None)

    await chain.advance(DAY)
    assert "Expired: it expired at" in (await visit(node, "/automations/1"))["verdict"]


async def test_automations_are_searched_paged_and_exported(node, owner, counter, monkeypatch):
    await owner.create(counting(counter, name="Überweisung 100%", labels=["Payroll"]))
    await owner.create(counting(counter, name=HOSTILE))
    await owner.create(counting(counter))
    await owner.delete(3)

    async def found(query):
        return (await visit(node, f"/automations?{query}")).ids("automation-")

    for query in ("q=üBER", "q=payroll", "q=%25", "q=%231"):
        assert await found(query) == ["1"]
    assert await found(f"q={owner.address}&status=pending") == ["2", "1"]
    assert await found("status=cancelled") == await found("q=3") == ["3"]
    assert "Now It has no schedule" in (await visit(node, "/automations/1"))["due"]
    assert "its owner deleted it" in (await visit(node, "/automations/3"))["verdict"]

    monkeypatch.setattr("piecework.node.dashboard.pages.automations.PAGE_ROWS", 2)
    monkeypatch.setattr("piecework.node.dashboard.export.ROWS_AT_ONCE", 2)
    last = await visit(node, (await visit(node, "/automations")).next)
    assert (last.ids("automation-"), last.next) == (["1"], None)
    names = [row["name"] for row in await exported(node, "/automations.csv")]
    assert names == ["", f"'{SHOWN_AS}", "Überweisung 100%"]


@pytest.mark.both_databases
async def test_one_whose_last_run_failed_is_found_as_failed_and_not_as_executed(
    node, owner, counter
):
    for runs in (1, 1, 5, 5, 5):
        await owner.create(counting(counter, runs=runs, when="runs < 9", on_failure="fail"))
    await owner.execute(1)
    await counter.send("setBroken", True)
    for number in (2, 3, 4):
        await owner.execute(number)
    await owner.delete(4)

    for status, numbers in {"failed": ["3", "2"], "executed": ["1"], "pending": ["5", "3"]}.items():
        assert (await visit(node, f"/automations?status={status}")).ids("automation-") == numbers


async def test_a_page_view_never_fetches_an_outside_value(node, owner, counter):
    connections = []

    def hang_up(_, writer):
        connections.append(writer)
        writer.close()

    async with await asyncio.start_server(hang_up, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/rain"
        rain = {"url": url, "path": "mm", "type": "uint", "signer": owner.address, "max_age": "5m"}
        await owner.create(counting(counter, vars={"rain": rain}, when="rain > 2"))
        page = await visit(node, "/automations/1")

    assert connections == []
    assert "only its keeper fetches" in page["verdict"]
    assert page["condition-1"].endswith("Unknown rain > 2 rain is fetched only by its keeper")
