"""No line is paid for twice, and nothing of the user's is written over."""

import asyncio
import shutil
import sqlite3
from contextlib import closing, nullcontext

import pytest

from piecework import (
    AsyncClient,
    BatchStateError,
    InvalidInput,
    JobError,
    ResultRejected,
    SpendingLimit,
    State,
    SubmissionUnknown,
)
from piecework.client.batch.output import row_of
from tests.client.batch.files import line, lines
from tests.nodeapi.proxy import NodeProxy
from tests.support.http import HANG_UP
from tests.support.proxy import answer
from tests.support.waiting import eventually

DAY = 86_400


async def stopped(running):
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running


async def test_only_new_changed_and_retried_lines_are_paid_for_again(desk):
    desk.write(line("a"), "{broken", line("c"), line("d"), line("gone"))
    desk.refused.add("about d")
    async with desk.serving():
        await desk.run()
        first_rows = desk.rows()
        desk.refused.clear()
        desk.prompts.clear()

        desk.write(line("c", "changed"), line("b"), "", line("d"), line("a").replace(", ", ","))
        plan = await desk.plan()
        assert (plan.to_order, plan.completed, plan.failed, plan.left_out) == (2, 1, 1, 2)
        await desk.run()
        assert sorted(desk.prompts) == ["about b", "changed"]
        assert desk.codes() == [None, None, "invalid_input", None]
        assert desk.rows()[3] == first_rows[0]

        await desk.run(retry_failed=True)
        assert desk.prompts[2:] == ["about d"]

    # With no provider left, and even with its output deleted, a finished batch is still finished.
    finished, tokens = desk.output.read_bytes(), await desk.tokens()
    desk.output.unlink()
    summary = await desk.run(retry_failed=True, client={"max_total_cost": "0"})
    assert (summary.completed, summary.cost, await desk.tokens()) == (4, 0, tokens)
    assert desk.output.read_bytes() == finished


async def test_a_retried_lines_cost_includes_its_failed_jobs_of_earlier_runs(desk):
    desk.write(line("a"))
    desk.refused.add("about a")
    before = await desk.tokens()
    async with desk.serving():
        failed = [await desk.run(retry_failed=True) for _ in range(2)]
        desk.refused.clear()
        served = await desk.run(retry_failed=True)
    assert all(summary.cost for summary in failed)
    paid = before - await desk.tokens()
    assert desk.rows()[0]["cost"] == paid == sum(each.cost for each in (*failed, served))


async def test_cancelling_ends_the_open_jobs_and_the_next_run_collects_the_claimed(desk):
    desk.write(*lines(5))
    desk.release.clear()
    seen = []
    async with desk.serving(slots=2):
        running = asyncio.create_task(desk.run(on_progress=seen.append))
        await desk.until(claimed=2, open=3)
        with pytest.raises(BatchStateError, match="Another run is using"):
            await desk.run()
        await stopped(running)
        assert (seen[-1].stopped.cancelled, seen[-1].stopped.claimed) == (3, 2)
        assert sorted(desk.codes()) == ["batch_cancelled"] * 3 + ["batch_interrupted"] * 2
        assert await desk.jobs(State.OPEN) == []

        desk.release.set()
        assert (await desk.run()).completed == 5
    assert len(await desk.jobs(State.SETTLED)) == len(desk.prompts) == 5


async def test_a_stop_while_the_output_is_being_written_still_writes_it(desk, monkeypatch):
    desk.write("bad", "worse")
    signals = iter([True])

    def signalled_at_the_first_row(outcome):
        if next(signals, False):
            running.cancel()
        return row_of(outcome)

    monkeypatch.setattr("piecework.client.batch.output.row_of", signalled_at_the_first_row)
    running = asyncio.create_task(desk.run())
    await asyncio.wait([running])
    assert running.cancelled()
    assert desk.codes() == ["invalid_json"] * 2


async def test_orders_that_are_on_their_way_when_it_is_cancelled_are_cancelled_too(desk, provider):
    desk.write(*lines(3))
    arrived, go_on = asyncio.Event(), asyncio.Event()

    async def held(request):
        arrived.set()
        await go_on.wait()
        return await request.forward()

    async with NodeProxy(desk.node.url) as wire:
        wire.on("/evm/ops/many", held, times=1)
        running = asyncio.create_task(desk.run(client={"node_url": wire.url}))
        await arrived.wait()
        running.cancel()
        await asyncio.sleep(0)
        go_on.set()
        await asyncio.wait([running])
    assert [job.state for job in await desk.jobs()] == [State.CANCELLED] * 3


