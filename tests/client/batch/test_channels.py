"""Batches that are paid for over channels."""

import asyncio
import contextlib
import json
import sqlite3

import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.responses import Response

from piecework import InsufficientFunds, SpendingLimit, State
from piecework.client.batch.calls import CALLS_PER_PROVIDER
from piecework.client.batch.channel_costs import choose_routes, most_deposits
from piecework.client.batch.plan import REPEAT_MARGIN_SECS
from piecework.client.batch.state import BatchState
from piecework.client.channels.directory import Route
from piecework.protocol.channels.messages import RESPONSE_RETENTION_SECS
from piecework.protocol.money import Fees
from tests.cli.invoke import Cli
from tests.client.batch.files import EMBEDDER, line, lines
from tests.client.batch.test_command import AS_JOBS, run
from tests.support.waiting import eventually

GAS_FEE = 30_000


async def paid_since(desk, before):
    """Close the channels, and return what the wallet has paid."""
    async with desk.client() as client:
        await client.channels.close_channels()
    return before - await desk.tokens()


def edit_state(desk, script):
    with contextlib.closing(sqlite3.connect(desk.state)) as database:
        database.executescript(script)


async def lose_the_responses(desk, monkeypatch):
    """Run until each line is charged for, and save no outcome, as a kill at that moment would."""
    with monkeypatch.context() as patch:
        patch.setattr(BatchState, "complete", lambda *_: None)
        return await desk.run(payment="channel")


async def test_the_lines_costs_add_up_to_what_the_wallet_paid(desk):
    desk.write(
        *lines(40),
        line("vector", url="/v1/embeddings", body={"model": EMBEDDER, "input": "x"}),
        line("response", url="/v1/responses", body={"model": "chat", "input": "the secret"}),
        line("refused", "no"),
        line("dear").replace("100", "1000000"),
    )
    desk.refused.add("no")
    before, plans = await desk.tokens(), []
    async with desk.serving():
        summary = await desk.run(payment="auto", on_plan=plans.append)
        assert (await desk.plan(payment="auto", retry_failed=True)).highest_cost < GAS_FEE
        paid = await paid_since(desk, before)

    *_, vector, response, refused, _ = rows = desk.rows()
    assert desk.codes() == [None] * 42 + ["invalid_input", "spending_limit"]
    chats = [row["response"]["body"]["choices"][0]["message"]["content"] for row in rows[:40]]
    assert chats == [f"ABOUT ID-{n}" for n in range(40)]
    assert CreateEmbeddingResponse(**vector["response"]["body"]).data[0].embedding == [0.5, 0.25]
    assert Response(**response["response"]["body"]).output_text == "THE SECRET"
    assert ("Not today." in refused["error"]["message"], refused["cost"]) == (True, 0)
    assert (plans[0].to_order, plans[0].over_channels, await desk.jobs()) == (43, 43, [])
    assert GAS_FEE < sum(row["cost"] for row in rows) == summary.cost == paid
    assert paid <= plans[0].highest_cost < 2 * GAS_FEE
    assert b"secret" not in desk.state.read_bytes().lower()


async def test_a_batch_is_shared_by_providers_and_tops_their_channels_up(desk):
    desk.write(*lines(130))
    before, plans = await desk.tokens(), []
    async with desk.serving(), desk.serving(wallet=await desk.new_operator()):
        options = {"channel_deposit": "0.002"}
        summary = await desk.run(payment="channel", client=options, on_plan=plans.append)
        async with desk.client() as client:
            channels = await client.list_channels()
        paid = await paid_since(desk, before)

    assert summary.completed == len(desk.prompts) == 130
    assert sorted(each.provider_id for each in channels) == [1, 2]
    assert paid - sum(each.spent for each in channels) > 2 * GAS_FEE
    assert paid <= plans[0].highest_cost
    # A top-up that is mined after a provider's last line is reported by the wallet's next call.
    assert paid - summary.cost in (0, GAS_FEE, 2 * GAS_FEE)


async def test_the_highest_cost_includes_a_gas_fee_that_no_result_has_carried(desk):
    desk.refused.add("no")
    plans = []
    async with desk.serving():
        desk.write(line("refused", "no"))
        assert (await desk.run(payment="channel")).cost == 0
        desk.write(*lines(1))
        summary = await desk.run(payment="channel", on_plan=plans.append)
    assert GAS_FEE < summary.cost <= plans[0].highest_cost < 2 * GAS_FEE


async def test_nothing_is_deposited_for_a_batch_past_the_limit_or_the_wallet(desk):
    desk.write(*lines(3))
    before, poor = await desk.tokens(), await desk.node.chain.new_wallet(tokens=GAS_FEE)
    async with desk.serving():
        most = (await desk.plan(payment="channel")).highest_cost
        with pytest.raises(SpendingLimit, match=r"0\.03 is gas fees"):
            await desk.run(payment="channel", client={"max_total_cost": f"0.{most - 1:06}"})
        with pytest.raises(InsufficientFunds, match="Nothing was ordered"):
            await desk.run(payment="channel", client={"key": poor})
        assert await desk.tokens() == before
        summary = await desk.run(payment="channel", client={"max_total_cost": f"0.{most:06}"})
    assert summary.completed == 3


async def test_auto_orders_jobs_from_a_provider_that_offers_no_channel(desk, provider):
    desk.write(*lines(2))
    auto, channel = await desk.plan(payment="auto"), await desk.plan(payment="channel")
    assert (auto.to_order, auto.over_channels) == (2, 0)
    assert [error.code for error in channel.errors] == ["no_provider"] * 2


