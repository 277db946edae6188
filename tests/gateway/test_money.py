"""A retry never pays twice, a caller who left pays nothing more, and the limit holds."""

import asyncio
import contextlib
import shutil

import openai
import pytest

from piecework.gateway import calls, dispatch, errors
from piecework.protocol.jobs import Cause, State
from piecework.protocol.money import format_amount
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.worker.servers import Answer, completion


def job_of(answer):
    return answer.piecework["job_id"]


async def hang_up(asking):
    asking.cancel()
    await asyncio.wait([asking])


def grace_of(secs, monkeypatch):
    monkeypatch.setattr(calls, "grace_after", lambda retries: secs)


@contextlib.asynccontextmanager
async def cable_to(port):
    """A port that leads to `port`, and a function that cuts every connection through it."""
    pumps = []

    async def pump(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def accept(reader, writer):
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        pumps.extend(map(asyncio.create_task, (pump(reader, far_writer), pump(far_reader, writer))))

    def cut():
        for task in pumps:
            task.cancel()

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        yield server.sockets[0].getsockname()[1], cut
        cut()


def attempts_seen(gateway):
    return [record.retries for record in gateway.records.under_way()]


async def test_the_sdks_own_retry_after_a_time_out_collects_the_first_job(
    gateway, backend, monkeypatch
):
    grace_of(60, monkeypatch)

    async def only_the_first_times_out(request):
        if request.headers["x-stainless-retry-count"] != "0":
            request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], 60)
        assert "idempotency-key" not in request.headers

    hooks = {"request": [only_the_first_times_out]}
    http = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False, event_hooks=hooks)
    backend.gate.clear()
    async with gateway.sdk.with_options(timeout=1, http_client=http) as gateway.sdk:
        asking = asyncio.create_task(gateway.ask())
        await eventually(lambda: attempts_seen(gateway) == [1])
        backend.gate.set()
        answer = await asking
    assert [job.job_id for job in await gateway.jobs()] == [job_of(answer)]


async def test_identical_calls_are_a_job_each_and_keep_it_through_a_dropped_connection(
    gateway, backend
):
    earlier = await gateway.ask()
    backend.gate.clear()
    async with cable_to(gateway.port) as (port, cut):
        gateway.sdk = gateway.sdk.with_options(base_url=f"http://127.0.0.1:{port}/v1")
        asking = asyncio.gather(*(gateway.ask() for _ in range(3)))
        await eventually(lambda: len(backend.received) == 4)
        cut()
        await eventually(lambda: attempts_seen(gateway) == [1, 1, 1])
        backend.gate.set()
        answers = [earlier, *await asking]
    assert sorted(map(job_of, answers)) == sorted(job.job_id for job in await gateway.jobs())


async def test_a_retry_gets_a_lost_answer_again_even_after_a_restart(gateway, backend):
    first, keyed = await gateway.ask(), await gateway.ask(key="order-17")
    await gateway.restart()
    assert await gateway.ask(retries=1) == first
    assert await gateway.ask(key="order-17") == keyed
    with pytest.raises(openai.BadRequestError, match="used for another request"):
        await gateway.ask("Something else", key="order-17")
    assert len(await gateway.jobs()) == 2

    # The first attempt of this one never arrived.
    assert job_of(await gateway.ask("Something else", retries=1)) != job_of(first)


async def test_the_sdk_rides_out_a_restart_while_its_job_runs(gateway, backend, monkeypatch):
    monkeypatch.setattr(errors, "RESTART_SECS", 1)
    backend.gate.clear()
    gateway.sdk = gateway.sdk.with_options(max_retries=9)
    asking = asyncio.create_task(gateway.ask())
    await eventually(lambda: backend.received)
    await gateway.restart()
    backend.gate.set()
    assert [job_of(await asking)] == [job.job_id for job in await gateway.jobs()]


@pytest.mark.parametrize("landed", [False, True])
async def test_after_a_crash_in_mid_post_the_retry_makes_no_second_job(
    gateway, backend, market, tmp_path, landed
):
    """The crash is a copy of the folder, taken while the order is on its way."""
    crashed = tmp_path / "crashed"

    async def crash(received):
        if not received.carries("post"):
            return None
        if not crashed.exists():
            shutil.copytree(gateway.folder, crashed)
            if landed:
                await market.proxy.forward(received)
        return HANG_UP

    await gateway.restart(patience=0)
    market.proxy.fault = crash
    with contextlib.suppress(openai.InternalServerError):
        await gateway.ask()
    await gateway.stop()
    market.proxy.fault, gateway.folder = None, crashed
    await gateway.start()

    [pending] = gateway.records.under_way()
    assert gateway.spent == pending.draft.escrow
    answer = await gateway.ask(retries=1)
    assert [job.job_id for job in await gateway.jobs()] == [job_of(answer)] == [pending.job_id]
    assert gateway.spent == answer.piecework["cost"]


async def test_a_rejection_that_cost_nothing_is_tried_again_as_a_job_of_its_own(
    gateway, backend, market, monkeypatch
):
    grace_of(600, monkeypatch)
    earlier = await gateway.ask()

    async def node_is_down(received):
        return HANG_UP if received.target == "/v1/jobs" else None

    market.proxy.fault = node_is_down
    with pytest.raises(openai.InternalServerError, match="did not answer") as refused:
        await gateway.ask(retries=0)
    assert refused.value.response.headers["x-should-retry"] == "true"
    market.proxy.fault = None
    meanwhile = await gateway.ask()
    assert job_of(await gateway.ask(retries=1)) not in (job_of(earlier), job_of(meanwhile))