@pytest.mark.parametrize("landed", [True, False], ids=["landed", "lost"])
async def test_a_draft_is_on_disk_before_it_is_sent_and_stays_one_job(desk, landed):
    """The state is put back as a kill at the moment of sending would have left it."""
    desk.write(*lines(3))
    at_the_kill, sent = desk.folder / "copy", []

    async def kill(request):
        if not sent:
            shutil.copy(desk.state, at_the_kill)
        sent.extend(op["job_id"] for op in request.json["ops"])
        return await request.forward() if landed else HANG_UP

    async with desk.serving(), NodeProxy(desk.node.url) as wire:
        wire.on("/evm/ops/many", kill)
        with nullcontext() if landed else pytest.raises(SubmissionUnknown):
            await desk.run(client={"node_url": wire.url} | ({} if landed else {"patience": 0}))
        desk.output.unlink()
        at_the_kill.replace(desk.state)
        await desk.node.chain.advance(2 * DAY)
        await desk.node.sync()
        assert (await desk.run()).completed == 3
    assert {job.job_id for job in await desk.jobs()} == set(sent)
    assert len(desk.prompts) == 3


async def test_orders_that_expired_meanwhile_are_ordered_again_and_orphans_are_cancelled(
    desk, node, provider
):
    async def abandoned(open_jobs):
        running = asyncio.create_task(desk.run(client={"patience": 0}))
        await desk.until(open=open_jobs)
        await node.stop()
        with pytest.raises(JobError):
            await running
        await node.start()
        await provider.poll()

    desk.write(line("a"), line("b"))
    await abandoned(2)
    await node.chain.advance(DAY)
    await node.sync()
    await desk.until(open=0)
    await provider.poll()
    await abandoned(2)
    assert len(await desk.jobs()) == 4

    desk.write(line("b"))
    running = asyncio.create_task(desk.run())
    await desk.until(open=1)
    (job,) = await desk.jobs(State.OPEN)
    await provider.answer(job.job_id, {"choices": [{"message": {"content": "done"}}]})
    await running
    assert (desk.rows()[0]["custom_id"], desk.answers()) == ("b", ["done"])


async def test_a_line_that_expires_three_times_with_nothing_served_is_left(desk, node, provider):
    desk.write(line("a"))
    running = asyncio.create_task(desk.run())
    for expired in range(3):
        await desk.until(open=1, cancelled=expired)
        await node.chain.advance(DAY)
        await node.sync()
    assert ((await running).unfinished, desk.codes()) == (1, ["batch_expired"])


async def test_it_rides_out_a_restart_of_the_node(desk, monkeypatch):
    monkeypatch.setattr("piecework.client.batch.model_run.ROUND_CHARS", 1)
    desk.write(*lines(12))
    async with desk.serving(slots=4):
        running = asyncio.create_task(desk.run())
        await eventually(lambda: desk.prompts, timeout=60)
        await desk.node.restart()
        assert (await running).completed == 12
    assert len(await desk.jobs()) == 12


async def test_no_file_but_the_batchs_own_output_is_written_over(desk):
    desk.write("bad")
    desk.output.write_text("precious")
    with pytest.raises(InvalidInput, match="would be a new batch, and pay in full"):
        await desk.run()
    desk.output.write_text("")
    await desk.run()
    await desk.run()
    desk.output.write_text(edited := desk.output.read_text() + "a note\n")
    with pytest.raises(InvalidInput, match="is not as this batch wrote it"):
        await desk.run()
    assert desk.output.read_text() == edited

    (desk.folder / "link").symlink_to(desk.file)
    refusals = {"link": "the input file itself", ".": "not a plain file", "a/b": "no folder"}
    for name, said in refusals.items():
        desk.output = desk.folder / name
        with pytest.raises(InvalidInput, match=said):
            await desk.run()
    assert desk.file.read_text() == "bad\n"


async def test_state_is_used_only_by_its_own_wallet_deployment_and_version(desk):
    desk.write("bad")
    await desk.run()
    with pytest.raises(BatchStateError, match="belongs to the wallet"):
        await desk.run(client={"key": await desk.node.chain.new_wallet()})
    changes = {
        "UPDATE header SET job_registry = '0x1'": "belongs to the registry 0x1",
        "UPDATE header SET chain_id = '1'": "belongs to the chain 1",
        "PRAGMA user_version = 3": "has format 3",
        "PRAGMA application_id = 0": "not a batch's state",
    }
    for change, said in changes.items():
        with closing(sqlite3.connect(desk.state)) as database:
            database.executescript(change)
        with pytest.raises(BatchStateError, match=said):
            await desk.run()
    desk.state.write_text("somebody's notes " * 10)
    with pytest.raises(BatchStateError, match="not a database"):
        await desk.run()
    assert desk.state.read_text().startswith("somebody's notes")


