"""A node that lies, loses replies or goes away; a clock that jumps; a worker that stops."""

import asyncio
import logging
from contextlib import closing

import pytest

from piecework.nodeapi import NodeError
from piecework.protocol.jobs import FRESHNESS, Cause, State
from piecework.protocol.wire.base import MAX_JSON_INT
from piecework.worker import loop
from piecework.worker.jobs import intake, submitter
from piecework.worker.state import SavedJob, SavedJobs
from tests.support import eventually
from tests.support.http import HANG_UP
from tests.support.node import HOUR
from tests.worker.market import Held, function_model
from tests.worker.servers import Answer


def each_op(received, status, body):
    line = {"status": status, "retryable": False, "body": body}
    return Answer({"answers": [line] * len(received.ops)})


def problem(kind):
    return {"error": {"message": "No.", "type": kind, "param": None, "code": None}}


async def test_an_offer_with_forged_rates_is_never_claimed(market, caplog):
    caplog.set_level(logging.INFO, "piecework")
    unpaid = await market.post(rate_in=0, rate_out=0)
    forged = await market.node.job(unpaid) | {"rate_in": "5", "rate_out": "5"}

    async def forge(received):
        if received.is_poll:
            now = await market.chain.now()
            return Answer({"jobs": [forged], "lease_cursor": 1, "now": now, "as_of_block": 1})
        return None

    market.proxy.fault = forge
    async with market.serving():
        await eventually(lambda: "other terms" in caplog.text)
    assert market.proxy.sent("claim") == []


async def test_a_lease_whose_terms_the_worker_lacks_is_asked_for_again(market):
    job_id = await market.post()
    past_all = {"lease_cursor": MAX_JSON_INT, "now": await market.chain.now(), "as_of_block": 1}
    answers = [Answer({"jobs": [], "earlier": [job_id], **past_all})]

    async def name_it_only(received):
        return answers.pop() if received.is_poll and answers else None

    market.proxy.fault = name_it_only
    async with market.serving():
        await market.settled(job_id)
    assert not answers


async def test_a_node_that_does_not_hold_the_poll_is_not_asked_without_a_pause(market, monkeypatch):
    monkeypatch.setattr(intake, "IDLE_POLL_DELAY", 3600)

    async def answer_at_once(received):
        received.target = received.target.replace("wait_secs=20", "wait_secs=0")

    market.proxy.fault = answer_at_once
    async with market.serving():
        await eventually(lambda: market.polls >= 2)
        await market.post_many(3, designated=7)  # time enough for a loop to spin
        assert market.polls == 2


async def test_no_work_is_done_on_a_claim_that_only_the_node_has_seen(market, monkeypatch):
    monkeypatch.setattr(submitter, "CONFIRMATION_SECS", 0.1)

    async def pretend(received):
        landed = {"tx_hash": "0x" + "11" * 32, "status": "success", "block_number": 1}
        return each_op(received, 201, landed) if received.carries("claim") else None

    market.proxy.fault, held = pretend, Held()
    async with market.serving(function_model(held.handle)):
        await market.post()
        [hand_back] = await eventually(lambda: market.proxy.sent("fail"))
    assert (hand_back["fail_code"], held.calls) == ("claim_unconfirmed", [])


@pytest.mark.parametrize("op", ["claim", "settle"])
@pytest.mark.parametrize("fault", ["reply lost", "request lost", "504"])
async def test_an_operation_whose_outcome_is_unknown_takes_effect_once(market, op, fault):
    async def lose(received):
        if not received.carries(op):
            return None
        market.proxy.fault = None
        if fault != "request lost":
            await market.proxy.forward(received)
        return each_op(received, 504, problem("receipt_timeout")) if fault == "504" else HANG_UP

    market.proxy.fault, held = lose, Held()
    held.release.set()
    async with market.serving(function_model(held.handle)):
        job = await market.settled(await market.post())
    assert (held.calls, market.proxy.fault) == ([job.job_id], None)
    assert market.proxy.sent("fail") == []


async def test_a_result_is_kept_until_the_chain_shows_that_its_job_has_ended(market, monkeypatch):
    monkeypatch.setattr(loop, "SWEEP_SECS", 0.05)

    async def lag_behind_the_claim(received):
        if not received.carries("settle"):
            return None
        market.proxy.fault = None
        return each_op(received, 409, {"ok": False, "reason": "NotClaimed"})

    market.proxy.fault, held = lag_behind_the_claim, Held()
    held.release.set()
    async with market.serving(function_model(held.handle)):
        job = await market.settled(await market.post())
    assert (held.calls, market.proxy.fault) == ([job.job_id], None)


