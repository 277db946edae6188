"""A batch from its file to its rows."""

import asyncio
import json

import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from piecework import Client, InsufficientFunds, SpendingLimit, State, format_amount
from piecework.client.batch import model_run
from piecework.worker.jobs import intake, settle_batcher
from tests.client.batch.files import EMBEDDER, line, lines


async def test_every_line_has_a_row_in_openais_shape_and_bad_ones_do_not_stop_the_rest(desk):
    desk.write(
        line("chat", "the secret words"),
        "",
        "not json",
        line("vector", url="/v1/embeddings", body={"model": EMBEDDER, "input": "x"}),
        line("chat"),
        line("response", url="/v1/responses", body={"model": "chat", "input": "hello"}),
        line("unknown").replace('"chat"', '"gpt-4o"'),
        line("dear").replace("100", "1000000"),
        line("refused", "no"),
        line("mismatch").replace('"chat"', f'"{EMBEDDER}"'),
    )
    desk.refused.add("no")
    before, seen = await desk.tokens(), []
    async with desk.serving():
        summary = await desk.run(on_plan=seen.append, on_progress=seen.append)

    rows = desk.rows()
    assert [(row["custom_id"], row["error"] and row["error"]["line"]) for row in rows] == [
        *[("chat", None), (None, 3), ("vector", None), (None, 5), ("response", None)],
        *[("unknown", 7), ("dear", 8), ("refused", 9), ("mismatch", 10)],
    ]
    assert list(filter(None, desk.codes())) == [
        *["invalid_json", "duplicate_custom_id", "model_not_found", "spending_limit"],
        *["invalid_input", "invalid_result"],
    ]
    assert "Line 1 has the custom_id 'chat'" in rows[3]["error"]["message"]
    assert "Not today." in rows[7]["error"]["message"]
    assert len({row["id"] for row in rows}) == len(rows)
    chat, vector, response = (row["response"] for row in rows if not row["error"])
    assert ChatCompletion(**chat["body"]).choices[0].message.content == "THE SECRET WORDS"
    assert CreateEmbeddingResponse(**vector["body"]).data[0].embedding == [0.5, 0.25]
    assert Response(**response["body"]).output_text == "HELLO"
    assert (chat["status_code"], (await desk.node.job(chat["request_id"]))["state"]) == (200, 2)

    plan, *progress = seen
    assert (plan.lines, plan.to_order, [e.line for e in plan.errors]) == (9, 5, [3, 5, 7, 8])
    assert plan.highest_cost == sum(job.escrow for job in await desk.jobs())
    assert [each.unfinished for each in progress] == [4, 3, 2, 1, 0, 0]
    assert (summary.completed, summary.failed) == (3, 6)
    assert summary.cost == before - await desk.tokens() > 0
    for word in (b"secret", b"SECRET", b"refused", b"today"):
        assert word not in desk.state.read_bytes()


async def test_a_row_says_when_its_bill_disagrees_with_its_result(desk):
    desk.write(line("fair"), line("padded", "overbill"))
    async with desk.serving():
        summary = await desk.run()
    fair, padded = desk.rows()
    assert (summary.completed, summary.miscounted, "miscount" in fair) == (2, 1, False)
    assert "99" in padded["miscount"]


async def test_a_limit_that_gas_fees_pass_names_them_and_not_max_tokens(desk):
    desk.write(*lines(3))
    async with desk.serving():
        await desk.node.curate("job_registry", "setFees", 100, 2_000_000)
        with pytest.raises(SpendingLimit, match="6 is gas fees, one a job") as refused:
            await desk.run(client={"max_job_cost": "3", "max_total_cost": "6"})
        assert "max_tokens" not in str(refused.value)
        await desk.run()
    assert desk.codes() == ["spending_limit"] * 3
    assert "gas fee alone is 2 a job" in desk.rows()[0]["error"]["message"]


async def test_a_file_past_the_limit_or_the_funds_is_rejected_before_anything_is_ordered(desk):
    desk.write(*lines(3))
    async with desk.serving():
        cost = (await desk.plan()).highest_cost
        with pytest.raises(SpendingLimit, match=f"could cost {format_amount(cost, 6)}, and"):
            await desk.run(client={"max_total_cost": format_amount(cost - 1, 6)})
        with pytest.raises(InsufficientFunds, match="the wallet"):
            await desk.run(client={"key": await desk.node.chain.new_wallet(cost - 1)})
        with pytest.raises(InsufficientFunds, match="prepaid balance"):
            await desk.run(client={"prepaid": True})
        assert (await desk.node.get("/evm/jobs"))["jobs"] == []
        assert list(desk.folder.glob("*out*")) == []

        exact = format_amount(cost, 6)
        options = {"key": await desk.node.chain.new_wallet(cost), "max_total_cost": exact}

        def from_a_thread():
            with Client(desk.node.deployment, prepaid=True, **options) as client:
                client.deposit(exact)
                return client.run_batch(str(desk.file), str(desk.output))

        assert (await asyncio.to_thread(from_a_thread)).completed == 3