async def test_a_line_whose_cancel_a_reorg_undoes_keeps_its_job(desk, node, proxy, monkeypatch):
    monkeypatch.setattr("piecework.client.verification.CONFIRMATION_POLL_SECS", 0.02)
    chain, owner = node.chain, node.chain.wallet("client")
    with monkeypatch.context() as only_for_the_batch:
        only_for_the_batch.setenv("PIECEWORK_CONFIRMATIONS", "3")
        client = AsyncClient(node.deployment.model_copy(update={"rpc_url": proxy.url}))
    desk.write(*lines(2))
    desk.release.clear()
    async with client, desk.serving(slots=1):
        running = asyncio.create_task(client.run_batch(desk.file, desk.output))
        await desk.until(claimed=1, open=1)
        [job], at, fork = await desk.jobs(State.OPEN), await chain.now(), await chain.snapshot()
        signature = owner.sign((await client.connect()).domains.cancel(job.job_id, at))
        proxy.requests.clear()
        await node.curate("job_registry", "cancel", job.job_id, at, signature)
        await eventually(lambda: proxy.count("eth_call") > 6)

        await chain.revert(fork)
        await chain.mine(2)
        await node.sync()
        desk.release.set()
        assert (await running).completed == 2
    assert len(await desk.jobs()) == 2


async def test_a_cancel_that_a_reorg_undoes_between_two_runs_is_not_paid_for_twice(desk, node):
    desk.write(*lines(2))
    desk.release.clear()
    async with desk.serving(slots=1):
        running = asyncio.create_task(desk.run())
        await desk.until(claimed=1, open=1)
        fork = await node.chain.snapshot()
        await stopped(running)
        assert sorted(desk.codes()) == ["batch_cancelled", "batch_interrupted"]
        # These see that the job has ended, and order nothing in its place.
        assert (await desk.plan()).to_order == 1
        with pytest.raises(SpendingLimit):
            await desk.run(client={"max_total_cost": "0"})

        # Its relayer would send the cancel again, so it forgets the transaction first.
        await node.stop()
        with closing(sqlite3.connect(node.folder / "node.db")) as database, database:
            database.execute("DELETE FROM sender_journal")
        await node.chain.revert(fork)
        await node.chain.mine(2)
        await node.start()
        await desk.until(claimed=1, open=1)
        desk.release.set()
        assert (await desk.run()).completed == 2
    assert len(await desk.jobs()) == 2


async def test_a_line_whose_settle_a_reorg_moves_is_still_collected(
    desk, node, proxy, provider, monkeypatch
):
    monkeypatch.setattr("piecework.client.batch.model_run.REORG_SECS", 0)
    await node.restart(rpc_url=proxy.url)
    await provider.poll()
    desk.write(line("a"))
    result, rejections, undone = AsyncClient.result, [], []

    async def overtaken_by_a_reorg(request):
        fork = await node.chain.snapshot()
        proxy.requests.clear()
        await provider.answer(
            *request.json["job_ids"], {"choices": [{"message": {"content": "a"}}]}
        )
        news = await request.forward()
        undone.extend(each for each in proxy.requests if each.method == "eth_sendRawTransaction")
        proxy.on("eth_sendRawTransaction", answer(HANG_UP))
        await node.chain.revert(fork)
        await node.chain.mine(3)
        return news

    async def mined_again_after_a_rejection(client, job_id):
        try:
            return await result(client, job_id)
        except ResultRejected as rejection:
            rejections.append(str(rejection))
            for transaction in undone:
                await transaction.forward()
            await eventually(is_settled, timeout=60)
            raise

    async def is_settled():
        await node.sync()
        return await desk.jobs(State.SETTLED)

    monkeypatch.setattr(AsyncClient, "result", mined_again_after_a_rejection)
    async with NodeProxy(node.url) as wire:
        wire.on("/v1/jobs/wait", overtaken_by_a_reorg, times=1)
        await desk.run(client={"node_url": wire.url})
    assert ["disagree on the state" in each for each in rejections] == [True]
    assert (desk.codes(), len(await desk.jobs())) == ([None], 1)