async def test_a_claim_that_lands_behind_the_workers_back_is_taken_up(
    market, provider, monkeypatch
):
    monkeypatch.setattr(loop, "SWEEP_SECS", 0.05)
    async with market.serving(function_model(rate_in="9")):
        job_id = await market.post()
        await provider.claim(job_id)
        await market.settled(job_id)


async def test_a_result_outlasts_a_node_outage_and_a_jump_of_the_clock(market):
    held = Held()
    async with market.serving(function_model(held.handle)):
        job_id = await market.post()
        await eventually(lambda: held.calls)
        await market.node.stop()
        held.release.set()
        await eventually(lambda: market.proxy.sent("settle"))
        await market.chain.advance(2 * FRESHNESS)
        await market.node.start()
        await market.settled(job_id)
        await market.settled(await market.post())
    assert len(held.calls) == 2


async def test_a_job_whose_deadline_has_passed_frees_its_escrow(market):
    held = Held()
    async with market.serving(function_model(held.handle)):
        job_id = await market.post()
        await eventually(lambda: held.calls)
        await market.chain.advance(HOUR + 1)
        held.release.set()
    job = await market.ended(job_id)
    assert (job.ended_because, job.fail_code) == (Cause.FAILED, "timeout")


async def test_a_result_that_the_node_will_not_take_is_handed_back(market):
    async def refuse(received):
        return Answer(b"<html>", 413) if received.carries("settle") else None

    market.proxy.fault = refuse
    async with market.serving():
        assert (await market.ended(await market.post())).fail_code == "result_refused"


async def test_nothing_is_claimed_while_the_chain_cannot_be_read(market, proxy):
    market.deployment = market.deployment.model_copy(update={"rpc_url": proxy.url})
    async with market.serving():
        proxy.down, before = True, len(proxy.requests)
        job_id = await market.post()
        await eventually(lambda: len(proxy.requests) >= before + 2)
        assert market.proxy.sent("claim") == []
        proxy.heal()
        await market.settled(job_id)


async def test_stopping_finishes_what_is_quick_and_hands_back_the_rest(market):
    quick, slow = Held(), Held()
    models = function_model(quick.handle), function_model(slow.handle, "all-MiniLM-L6-v2")
    async with market.serving(*models) as worker:
        jobs = [await market.post(model_id=model_id) for model_id in (1, 2)]
        await eventually(lambda: quick.calls and slow.calls)
        worker.stop(drain_secs=0.5)
        quick.release.set()
        too_late = await market.post()
    await market.settled(jobs[0])
    assert (await market.ended(jobs[1])).fail_code == "worker_stopping"
    assert await market.state_of(too_late) == State.OPEN
    assert market.free_slots == 0


async def test_a_job_of_a_model_that_is_no_longer_served_is_handed_back(market, provider):
    job_id = await market.post(model_id=2)
    await provider.claim(job_id)
    async with market.serving():
        assert (await market.ended(job_id)).fail_code == "model_not_served"


async def test_a_job_that_was_in_hand_at_two_crashes_is_not_run_again(market):
    held, job_id = Held(), await market.post()
    for crashes in range(2):
        running = asyncio.create_task(market.worker(function_model(held.handle)).run())
        await eventually(lambda crashes=crashes: len(held.calls) > crashes)
        running.cancel()
        await asyncio.wait([running])
    async with market.serving(function_model(held.handle)):
        assert (await market.ended(job_id)).fail_code == "worker_crashed"
    assert len(held.calls) == 2


async def test_a_saved_result_is_settled_however_often_the_worker_was_killed(market, provider):
    job_id = await market.post()
    market.folder.mkdir(exist_ok=True)
    await provider.claim(job_id)
    with closing(SavedJobs(market.folder / "jobs.db")) as saved:
        await saved.save(job_id, SavedJob(resumes=9, result=b"sealed"))
    async with market.serving():
        job = await market.ended(job_id)
    assert job.state is State.SETTLED


async def test_a_node_that_has_forgotten_the_provider_does_not_stop_it(market):
    refusals = [Answer(problem("not_registered"), 403)]

    async def forget(received):
        return refusals.pop() if received.is_poll and refusals else None

    market.proxy.fault = forget
    async with market.serving():
        await market.settled(await market.post())
    assert not refusals


async def test_a_worker_whose_key_was_replaced_stops_and_says_so(market):
    worker = market.worker()
    running = asyncio.create_task(worker.run())
    await worker.ready()
    await market.node.curate("provider_registry", "setOperator", 1, "0x" + "11" * 20)
    await market.post()
    with pytest.raises(NodeError) as stopped:
        await running
    assert stopped.value.code == "not_registered"