async def test_a_killed_command_pays_once_for_each_line(desk, monkeypatch, capsys):
    cli = Cli(desk.node.deployment, desk.folder, monkeypatch, capsys)
    desk.write(*lines(4))
    desk.release.clear()
    before = await desk.tokens()
    async with desk.serving():
        async with run(desk) as killed:
            await eventually(lambda: len(desk.prompts) == 4, timeout=60)
            killed.kill()
            await killed.communicate()
        assert (await cli.json("batch", "cancel", "--output", desk.output))["calls"] == 4
        desk.release.set()
        async with run(desk, "--json") as resumed:
            out, err = await resumed.communicate()
        paid = await paid_since(desk, before)
    assert b"4 lines: 4 under way" in err
    assert (resumed.returncode, len(desk.answers())) == (0, 4)
    # The percentage fee of a repeated call is rounded by itself.
    assert 0 <= paid - json.loads(out)["cost"] < 4


async def test_charged_calls_are_collected_from_a_restarted_worker_whatever_the_payment(
    desk, monkeypatch
):
    desk.write(*lines(3))
    before = await desk.tokens()
    async with desk.serving():
        charged = (await lose_the_responses(desk, monkeypatch)).cost
    assert desk.codes() == ["batch_interrupted"] * 3

    # Without their provider they wait, and go to no other.
    assert (await desk.run(client={"patience": 0})).unfinished == 3
    assert "may have charged" in desk.rows()[0]["error"]["message"]

    async with desk.serving():
        assert (await desk.run(payment="job")).completed == 3
        assert await paid_since(desk, before) == charged
    assert (len(desk.prompts), await desk.jobs()) == (3, [])


async def test_a_run_goes_on_through_a_kill_of_the_worker(desk, channel_worker):
    desk.write(*lines(80))
    before, under_way = await desk.tokens(), asyncio.Event()

    def on_progress(summary):
        if summary.completed == 20:
            under_way.set()

    running = asyncio.create_task(desk.run(payment="channel", on_progress=on_progress))
    await under_way.wait()
    await channel_worker.restart()
    summary = await running
    assert summary.completed == 80
    assert 0 <= await paid_since(desk, before) - summary.cost <= CALLS_PER_PROVIDER


async def test_a_charged_line_whose_keys_were_reordered_is_not_paid_again(desk, monkeypatch):
    desk.write(line("a"))
    async with desk.serving():
        await lose_the_responses(desk, monkeypatch)
        desk.write(json.dumps(json.loads(line("a")), sort_keys=True))
        await desk.run(payment="channel", retry_failed=True)
        assert "used for another request" in desk.rows()[0]["error"]["message"]
        desk.write(line("a"))
        await desk.run(payment="channel", retry_failed=True)
    assert (desk.codes(), len(desk.prompts)) == ([None], 1)


async def test_a_call_whose_response_has_expired_is_paid_again_only_on_request(desk, monkeypatch):
    desk.write(line("a"))
    async with desk.serving():
        await lose_the_responses(desk, monkeypatch)
        nearly = RESPONSE_RETENTION_SECS - REPEAT_MARGIN_SECS - 300
        edit_state(desk, f"UPDATE calls SET saved_at = saved_at - {nearly}")
        assert (await desk.plan(payment="auto")).under_way == 1

        edit_state(desk, "UPDATE calls SET saved_at = saved_at - 301")
        assert (await desk.run(payment="auto")).cost == 0
        assert (desk.codes(), len(desk.prompts)) == (["call_expired"], 1)
        await desk.run(payment="auto", retry_failed=True)
    assert (desk.codes(), len(desk.prompts)) == ([None], 2)


async def test_a_batch_in_the_old_format_collects_its_jobs_and_calls_for_the_rest(desk):
    desk.write(*lines(3))
    desk.release.clear()
    async with desk.serving(slots=2):
        async with run(desk, *AS_JOBS) as killed:
            await desk.until(claimed=2, open=1)
            killed.kill()
            await killed.communicate()
        edit_state(desk, "DROP TABLE calls; ALTER TABLE jobs DROP cost; PRAGMA user_version = 1")
        desk.write(*lines(5))
        desk.release.set()
        plans = []
        assert (await desk.run(payment="channel", on_plan=plans.append)).completed == 5
    assert (plans[0].under_way, plans[0].over_channels) == (3, 2)
    assert (len(await desk.jobs(State.SETTLED)), len(desk.prompts)) == (3, 5)


async def test_an_interrupted_run_says_which_calls_were_under_way(desk):
    desk.write(*lines(2))
    desk.release.clear()
    async with desk.serving():
        seen = []
        running = asyncio.create_task(desk.run(payment="channel", on_progress=seen.append))
        await eventually(lambda: len(desk.prompts) == 2, timeout=60)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    assert (seen[-1].stopped.calls, desk.codes()) == (2, ["batch_interrupted"] * 2)


@pytest.mark.parametrize(
    ("charges", "free", "deposits"),
    [(1, 0, 1), (75, 0, 1), (76, 0, 2), (10, 35, 0), (10, 34, 1), (1_000, 0, 11)],
)
def test_the_plan_counts_a_gas_fee_for_each_top_up(charges, free, deposits):
    assert most_deposits(charges, free, deposit=100) == deposits


@pytest.mark.parametrize(
    ("premium", "count", "chosen"), [(9, 999, [2]), (10, 65, [2, 1]), (10, 64, [2])]
)
def test_lines_are_spread_only_within_the_premium_and_when_there_are_many(premium, count, chosen):
    routes = [Route(n, rate, 0, Fees(0, 0), None, 900, True) for n, rate in [(1, 110), (2, 100)]]
    assert [each.provider_id for each in choose_routes(routes, (1, 1), premium, count)] == chosen