async def test_fees_that_rise_after_the_cost_was_shown_are_not_paid(desk):
    desk.write(*lines(2))
    loop = asyncio.get_running_loop()

    def raise_fees(plan):
        rise = desk.node.curate("job_registry", "setFees", 100, 500_000)
        asyncio.run_coroutine_threadsafe(rise, loop).result()

    def from_a_thread():
        with Client(desk.node.deployment) as client:
            client.run_batch(desk.file, desk.output, on_plan=raise_fees)

    async with desk.serving():
        with pytest.raises(SpendingLimit, match="fees have risen"):
            await asyncio.to_thread(from_a_thread)
        assert await desk.jobs() == []
        plan = await desk.plan()
        assert 1_000_000 < (await desk.run()).cost <= plan.highest_cost


async def test_a_long_file_travels_in_whole_batches(desk, monkeypatch):
    # These waits end early by themselves. Only a stalled machine would ever reach them.
    for name in ("LULL_SECS", "LONGEST_SECS"):
        monkeypatch.setattr(settle_batcher, name, 60)
    monkeypatch.setattr(intake, "GATHER_SECS", 60)
    monkeypatch.setattr(model_run, "PER_PROVIDER", 128)
    one_at_a_time, chat = asyncio.Lock(), desk.chat

    async def as_a_model_would(request):
        async with one_at_a_time:
            await asyncio.sleep(0.005)
            return await chat(request)

    desk.chat = as_a_model_would
    desk.write(*lines(192))
    chain = desk.node.chain
    async with desk.serving(slots=64):
        first = await chain.head() + 1
        assert (await desk.run()).completed == 192
    blocks = [
        await chain.rpc.call("eth_getBlockByNumber", hex(number), False)
        for number in range(first, await chain.head() + 1)
    ]
    assert desk.answers() == [f"ABOUT ID-{n}" for n in range(192)]
    assert sum(int(block["gasUsed"], 16) for block in blocks) // 192 <= 200_000
    assert 3 * 192 / sum(len(block["transactions"]) for block in blocks) >= 32


async def test_lines_go_to_all_the_cheapest_providers_and_to_costlier_ones_only_if_asked(desk):
    desk.write(*lines(6))
    twin, dearer = await desk.new_operator(), await desk.new_operator()
    async with (
        desk.serving(),
        desk.serving(wallet=twin),
        desk.serving(wallet=dearer, rate_in="1.1"),
    ):
        await desk.run()
        assert sorted(job.provider_id for job in await desk.jobs()) == [1, 1, 1, 2, 2, 2]
        desk.output = desk.folder / "second.jsonl"
        plan = await desk.plan(premium=10)
        await desk.run(premium=10)
    second = (await desk.jobs())[:6]
    assert sorted(job.provider_id for job in second) == [1, 1, 2, 2, 3, 3]
    assert sum(job.escrow for job in second) <= plan.highest_cost


async def test_a_file_may_have_more_lines_than_the_node_allows_open_orders(desk):
    await desk.node.restart(max_open_orders=4)
    desk.write(*lines(12))
    async with desk.serving(slots=3):
        assert (await desk.run()).completed == 12
    assert len(await desk.jobs()) == 12


async def test_orders_are_taken_back_from_a_provider_that_has_gone(desk, node, monkeypatch):
    monkeypatch.setattr(model_run, "LOOK_SECS", 0.05)
    monkeypatch.setattr(model_run, "GONE_SECS", 0)
    desk.write(*lines(4))
    idle = await node.new_provider()
    async with desk.serving():
        running = asyncio.create_task(desk.run())
        await desk.until(settled=2, open=2)
        await node.curate("provider_registry", "setListed", idle.id, False)
        assert (await running).completed == 4
    assert [job.designated for job in await desk.jobs(State.CANCELLED)] == [idle.id] * 2


async def test_lines_that_nobody_serves_wait_for_the_next_run(desk):
    desk.write(line("a"))
    summary = await desk.run(client={"patience": 0})
    assert (summary.unfinished, desk.codes()) == (1, ["no_provider"])
    async with desk.serving():
        await desk.run()
    assert json.loads(desk.output.read_text())["error"] is None
