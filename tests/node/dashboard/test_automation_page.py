"""What one automation's page tells of its calls, revisions and money, by plain HTTP."""

import html
import re
import shlex
from types import SimpleNamespace

import pytest

from piecework import AsyncAutomations
from piecework.cli import app
from piecework.node.dashboard.automation_text import budget_covers, on_failure
from piecework.node.dashboard.formats import short
from tests.node.dashboard.pages import PAYEE, paying, visit
from tests.support.commands import run
from tests.support.contracts import counting
from tests.support.node import DAY


def commands_on(page):
    return [html.unescape(text) for text in re.findall(r'"command"><code>(.*?)<', page.html)]


def follow(command, node):
    done = run("sh", "-c", command, PIECEWORK_DEPLOYMENT=node.deployment_file)
    assert done.returncode == 0, done.stderr
    return done.stdout


async def test_its_calls_funds_until_and_each_revision_are_shown(
    node, chain, owner, counter, monkeypatch
):
    usdc = chain.deployment.contracts.usdc
    job = paying(usdc, "2e6", runs=3, until="runs >= 2", cron="0 9 * * SAT,SUN", duration="30d")
    job |= {"timezone": "Europe/Berlin", "fund": [{"token": usdc, "amount": "500"}]}
    job["calls"].append({"to": counter.address, "function": "add(uint256)", "args": "=runs + 1"})
    await owner.create(job)
    await owner.update(1, job | {"reward": "0.02"})
    await owner.pause(1)
    page = await visit(node, "/automations/1")

    assert f"Call 1 transfer({PAYEE}, 2_000_000) To {short(usdc)}" in page["calls-1"]
    assert f"Call 2 add(=runs + 1) To {short(counter.address)}" in page["calls-1"]
    assert page["until"].endswith("runs >= 2")
    assert "Holds 500.00 tokens Was funded with 500.00 tokens" in page["account"]
    assert page["due"] == 'Next due Paused cron "0 9 * * SAT,SUN" Europe/Berlin'
    assert "It has no condition beyond its schedule." in page["condition-1"]
    assert page["revision-2"].endswith("- reward: 0.01 + reward: 0.02")
    assert page["revision-3"].endswith("+ paused")

    monkeypatch.setattr("piecework.node.dashboard.pages.automation.REVISION_ROWS", 2)
    pages = [await visit(node, f"/automations/1?page={number}") for number in (1, 2, 10**17)]
    assert [page.ids("revision-") for page in pages] == [["3", "2"], ["1"], []]


async def test_money_that_a_paused_token_held_back_is_shown_until_its_commands_collect_it(
    node, chain, owner
):
    usdc = chain.contracts.usdc
    fund = [{"token": usdc.address, "amount": "500"}]
    await owner.create(paying(usdc.address, "1", reward="1", runs=4, every="1h", fund=fund))
    await chain.curate(usdc.call("pause"))
    (deletion,) = (await owner.delete(1)).transactions
    await chain.curate(usdc.call("unpause"))
    page = await visit(node, "/automations/1")
    assert "503.80 tokens are waiting" in page["waiting"]
    assert "3.80 tokens Cancellation fee 0.20" in page["ending"]
    assert re.search(rf"Transaction {short(deletion)} Ended 20.* UTC$", page["ending"])

    before = await usdc.read("balanceOf", owner.address)
    for command in commands_on(page):
        follow(command, node)
    assert await usdc.read("balanceOf", owner.address) - before == 503_800_000
    assert "waiting" not in (await visit(node, "/automations/1")).texts


async def test_an_expired_one_says_how_to_evict_it_and_then_who_did(node, chain, owner, counter):
    await owner.create(counting(counter, runs=3, every="1h"))
    await chain.advance(DAY + 60)
    page = await visit(node, "/automations/1")
    assert "Its budget of 0.03 tokens goes back" in page["waiting"]
    (command,) = commands_on(page)
    follow(command, node)
    page = await visit(node, "/automations/1")
    assert page["status"] == "Evicted"
    assert commands_on(page) == ["piecework automation withdraw"]  # For the eviction's reward.
    assert f"0.03 tokens Cancellation fee 0.00 Ended by {short(owner.address)}" in page["ending"]