async def test_an_order_whose_caller_left_is_cancelled_and_a_late_retry_orders_anew(
    gateway, provider, monkeypatch
):
    grace_of(0, monkeypatch)
    asking = asyncio.create_task(gateway.ask())
    [job] = await eventually(gateway.jobs)
    assert gateway.spent == job.escrow
    await hang_up(asking)
    assert (await gateway.market.ended(job.job_id)).ended_because is Cause.CANCELLED
    await eventually(lambda: gateway.spent == 0)

    await provider.poll()
    async with provider.serving(lambda task: (completion(), 7)):
        answer = await gateway.ask(retries=1)
    assert gateway.spent == answer.piecework["cost"]


async def test_a_claimed_job_whose_caller_left_counts_at_its_cost(gateway, backend, monkeypatch):
    grace_of(0, monkeypatch)
    backend.gate.clear()
    asking = asyncio.create_task(gateway.ask())
    await eventually(lambda: backend.received)
    await hang_up(asking)
    backend.gate.set()
    [job] = await gateway.jobs()
    job = await gateway.market.settled(job.job_id)
    await eventually(lambda: gateway.spent == job.charge + job.fee + job.gas_fee)


async def test_open_orders_are_cancelled_at_a_stop_and_at_the_start_after_a_crash(
    gateway, provider, tmp_path, monkeypatch
):
    asking = asyncio.create_task(gateway.ask(retries=0))
    [job] = await eventually(gateway.jobs)
    await gateway.stop()
    with pytest.raises(openai.InternalServerError, match="gateway is stopping"):
        await asking
    assert (await gateway.jobs())[0].ended_because is Cause.CANCELLED

    monkeypatch.setattr(calls, "LAST_CANCEL_SECS", 0)
    await gateway.start()
    await provider.poll()
    asking = asyncio.create_task(gateway.ask(retries=0))
    [job] = await eventually(lambda: gateway.market.client.list(state=State.OPEN))
    await gateway.stop()
    await asyncio.gather(asking, return_exceptions=True)
    assert await gateway.market.state_of(job.job_id) is State.OPEN

    grace_of(0, monkeypatch)
    await gateway.start()
    assert (await gateway.market.ended(job.job_id)).ended_because is Cause.CANCELLED


async def test_the_limit_counts_escrows_in_flight_and_outlives_a_restart(gateway, backend):
    secret = "words that only the provider may read"
    cost = (await gateway.ask(secret)).piecework["cost"]
    [job] = await gateway.jobs()

    await gateway.restart(max_total_cost=format_amount(cost + job.escrow - 1, 6))
    with pytest.raises(openai.RateLimitError, match=r"in 24 hours.*a gas fee") as refused:
        await gateway.ask(secret)
    assert refused.value.type == "insufficient_quota"

    await gateway.restart(max_total_cost=format_amount(cost + job.escrow, 6))
    backend.gate.clear()
    asking = [asyncio.create_task(gateway.ask(secret)) for _ in range(4)]
    await eventually(lambda: sum(task.done() for task in asking) == 3)
    backend.gate.set()
    outcomes = await asyncio.gather(*asking, return_exceptions=True)
    assert sum(isinstance(outcome, openai.RateLimitError) for outcome in outcomes) == 3
    assert (len(await gateway.jobs()), gateway.spent) == (2, 2 * cost)

    kept = b"".join(path.read_bytes() for path in gateway.folder.rglob("*") if path.is_file())
    assert job.job_id.encode() in kept
    assert secret.encode() not in kept
    assert b"Hello." not in kept


async def abandon(gateway, backend):
    """Leave a call once its job is claimed, as a caller with a time-out does."""
    backend.gate.clear()
    asking = asyncio.create_task(gateway.ask(retries=0))
    await eventually(lambda: backend.received)
    await hang_up(asking)
    await gateway.restart()
    backend.gate.set()
    [job] = await gateway.jobs()
    return job.job_id


async def test_a_frameworks_own_retry_collects_the_job_that_was_left_and_only_once(
    gateway, backend
):
    left = await abandon(gateway, backend)
    answers = await asyncio.gather(gateway.ask(retries=0), gateway.ask(retries=0))
    answers.append(await gateway.ask(retries=0))
    assert left in map(job_of, answers[:2])
    assert sorted(map(job_of, answers)) == sorted(job.job_id for job in await gateway.jobs())


async def test_a_caller_whose_job_went_to_an_identical_request_gets_another(
    gateway, backend, monkeypatch
):
    monkeypatch.setattr(dispatch, "grace_after", lambda retries: 600)
    left = await abandon(gateway, backend)
    assert job_of(await gateway.ask(retries=0)) == left
    assert job_of(await gateway.ask(retries=1)) != left


async def test_a_frameworks_own_retry_collects_a_job_whose_outcome_was_unknown(
    gateway, backend, market
):
    async def lose_the_response(received):
        if backend.received:
            return HANG_UP
        if received.carries("post"):
            await market.proxy.forward(received)
            await eventually(lambda: backend.received)
            return HANG_UP
        return None

    await gateway.restart(patience=0)
    market.proxy.fault = lose_the_response
    with pytest.raises(openai.InternalServerError) as unknown:
        await gateway.ask(retries=0)
    market.proxy.fault = None
    answer = await gateway.ask(retries=0)
    assert unknown.value.code == "outcome_unknown"
    assert [job.job_id for job in await gateway.jobs()] == [job_of(answer)]


async def test_a_new_request_does_not_inherit_the_failure_of_a_job_that_was_left(
    gateway, backend, monkeypatch
):
    grace_of(0, monkeypatch)
    backend.script.append(Answer({"error": "Out of memory"}, 500))
    left = await abandon(gateway, backend)
    await eventually(lambda: not gateway.records.under_way())
    assert (await gateway.market.ended(left)).ended_because is Cause.FAILED
    assert job_of(await gateway.ask(retries=0)) != left