async def test_a_run_on_a_log_shows_the_log_and_the_keeper_who_brought_it(
    node, chain, owner, counter
):
    await node.restart(explorer_url="https://explorer.example/")
    usdc, keeper = chain.contracts.usdc, chain.wallet("keeper")
    signature = "Transfer(address indexed from, address indexed to, uint256 value)"
    event = {"address": usdc.address, "signature": signature}
    await owner.create(counting(counter, event=event, when="event.value == 7", runs=2))
    await chain.advance(1)
    minted = await chain.curate(usdc.call("mint", PAYEE, 7))
    await chain.mine()
    async with AsyncAutomations(node.deployment, key=keeper) as errands:
        await errands.execute(1)

    page = await visit(node, "/automations/1")
    assert f"of {short(minted.tx_hash)} in block {minted.block} " in page["run-1"]
    assert short(keeper.address) in page["run-1"]
    assert signature in page["event"]
    assert re.fullmatch("Variables since 20.* UTC", page["variables"])
    assert "ReadFailed" not in page["condition-1"]
    assert (await visit(node, "/keepers")).ids("keeper-") == [keeper.address]
    for path in (f"tx/{minted.tx_hash}", f"address/{keeper.address}"):
        assert f'href="https://explorer.example/{path}"' in page.html


async def test_the_commands_of_the_empty_pages_lack_no_argument(node):
    for path in ("/", "/automations", "/keepers"):
        (command,) = commands_on(await visit(node, path))
        words = shlex.split(command)
        app.parse_args(words[words.index("piecework") + 1 :], exit_on_error=False)


async def test_a_browser_gets_a_page_for_a_wrong_path_and_the_api_keeps_its_json(node):
    async def get(path, accept="text/html,*/*"):
        response = await node.http.get(node.url + path, headers={"accept": accept})
        kind = response.headers.get("content-type", "").partition(";")[0]
        return response.status_code, response.headers.get("location") or kind

    for path in ("/nowhere", "/automations/1/runs", "//elsewhere.example/", "/static/x.js"):
        assert await get(path) == (404, "text/html")
        assert await get(path, "*/*") == (404, "application/json")
    for path in ("/v1/nowhere", "/v1/jobs/", "/evm/nowhere", "/readyz/"):
        assert await get(path) == (404, "application/json")
    assert await get("/automations/?q=a%20b") == (307, "/automations?q=a%20b")
    assert await get("/automations/7/", "*/*") == (307, "/automations/7")


@pytest.mark.parametrize(
    ("budget", "runs", "rewards", "text"),
    [
        (120, 4, (1, 40), "Enough for its 3 remaining runs"),
        (119, 4, (1, 40), "Enough for 2 to 3 runs, as the base fee goes"),
        (120, 0, (10, 40), "Enough for 3 to 12 runs, as the base fee goes"),
        (19, 0, (10, 10), "Enough for 1 run"),
        (0, 0, (0, 0), "Its runs pay nothing"),
    ],
)
def test_a_budget_covers_no_more_runs_than_are_left(budget, runs, rewards, text):
    definition = SimpleNamespace(runs=runs, reward_min=rewards[0], reward_max=rewards[1])
    assert budget_covers(SimpleNamespace(budget=budget, runs=1), definition) == text


@pytest.mark.parametrize(
    ("runs", "text"),
    [
        (1, "Pays, and ends"),
        (2, "Pays, and counts the run"),
        (3, "Pays, and ends after 3 in a row"),
        (0, "Pays, and ends after 3 in a row"),
    ],
)
def test_a_limit_on_failures_is_named_only_if_it_can_be_reached(runs, text):
    assert on_failure(SimpleNamespace(retry=False, runs=runs, max_failures=3)) == text
